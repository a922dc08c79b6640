"""A short way through an eager linear on a converted weight, which decoding takes for each token.

Each function returns None unless the call is of the plainest kind, and then the general code runs.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from fp8_fx.compat.tensors import count_dispatch_modes, is_profiling, make_wrapper
from fp8_fx.formats.format import FLOATS
from fp8_fx.kernels.problem import Operands, Problem
from fp8_fx.ops.checks import validate
from fp8_fx.ops.dispatch import describe, launch

if TYPE_CHECKING:
    from fp8_fx.weights.tensor import FP8Weight

_PLAIN = (Tensor, nn.Parameter)


class KnownLaunch(NamedTuple):
    """What has been worked out, and checked, for one form of call."""

    call: str  # see `dispatch.describe`
    takes_static_scale: bool


def is_converted(weight: Tensor) -> "TypeGuard[FP8Weight]":
    """For the modules that `tensor.py` imports, and that so cannot name its class."""
    return hasattr(weight, "launches")


def _transpose(weight: "FP8Weight") -> Tensor | None:
    """`F.linear` begins with this."""
    if weight.ndim != 2 or type(weight.codes) is not Tensor or count_dispatch_modes():
        return None
    if torch.is_inference_mode_enabled() != weight.is_inference():
        return None
    size, stride, offset = weight.shape[::-1], weight.stride()[::-1], weight.storage_offset()
    view = make_wrapper(
        type(weight), size, stride, offset, dtype=weight.dtype, device=weight.device
    )
    view.codes, view.scale = weight.codes, weight.scale
    view.block_scales, view.input_scale = weight.block_scales, weight.input_scale
    view.setting, view.transposed = weight.setting, weight.transposed
    view.launches = weight.launches
    return view


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, flipped: bool) -> Tensor | None:
    """`flipped` says that the call takes the weight as [inputs, outputs]."""
    if type(x) not in _PLAIN or not is_converted(weight) or count_dispatch_modes():
        return None
    if x.is_nested or x.layout != torch.strided:
        return None
    bias_form: Hashable = None
    if bias is not None:
        if type(bias) not in _PLAIN or not bias.is_contiguous():
            return None
        bias_form = (bias.dtype, bias.shape, bias.device)
    form = (weight.shape, weight.stride(), flipped, x.dtype, x.shape[-1:], x.device, bias_form)
    if form not in weight.launches:
        weight.launches[form] = _work_out(x, weight, bias, flipped)
    known, static_scale = weight.launches[form], weight.input_scale
    if known is None or not x.is_contiguous():
        return None
    if known.takes_static_scale != (static_scale is not None):
        return None
    block_scales = () if weight.block_scales is None else (weight.block_scales,)
    # The op is the same function behind the dispatcher, which costs time but tells the profiler.
    run = torch.ops.fp8_fx.launch.default if is_profiling() else launch
    codes, scales, biases = (weight.codes,), (weight.scale,), (bias,)
    (y,) = run(known.call, x, codes, scales, biases, static_scale, None, block_scales)
    return y


def _work_out(
    x: Tensor, weight: "FP8Weight", bias: Tensor | None, flipped: bool
) -> KnownLaunch | None:
    quantized = weight.quantized
    N, K = quantized.shape[-2:]
    if not _shows_whole_matrix(weight, flipped):
        return None
    tensors = quantized.tensors.values()
    if not all(type(tensor) is Tensor and tensor.is_contiguous() for tensor in tensors):
        return None
    if x.dtype != weight.dtype or x.dtype not in FLOATS or x.shape[-1:] != (K,):
        return None
    if x.device.type not in ("cpu", "cuda") or (bias is not None and bias.shape != (N,)):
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
    return KnownLaunch(describe(problem, "auto"), weight.setting.has_tensor_scale)


def _shows_whole_matrix(weight: "FP8Weight", flipped: bool) -> bool:
    """Whether the call reads all of one matrix, with its inputs and outputs as they were stored."""
    if weight.codes.ndim != 2:
        return False
    N, K = weight.quantized.shape
    shape = (N, K)
    strides = (1, N) if weight.transposed else (K, 1)
    if flipped:
        shape, strides = shape[::-1], strides[::-1]
    return weight.shape == shape and weight.stride() == strides


def _mm(x: Tensor, weight: Tensor) -> Tensor | None:
    return _multiply(x, weight, None, flipped=True) if x.ndim == 2 else None


def _addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
    return _multiply(x, weight, bias, flipped=True) if x.ndim == 2 else None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _multiply(x, weight, bias, flipped=False)


SHORTCUTS: dict[object, Callable[..., Tensor | None]] = {
    torch.ops.aten.t.default: _transpose,
    torch.ops.aten.mm.default: _mm,
    torch.ops.aten.addmm.default: _addmm,
    torch.ops.aten.linear.default: _linear,
}
