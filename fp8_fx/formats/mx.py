"""OCP microscaling: each 32 values share a scale that is a power of two. Row scales are one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_fx.formats.blockwise import round_up_to_power_of_two
from fp8_fx.formats.format import E4M3, Element, Format, Quantized, scale_for, unit_scales
from fp8_fx.formats.fp8 import to_e4m3
from fp8_fx.formats.nvfp4 import E2M1, to_e2m1


def _to_e8m0(scales: Tensor) -> Tensor:
    """Rounded up, so that no value saturates. Infinity and NaN become 255."""
    return (round_up_to_power_of_two(scales).view(torch.int32) >> 23 & 255).to(torch.uint8)


def _from_e8m0(exponents: Tensor) -> Tensor:
    # The byte is an fp32 exponent. One mantissa bit makes 0 into 2**-127, and 255 into NaN.
    extreme = ((exponents == 0) | (exponents == 255)).int()
    return (exponents.int() << 23 | extreme << 22).view(torch.float32)


E8M0 = Element("e8m0", torch.uint8, 2.0**127, encode=_to_e8m0, decode=_from_e8m0)
_ENCODERS = {E4M3: to_e4m3, E2M1: to_e2m1}


@dataclass(frozen=True, kw_only=True)
class MX(Format):
    kernels = tensor_cores = "mx"
    weight_only_gain = 1.0  # The main loop multiplies values, which have their scales already.
    options = ("code",)
    code: Element = E4M3
    block_scale: Element | None = E8M0
    block_size: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.code not in _ENCODERS:
            raise ValueError(f"MX has no arithmetic for {self.code.name} codes.")

    @property
    def has_power_of_two_scales(self) -> bool:
        return True

    def encode(self, values: Tensor, scale: Tensor | None, scale_ub: float | None) -> Quantized:
        exponents = _to_e8m0(scale_for(self.block_amax(values), self.largest, scale_ub))
        scales = _from_e8m0(exponents).repeat_interleave(self.block_size, -1)
        return Quantized(self, _ENCODERS[self.code](values, scales), unit_scales(values), exponents)

    def scale_candidates(self, plain: Quantized) -> list[Quantized]:
        """Half the scale clips a block's largest values, and rounds the others more finely."""
        assert plain.block_scales is not None
        return [plain, plain._replace(block_scales=plain.block_scales - 1)]


MXFP8, MXFP4 = MX(), MX(code=E2M1)
