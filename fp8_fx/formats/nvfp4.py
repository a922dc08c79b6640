"""e2m1 codes with an e4m3 scale for each 16, and one fp32 scale for the whole tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_fx.formats.format import E4M3, Element, Format, Quantized, nearest_float
from fp8_fx.formats.fp8 import to_e4m3


def _from_e2m1(pairs: Tensor) -> Tensor:
    nibbles = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
    index = (nibbles % 8).float()
    size = torch.where(index < 4, index / 2, torch.where(index < 7, index - 2, E2M1.largest))
    return torch.where(nibbles < 8, size, -size)


def _nearest_e2m1(values: Tensor) -> Tensor:
    return nearest_float(values, 1, 1.0, E2M1.largest)


def _pack_e2m1(values: Tensor) -> Tensor:
    return to_e2m1(values, values.new_ones(()))


# Two codes to a byte, the even element in the low half.
E2M1: Element = Element(
    "e2m1", torch.uint8, 6.0, packing=2, encode=_pack_e2m1, decode=_from_e2m1, nearest=_nearest_e2m1
)
# From a plain block scale to its neighbours among the e4m3 numbers, of which an octave has 8.
_SCALE_STEPS = (0, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7)


def to_e2m1(values: Tensor, scale: Tensor) -> Tensor:
    """Rounded to nearest even, and saturating. A zero or NaN `scale` keeps only the signs."""
    size = (values.abs() * scale.reciprocal()).clamp_(max=E2M1.largest).where(scale > 0, 0)
    # Magnitudes step by 0.5 up to 2, by 1 up to 4, and then by 2. `round` takes ties to even.
    coarse = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    nibbles = (torch.where(size < 2, (size * 2).round(), coarse) + 8 * (values < 0)).to(E2M1.dtype)
    return nibbles[..., ::2] + 16 * nibbles[..., 1::2]


@dataclass(frozen=True, kw_only=True)
class NVFP4Format(Format):
    kernels = tensor_cores = "nvfp4"
    exact_dtype = torch.float16
    takes_packed_input = True
    search_headroom = 2.0
    code: Element = E2M1
    block_scale: Element | None = E4M3
    block_size: int = 16
    per_tensor: bool = True

    def encode(self, values: Tensor, scale: Tensor | None, scale_ub: float | None) -> Quantized:
        assert scale is not None
        values = values * scale.reciprocal()
        block_scales = to_e4m3(self.block_amax(values), scale.new_full((), E2M1.largest))
        codes = to_e2m1(values, block_scales.float().repeat_interleave(self.block_size, -1))
        return Quantized(self, codes, scale, block_scales)

    def scale_candidates(self, plain: Quantized) -> list[Quantized]:
        """The global scale doubles, to leave room for block scales above the plain ones."""
        assert plain.block_scales is not None
        scale = self.search_headroom * plain.scale
        halved = (plain.block_scales.float() / self.search_headroom).to(E4M3.dtype).view(torch.int8)
        neighbours = ((halved + step).clamp_(min=0).view(E4M3.dtype) for step in _SCALE_STEPS)
        return [plain._replace(scale=scale, block_scales=scales) for scales in neighbours]


NVFP4 = NVFP4Format()
