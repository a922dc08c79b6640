"""The arguments of the C++ functions. The structs of the same names mirror these field by field."""

import math
from collections.abc import Sequence
from ctypes import Structure, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from fp8_fx.kernels.problem import MAX_SIBLINGS, Norm, Operands, Problem

# As in the enums of the C++. Absent tensors and codes count as fp32.
_DTYPES: dict[torch.dtype | None, int] = {torch.bfloat16: 1, torch.float16: 2}
_ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
_NO_NORM = Norm(centered=False, eps=0)


class CProblem(Structure):
    _fields_ = (
        ("K", c_int64),
        ("weights", c_int64),
        ("Ns", c_int64 * MAX_SIBLINGS),
        ("bias_dtypes", c_int64 * MAX_SIBLINGS),
        ("block_rows", c_int64),
        ("input_dtype", c_int64),
        ("dtype", c_int64),
        ("residual_dtype", c_int64),
        ("quantizes", c_int64),
        ("rotation", c_int64),
        ("activation", c_int64),
        ("gated", c_int64),
        ("norm", c_int64),
        ("centered", c_int64),
        ("norm_weight_dtype", c_int64),
        ("norm_bias_dtype", c_int64),
        ("scale_ub", c_double),
        ("eps", c_double),
        ("norm_offset", c_double),
    )


class CLayer(Structure):
    _fields_ = (
        ("codes", c_void_p),
        ("scale", c_void_p),
        ("block_scales", c_void_p),
        ("bias", c_void_p),
        ("output", c_void_p),
    )


class CCall(Structure):
    _fields_ = (
        ("M", c_int64),
        ("sample_M", c_int64),
        ("threads", c_int64),
        ("x", c_void_p),
        ("residual", c_void_p),
        ("norm_weight", c_void_p),
        ("norm_bias", c_void_p),
        ("tensor_scale", c_void_p),
        ("x_scales", c_void_p),
        ("layers", CLayer * MAX_SIBLINGS),
    )


def problem_struct(problem: Problem) -> CProblem:
    norm = problem.norm or _NO_NORM
    return CProblem(
        K=problem.K,
        weights=len(problem.Ns),
        Ns=problem.Ns,
        bias_dtypes=tuple(_DTYPES.get(dtype, 0) for dtype in problem.biases),
        block_rows=problem.block_rows,
        input_dtype=_DTYPES.get(problem.input_dtype, 0),
        dtype=_DTYPES.get(problem.dtype, 0),
        residual_dtype=_DTYPES.get(problem.residual, 0),
        quantizes=problem.quantizes,
        rotation=problem.format.rotation(problem.K),
        activation=_ACTIVATIONS.index(problem.activation),
        gated=problem.gated,
        norm=problem.norm is not None,
        centered=norm.centered,
        norm_weight_dtype=_DTYPES.get(norm.weight, 0),
        norm_bias_dtype=_DTYPES.get(norm.bias, 0),
        scale_ub=problem.setting.scale_ub or math.inf,
        eps=norm.eps,
        norm_offset=norm.offset,
    )


def call_struct(operands: Operands, outputs: Sequence[Tensor], scale_field: str | None) -> CCall:
    """It holds addresses only, so the tensors must outlive it. Fields that are not set are null.

    `scale_field` is the field that takes `operands.x_scale`, if any does.
    """
    x, norm_weight = operands.x, operands.norm_weight
    call = CCall()
    call.M = call.sample_M = x.numel() // x.shape[-1]
    call.threads = torch.get_num_threads()
    call.x = x.data_ptr()
    if operands.residual is not None:
        call.residual = operands.residual.data_ptr()
    if norm_weight is not None:
        call.norm_weight = norm_weight.data_ptr()
        if norm_weight.ndim > 1:
            call.sample_M //= len(norm_weight)
    if operands.norm_bias is not None:
        call.norm_bias = operands.norm_bias.data_ptr()
    if scale_field and operands.x_scale is not None:
        setattr(call, scale_field, operands.x_scale.data_ptr())
    layers = call.layers
    for index, bias in enumerate(operands.biases):
        layer = layers[index]
        layer.codes = operands.codes[index].data_ptr()
        layer.scale = operands.scales[index].data_ptr()
        if operands.block_scales:
            layer.block_scales = operands.block_scales[index].data_ptr()
        if bias is not None:
            layer.bias = bias.data_ptr()
        if index < len(outputs):  # A gate's two weights have one output.
            layer.output = outputs[index].data_ptr()
    return call
