"""The ATen products that run the FP8 op when they meet an `FP8Weight`.

Each returns NotImplemented for a form that it does not know, which then sees dequantized values.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp8_fx import ops
from fp8_fx.compat.tensors import operator_name
from fp8_fx.kernels.problem import E4M3, FLOATS, Packed
from fp8_fx.ops import attention
from fp8_fx.weights.packing import find_window, oriented


def _matrix_of(weight: Any, stacked: bool) -> Packed | None:
    """What a view as [inputs, outputs] shows, if that is whole channels of one matrix or of all."""
    if not hasattr(weight, "view_layout"):
        return None
    shape, stride, offset = weight.view_layout
    packed = weight.packed
    stored = oriented(packed.shape, weight.transposed)
    size = math.prod(stored[-2:])
    steps = [size, stored[-1], 1]
    if stacked != (len(shape) == 3 and stride[0] != 0) or (stacked and len(stored) == 2):
        return None
    if len(stored) == 3 and not stacked:
        packed, offset = packed.expert(offset // size), offset % size
    last = slice(-3 if stacked else -2, None)
    shape, stride = (oriented(each[last], True) for each in (shape, stride))
    window = find_window(stored[last], steps[last], offset, shape, stride)
    if window is None or window.transposed != weight.transposed:
        return None
    return packed.channels(window.start, window.stop)


def _product(
    x: Any, weight: Any, bias: Tensor | None = None, stacked: bool = False, ends: Any = None
) -> Any:
    packed = _matrix_of(weight, stacked)
    if packed is None or x.dtype not in (weight.dtype, E4M3) or weight.dtype not in FLOATS:
        return NotImplemented
    return ops.linear(
        x.dequantize() if hasattr(x, "view_layout") else x,
        [packed.codes], [packed.scale], [bias], [None],
        blocks=None if packed.blocks is None else [packed.blocks],
        ends=ends, input_scale=packed.input_scale,
        dtype=weight.dtype, **dataclasses.asdict(weight.setting),
    )[0]  # fmt: skip


def _mm(func: Any, x: Tensor, weight: Tensor, *rest: Any, **out: Any) -> Any:
    return NotImplemented if rest or out else _product(x, weight)


def _addmm(func: Any, bias: Tensor, x: Tensor, weight: Tensor, **factors: Any) -> Any:
    plain = bias.shape == weight.shape[1:] and all(each == 1 for each in factors.values())
    return _product(x, weight, bias) if plain else NotImplemented


def _bmm(func: Any, left: Tensor, right: Tensor, *rest: Any, **out: Any) -> Any:
    if rest or out:
        return NotImplemented
    if hasattr(right, "view_layout"):  # `matmul` expands one matrix for some strided inputs.
        return _product(left, right, stacked=right.stride(0) != 0)
    result = _product(right.mT, left.mT, stacked=True)
    return result if result is NotImplemented else result.mT.contiguous()


def _grouped_mm(func: Any, x: Tensor, weight: Tensor, offs: Any = None, *rest: Any) -> Any:
    return NotImplemented if rest else _product(x, weight, stacked=True, ends=offs)


def _attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return attention.SPELLED_OUT[operator_name(func)](*args, **kwargs)
    except attention.Unsupported:
        return NotImplemented


PRODUCTS: dict[str | None, Callable[..., Any]] = {
    "mm": _mm,
    "addmm": _addmm,
    "bmm": _bmm,
    "_grouped_mm": _grouped_mm,
    "transformers::grouped_mm_fallback": _grouped_mm,
    **dict.fromkeys(attention.SPELLED_OUT, _attention),
}
