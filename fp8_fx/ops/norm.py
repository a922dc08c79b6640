"""`add_rms_norm`: what follows a row-parallel layer's all-reduce. It has no gradient."""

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
    vectors = [vector for vector in (bias, weight) if vector is not None]
    if residual.shape != y.shape or any(vector.shape != y.shape[-1:] for vector in vectors):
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
    y, residual = y.contiguous(), residual.contiguous()
    bias = None if bias is None else bias.contiguous()
    weight = None if weight is None else weight.contiguous()
    normed, total = _empty_outputs(y, bias, residual, weight, eps, dtype, residual_dtype, kernel)
    if not y.numel() or kernel_on(y.device, kernel) in ("reference", "cpu"):
        return reference.add_rms_norm(y, bias, residual, weight, eps, dtype, residual_dtype)
    from fp8_fx.kernels.launch.norm import NormTensors, launch_norm

    with torch.cuda.device_of(y):
        launch_norm(NormTensors(y, bias, residual, weight, normed, total), eps)
    return normed, total


library.impl("add_rms_norm", _add_rms_norm, "CompositeExplicitAutograd")
torch.library.register_fake("fp8_fx::add_rms_norm", _empty_outputs, lib=library)

add_rms_norm = torch.ops.fp8_fx.add_rms_norm.default
