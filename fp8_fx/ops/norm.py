"""`add_rms_norm`: what follows a row-parallel layer's all-reduce. It has no gradient."""

from typing import Any

import torch
from torch import Tensor

from fp8_fx.kernels import reference
from fp8_fx.ops.dispatch import library
from fp8_fx.tuning.select import kernel_on

library.define(
    "add_rms_norm(Tensor y, Tensor? bias, Tensor residual, Tensor? weight, float eps, "
    "ScalarType dtype, ScalarType residual_dtype, str kernel) -> (Tensor, Tensor)",
    tags=[torch.Tag.needs_contiguous_strides],
)


def _empty_outputs(
    y: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    residual_dtype: torch.dtype,
    kernel: str,
) -> tuple[Tensor, Tensor]:
    vectors = [each.shape for each in (bias, weight) if each is not None]
    if residual.shape != y.shape or any(shape != y.shape[-1:] for shape in vectors):
        raise ValueError("fp8_fx.add_rms_norm: the shapes must be [..., N] and [N]")
    return y.new_empty(y.shape, dtype=dtype), y.new_empty(y.shape, dtype=residual_dtype)


def _add_rms_norm(
    y: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    residual_dtype: torch.dtype,
    kernel: str,
) -> tuple[Tensor, Tensor]:
    tensors: Any = [t if t is None else t.contiguous() for t in (y, bias, residual, weight)]
    outputs = _empty_outputs(*tensors, eps, dtype, residual_dtype, kernel)  # type: ignore[call-arg]
    if not y.numel() or kernel_on(y.device, kernel) in ("reference", "cpu"):
        return reference.add_rms_norm(*tensors, eps, dtype, residual_dtype)  # type: ignore[call-arg]
    from fp8_fx.kernels import norm

    with torch.cuda.device_of(y):
        norm.launch([*tensors, *outputs], eps)
    return outputs


library.impl("add_rms_norm", _add_rms_norm, "CompositeExplicitAutograd")
torch.library.register_fake("fp8_fx::add_rms_norm", _empty_outputs, lib=library)

add_rms_norm = torch.ops.fp8_fx.add_rms_norm.default
