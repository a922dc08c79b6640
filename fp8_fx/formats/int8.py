"""int8 codes with one fp32 scale for each row, after a rotation that spreads outliers.

Each group of inputs is multiplied by the same orthogonal matrix, in the weight and in the input
alike, so their product is unchanged. That matrix is a Kronecker power of H, which has 1/2
everywhere but -1/2 on its anti-diagonal. It is its own inverse.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_fx.formats.format import Element, Format, Quantized, scale_for


def _nearest_int8(values: Tensor) -> Tensor:
    return values.clamp(-INT8.largest, INT8.largest).round_()


INT8: Element = Element("int8", torch.int8, 127.0, nearest=_nearest_int8)
_GROUPS = (256, 64, 16)
_LONGEST_ROW = 2**17  # The sum of a longer one could overflow int32.


def rotate_and_shrink(values: Tensor, group: int) -> Tensor:
    """The rotation, divided by the square root of `group` so that no sum can overflow."""
    values, stride = values * (1 / group), 1
    while stride < group:
        a, b, c, d = values.unflatten(-1, (-1, 4, stride)).unbind(-2)
        rotated = [(a + b) + (c - d), (a + b) - (c - d), (c + d) + (a - b), (c + d) - (a - b)]
        values, stride = torch.stack(rotated, -2).flatten(-3), 4 * stride
    return values


@dataclass(frozen=True, kw_only=True)
class Int8(Format):
    kernels = tensor_cores = "int8"
    options = ("rotate",)
    code: Element = INT8
    rotate: bool = True

    @property
    def rotates(self) -> bool:
        return self.rotate

    def rotation(self, K: int) -> int:
        if not self.rotate:
            return 1
        return max((group for group in _GROUPS if K % group == 0), default=1)

    def encode(self, values: Tensor, scale: Tensor | None, scale_ub: float | None) -> Quantized:
        group = self.rotation(values.shape[-1])
        values, shrink = rotate_and_shrink(values, group), math.isqrt(group)
        amax = values.abs().amax(-1, keepdim=True)
        scale = scale_for(amax, self.largest, None if scale_ub is None else scale_ub / shrink)
        codes = INT8.nearest((values * scale.reciprocal()).nan_to_num_(0))
        # No code is NaN, so the scale must spoil a bad row.
        scale = (scale * shrink).where(amax < math.inf, math.nan)
        return Quantized(self, codes.to(INT8.dtype), scale)

    def unrotated(self, values: Tensor) -> Tensor:
        group = self.rotation(values.shape[-1])
        return rotate_and_shrink(values, group) * math.isqrt(group)

    def misfit(self, K: int) -> str | None:
        return f"at most {_LONGEST_ROW} inputs" if K > _LONGEST_ROW else None

    def can_hold(self, other: Format) -> bool:
        return self == other


ROTATED_INT8, PLAIN_INT8 = Int8(), Int8(rotate=False)
