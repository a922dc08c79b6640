"""`linear`: bring the many forms of a call to the one that kernels take."""

from dataclasses import replace

import torch
from torch import Tensor

from fp8_fx.formats.format import (
    E4M3,
    FLOAT32,
    FLOATS,
    Format,
    Quantized,
    next_power_of_two,
    unit_scales,
)
from fp8_fx.formats.fp8 import ROWWISE
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels.problem import Norm, Operands, Problem
from fp8_fx.kernels.reference import expert_of_each_token
from fp8_fx.ops.checks import require, validate
from fp8_fx.ops.dispatch import library, run
from fp8_fx.ops.gradient import run_with_gradient

library.define("quantize(Tensor x, float? scale_ub=None) -> (Tensor, Tensor)")
library.define(
    "linear(Tensor x, Tensor[] codes, Tensor[] scales, Tensor?[] biases, Tensor?[] weights, "
    "Tensor? x_scale=None, Tensor? residual=None, Tensor[]? block_scales=None, "
    "Tensor? x_block_scales=None, Tensor? ends=None, Tensor? owners=None, "
    "Tensor? input_scale=None, Tensor? norm_weight=None, Tensor? norm_bias=None, *, "
    "str? norm=None, float eps=0.0, float norm_offset=0.0, ScalarType? dtype=None, "
    "str scheme='rowwise', float? scale_ub=None, bool fast_accum=True, bool ue8m0=False, "
    "bool rotate=True, str? activation=None, bool gated=False, str kernel='auto') -> Tensor[]"
)


def _linear(
    x: Tensor,
    codes: list[Tensor],
    scales: list[Tensor],
    biases: list[Tensor | None],
    weights: list[Tensor | None],
    x_scale: Tensor | None = None,
    residual: Tensor | None = None,
    block_scales: list[Tensor] | None = None,
    x_block_scales: Tensor | None = None,
    ends: Tensor | None = None,
    owners: Tensor | None = None,
    input_scale: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    *,
    norm: str | None = None,
    eps: float = 0.0,
    norm_offset: float = 0.0,
    dtype: torch.dtype | None = None,
    scheme: str = "rowwise",
    scale_ub: float | None = None,
    fast_accum: bool = True,
    ue8m0: bool = False,
    rotate: bool = True,
    activation: str | None = None,
    gated: bool = False,
    kernel: str = "auto",
) -> list[Tensor]:
    """`activation(x @ w.T + bias) + residual` for each weight; `weights` serve the gradient.

    `x_scale` and `x_block_scales` describe an `x` that is quantized already, and `input_scale` is
    the layer's static scale, or each expert's. Stacked weights take `ends` or `owners`, or else an
    `x` that has a matrix for each expert. A `norm` of "rms" or "layer" is applied to `x` first.
    """
    require(scheme in SCHEMES, f"scheme must be one of {tuple(SCHEMES)}")
    require(
        len(codes) == len(scales) == len(block_scales or codes) > 0, "lists must be equally long"
    )
    setting = Setting(scheme, scale_ub, fast_accum, ue8m0, rotate)
    dtype = dtype or (x.dtype if x.dtype in FLOATS else torch.bfloat16)
    experts = int(codes[0].shape[0]) if codes[0].ndim == 3 else 0
    token_shape = x.shape[:-1]
    if experts and ends is None and owners is None:
        require(x.ndim == 3 and len(x) == experts, "x must have a matrix for each expert")
        ends = torch.arange(1, experts + 1, device=x.device) * x.shape[1]
        x = x.flatten(0, 1)
    if owners is not None:  # Indexing wraps negative numbers and refuses large ones, as eager does.
        owners = torch.arange(experts, dtype=torch.int32, device=x.device)[owners]
    operands = Operands(
        x=x,
        codes=codes,
        scales=scales,
        biases=biases,
        x_scale=x_scale,
        residual=residual,
        block_scales=block_scales or (),
        x_block_scales=x_block_scales,
        ends=None if ends is None else ends.int(),
        owners=owners,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
    )
    require(norm in (None, "rms", "layer"), "unknown norm")
    fused_norm = None
    if norm:
        has_dynamic_scale = setting.has_tensor_scale and input_scale is None
        require(not has_dynamic_scale, "a norm needs a static scale")
        fused_norm = Norm(
            centered=norm == "layer",
            eps=eps,
            offset=norm_offset,
            weight=_dtype_of(norm_weight),
            bias=_dtype_of(norm_bias),
            batched=norm_weight is not None and norm_weight.ndim > 1,
        )
    operands = _with_input_scales(operands, setting, input_scale, dtype)
    x, format = operands.x, setting.weight_format
    scales_by_row = _has_scales_by_row(operands, format)
    if scales_by_row:  # One launch reads all its weights in the same way.
        operands = operands.with_weights([weight.by_row() for weight in operands.weights(format)])
    problem = Problem(
        K=int(x.shape[-1]) * (1 if x.dtype in FLOATS else format.code.packing),
        Ns=tuple(int(matrix.shape[-2]) for matrix in codes),
        input_dtype=x.dtype,
        dtype=dtype,
        setting=setting,
        biases=tuple(map(_dtype_of, biases)),
        activation=activation,
        gated=gated,
        residual=_dtype_of(residual),
        scales_by_row=scales_by_row,
        experts=next_power_of_two(experts) if experts else 0,
        grouped=ends is not None,
        scale_by_expert=bool(experts) and x.dtype in FLOATS and _has_several(operands.x_scale),
        norm=fused_norm,
    )
    validate(problem, operands, weights, kernel)
    differentiable = [tensor for tensor in (x, residual, *biases, *weights) if tensor is not None]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in differentiable):
        require(not norm, "a fused norm has no gradient")
        outputs = run_with_gradient(problem, kernel, operands, weights)
    else:
        outputs = run(problem, kernel, operands)
    if x.ndim <= len(token_shape):  # Its matrices for the experts were joined.
        return [y.view(*token_shape, y.shape[-1]) for y in outputs]
    return outputs


def _dtype_of(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _has_several(scales: Tensor | None) -> bool:
    return scales is not None and int(scales.numel()) > 1


def _has_scales_by_row(operands: Operands, format: Format) -> bool:
    """Whether some weight was cut or joined inside a block of rows."""
    weights = zip(operands.codes, operands.block_scales, strict=False)
    return format.block_rows > 1 and any(
        block_scales.shape[-2] == codes.shape[-2] > 1 for codes, block_scales in weights
    )


def _with_input_scales(
    operands: Operands, setting: Setting, static_scale: Tensor | None, dtype: torch.dtype
) -> Operands:
    """Fill in the scales that the caller left out, and dequantize codes of another format."""
    x, format = operands.x, setting.weight_format
    if x.dtype in (E4M3.dtype, format.code.dtype):
        quantized = _quantized_input(operands, format, static_scale)
        if quantized.format == setting.input_format:
            return operands.with_input(quantized)
        x = quantized.dequantize().to(torch.float32 if setting.input_format else dtype)
    else:
        require(x.dtype != torch.uint8, "packed input needs its block scales and a four-bit layer")
        has_no_scales = operands.x_scale is None and operands.x_block_scales is None
        require(has_no_scales, "x_scale goes with a quantized input")

    tensor_scale = static_scale if setting.has_tensor_scale else None
    if setting.has_tensor_scale and static_scale is None:
        values = x.detach()
        if operands.ends is not None:  # Rows past the last end may never have been written.
            rows = torch.arange(x.shape[0], device=x.device)[:, None]
            values = values.where(rows < operands.ends[-1], 0)
        tensor_scale = format.tensor_scale(values, setting.scale_ub)
    return operands._replace(x=x, x_scale=tensor_scale, x_block_scales=None)


def _quantized_input(
    operands: Operands, layer_format: Format, static_scale: Tensor | None
) -> Quantized:
    """Codes of the layer's own type are in its format. Others are plain e4m3."""
    codes, scale, block_scales = operands.x, operands.x_scale, operands.x_block_scales
    is_own_type = codes.dtype == layer_format.code.dtype
    format = replace(layer_format, block_rows=1) if is_own_type else ROWWISE
    if scale is None and static_scale is not None:
        scale = static_scale * (layer_format.largest / format.largest)
        if _has_several(scale):
            scale = scale[expert_of_each_token(len(codes), operands.ends, operands.owners), None]
    ones = unit_scales(codes)
    scale = ones if scale is None else scale.float().expand_as(ones)
    if format.block_size and block_scales is None:
        require(format.code == E4M3, f"{format.code.name} input needs its block scales")
        if format.block_scale == FLOAT32:
            block_scales = ones.expand(*codes.shape[:-1], format.blocks_in(codes.shape[-1]))
        else:
            format = ROWWISE
    return format.wrap(codes, scale, block_scales)


def _quantize(x: Tensor, scale_ub: float | None = None) -> tuple[Tensor, Tensor]:
    quantized = ROWWISE.quantize(x, scale_ub=scale_ub)
    return quantized.codes, quantized.scale


library.impl("quantize", _quantize, "CompositeImplicitAutograd")
library.impl("linear", _linear, "CompositeImplicitAutograd")

linear = torch.ops.fp8_fx.linear.default
quantize = torch.ops.fp8_fx.quantize.default
