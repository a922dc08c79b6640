"""A short way through an eager linear on a converted weight, which decoding takes for each token.

Each function returns None unless the call is of the plainest kind, and then the general code runs.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx.compat.tensors import count_dispatch_modes, make_wrapper
from fp8_fx.formats.format import FLOATS
from fp8_fx.kernels.problem import Operands, Problem
from fp8_fx.ops.checks import validate
from fp8_fx.ops.dispatch import describe, launch

_PLAIN = (Tensor, nn.Parameter)
_SHARED = ("codes", "scale", "block_scales", "input_scale", "setting", "transposed", "launches")
_shared_of = operator.attrgetter(*_SHARED)


def _transpose(weight: Any) -> Tensor | None:
    """`F.linear` begins with this."""
    if weight.ndim != 2 or type(weight.codes) is not Tensor or count_dispatch_modes():
        return None
    if torch.is_inference_mode_enabled() != weight.is_inference():
        return None
    size, stride, offset = weight.shape[::-1], weight.stride()[::-1], weight.storage_offset()
    view = make_wrapper(
        type(weight), size, stride, offset, dtype=weight.dtype, device=weight.device
    )
    view.__dict__.update(zip(_SHARED, _shared_of(weight), strict=True))
    return view


def _multiply(x: Any, weight: Any, bias: Any, flipped: bool) -> Tensor | None:
    if type(x) not in _PLAIN or not hasattr(weight, "launches") or count_dispatch_modes():
        return None
    if x.is_nested or x.layout != torch.strided:
        return None
    if bias is not None and not (type(bias) in _PLAIN and bias.is_contiguous()):
        return None
    form = (weight.shape, weight.stride(), flipped, x.dtype, x.shape[-1:], x.device)
    form += () if bias is None else (bias.dtype, bias.shape, bias.device)  # type: ignore[assignment]
    if form not in weight.launches:
        weight.launches[form] = _describe(x, weight, bias, flipped)
    call, scale = weight.launches[form], weight.input_scale
    if call is None or (scale is None) == call[1] or not x.is_contiguous():
        return None
    block_scales = () if weight.block_scales is None else (weight.block_scales,)
    (y,) = launch(call[0], x, (weight.codes,), (weight.scale,), (bias,), scale, None, block_scales)
    return y


def _describe(
    x: Tensor, weight: Any, bias: Tensor | None, flipped: bool
) -> tuple[str, bool] | None:
    """For a product with all of one matrix: its launch, and whether that takes a static scale."""
    quantized, matrix = (
        weight.quantized,
        weight.stride()[:: -1 if flipped != weight.transposed else 1],
    )
    N, K = quantized.shape[-2:]
    expected = ((K, N) if flipped else (N, K)), (N if weight.transposed else K, 1)
    if quantized.codes.ndim != 2 or (tuple(weight.shape), matrix) != expected:
        return None
    tensors = quantized.tensors.values()
    plain = all(type(each) is Tensor and each.is_contiguous() for each in tensors)
    if not plain or (x.dtype, x.shape[-1:]) != (weight.dtype, (K,)):
        return None
    if (
        x.device.type not in ("cpu", "cuda")
        or x.dtype not in FLOATS
        or (bias is not None and bias.shape != (N,))
    ):
        return None
    problem = Problem(
        K=K,
        Ns=(N,),
        input_dtype=x.dtype,
        dtype=x.dtype,
        setting=weight.setting,
        biases=(None if bias is None else bias.dtype,),
        scales_by_row=N > 1 and quantized.format.block_rows > 1 and quantized.is_by_row,
    )
    validate(problem, Operands(x, biases=[bias]).with_weights([quantized]), [None], "auto")
    return describe(problem, "auto"), weight.setting.has_tensor_scale


SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    torch.ops.aten.t.default: _transpose,
    torch.ops.aten.mm.default: lambda x, weight: (
        _multiply(x, weight, None, True) if x.ndim == 2 else None
    ),
    torch.ops.aten.addmm.default: lambda bias, x, weight: (
        _multiply(x, weight, bias, True) if x.ndim == 2 else None
    ),
    torch.ops.aten.linear.default: lambda x, weight, bias=None: _multiply(x, weight, bias, False),
}
