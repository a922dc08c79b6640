"""e4m3 codes with an fp32 scale for each block: 128 × 128 of a weight, and 1 × 128 of an input."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_fx.formats.format import E4M3, FLOAT32, Element, Format, Quantized, scale_for, unit_scales
from fp8_fx.formats.fp8 import STRETCHES, to_e4m3


def round_up_to_power_of_two(scales: Tensor) -> Tensor:
    mantissa, _ = torch.frexp(scales)
    return torch.where(mantissa == 0.5, scales, scales / mantissa)


@dataclass(frozen=True, kw_only=True)
class Blockwise(Format):
    kernels, tensor_cores = "blockwise", "fp8"
    options = ("block_rows", "ue8m0")
    code: Element = E4M3
    block_scale: Element | None = FLOAT32
    block_size: int = 128
    ue8m0: bool = False  # Scales are powers of two.

    def encode(self, values: Tensor, scale: Tensor | None, scale_ub: float | None) -> Quantized:
        scales = scale_for(self.block_amax(values), self.largest, scale_ub)
        if self.ue8m0:
            scales = round_up_to_power_of_two(scales)
        unrounded = Quantized(self, values, unit_scales(values), scales.contiguous())
        return unrounded._replace(codes=to_e4m3(values, unrounded.spread_block_scales()))

    def scale_candidates(self, plain: Quantized) -> list[Quantized]:
        assert plain.block_scales is not None
        factors = (1, 0.5) if self.ue8m0 else STRETCHES
        return [plain._replace(block_scales=plain.block_scales * factor) for factor in factors]

    @property
    def has_power_of_two_scales(self) -> bool:
        return self.ue8m0

    def can_hold(self, other: Format) -> bool:
        if self.ue8m0 and not other.has_power_of_two_scales:
            return False
        return super().can_hold(other)


BLOCKWISE_WEIGHT, BLOCKWISE_INPUT = Blockwise(block_rows=128), Blockwise()
