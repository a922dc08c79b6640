"""Check the arguments of `fp8_fx.linear`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8_fx.compat.tensors import tree_leaves
from fp8_fx.formats.format import FLOATS, ceil_div, is_float8
from fp8_fx.kernels.problem import KERNELS, MAX_SIBLINGS, Operands, Problem
from fp8_fx.kernels.reference import ACTIVATIONS


def require(condition: object, rule: str) -> None:
    if not condition:
        raise ValueError(f"fp8_fx.linear: {rule}")


def _require_tensor(
    name: str, tensor: Tensor | None, dtype: torch.dtype, shape: tuple[int, ...]
) -> None:
    dtypes = (dtype, torch.uint8) if is_float8(dtype) else (dtype,)
    if tensor is None or tensor.dtype not in dtypes or tensor.shape != shape:
        found = "absent" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
        raise ValueError(f"fp8_fx.linear: {name} must be {dtype} {list(shape)}, not {found}")


def _require_floats(name: str, tensor: Tensor | None) -> None:
    if tensor is not None:
        rule = f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}"
        require(tensor.dtype in FLOATS, rule)
        require(tensor.layout == torch.strided, f"{name} must be dense")


def validate(
    problem: Problem, operands: Operands, weights: Sequence[Tensor | None], kernel: str
) -> None:
    """Kernels index by the problem's sizes, so a tensor that disagrees must not reach them."""
    require(kernel in KERNELS, f"kernel must be one of {KERNELS}")
    require(problem.activation in (None, *ACTIVATIONS), "unknown activation")
    _check_dtypes(problem, operands)
    require(len(problem.Ns) <= MAX_SIBLINGS, f"it takes 1 to {MAX_SIBLINGS} weights")
    require(len(operands.biases) == len(weights) == len(problem.Ns), "lists must be equally long")
    _check_weights(problem, operands)
    _check_input_scales(problem, operands)
    _check_norm(problem, operands)
    _check_routing(problem, operands)
    _check_residual(problem, operands)
    tensors = [tensor for tensor in tree_leaves(list(operands)) if tensor is not None]
    device = operands.x.device
    require(all(tensor.device == device for tensor in tensors), "tensors must share a device")


def _check_dtypes(problem: Problem, operands: Operands) -> None:
    input_dtypes = (*FLOATS, problem.format.code.dtype)
    require(operands.x.dtype in input_dtypes and problem.dtype in FLOATS, "unsupported dtype")
    for bias in operands.biases:
        _require_floats("a bias", bias)
    _require_floats("residual", operands.residual)
    _require_floats("norm_weight", operands.norm_weight)
    _require_floats("norm_bias", operands.norm_bias)


def _stack_shape(problem: Problem, operands: Operands) -> tuple[int, ...]:
    return operands.codes[0].shape[:1] if problem.experts else ()


def _check_weights(problem: Problem, operands: Operands) -> None:
    K, Ns, format = problem.K, problem.Ns, problem.format
    require(K and all(Ns), "weights must not be empty")
    for codes in operands.codes:
        if (width := codes.shape[-1] * format.code.packing) != K:
            raise ValueError(
                f"fp8_fx.linear: the input has {K} features, and the layer takes {width}"
            )
    require(not problem.gated or Ns == (Ns[0], Ns[0]), "a gate needs two equal weights")
    require(not format.misfit(K), f"this scheme needs {format.misfit(K)}")
    has_block_scales = operands.block_scales or operands.x_block_scales is not None
    require(format.block_size or not has_block_scales, "this scheme has no block scales")
    stack = _stack_shape(problem, operands)
    for index, (N, bias) in enumerate(zip(Ns, operands.biases, strict=True)):
        codes_shape = (*stack, N, K // format.code.packing)
        _require_tensor("codes", operands.codes[index], format.code.dtype, codes_shape)
        _require_tensor("scales", operands.scales[index], torch.float32, (*stack, N, 1))
        if format.block_scale:
            shape = (*stack, ceil_div(N, problem.block_rows), format.blocks_in(K))
            given = operands.block_scales[index] if operands.block_scales else None
            _require_tensor("block_scales", given, format.block_scale.dtype, shape)
        require(bias is None or bias.shape == (*stack, N), "a bias must be [N] or [E, N]")


def _check_input_scales(problem: Problem, operands: Operands) -> None:
    format = problem.format
    if problem.prequantized and format.block_scale:
        shape = (*operands.x.shape[:-1], format.blocks_in(problem.K))
        _require_tensor("x_block_scales", operands.x_block_scales, format.block_scale.dtype, shape)
    elif not problem.prequantized and operands.x_scale is not None:
        count = len(operands.codes[0]) if problem.scale_by_expert else 1
        _require_tensor("input_scale", operands.x_scale, torch.float32, (count,))


def _check_norm(problem: Problem, operands: Operands) -> None:
    if problem.norm is None:
        return
    require(problem.quantizes and not problem.experts, "a norm needs a dense layer that quantizes")
    shape: tuple[int, ...] = (problem.K,)
    if problem.norm.batched:
        assert operands.norm_weight is not None
        samples, tokens = operands.norm_weight.shape[0], operands.x.numel() // problem.K
        require(tokens % samples == 0, "samples must have equally many tokens")
        shape = (samples, problem.K)
    for vector in (operands.norm_weight, operands.norm_bias):
        require(vector is None or vector.shape == shape, "a norm's vectors must be [K] or [B, K]")


def _check_routing(problem: Problem, operands: Operands) -> None:
    require(not problem.experts or operands.x.ndim == 2, "experts take [tokens, K]")
    if operands.ends is not None:
        _require_tensor("ends", operands.ends, torch.int32, _stack_shape(problem, operands))
    if operands.owners is not None or (problem.experts and any(problem.biases)):
        _require_tensor("owners", operands.owners, torch.int32, (operands.x.shape[0],))


def _check_residual(problem: Problem, operands: Operands) -> None:
    if operands.residual is None:
        return
    require(len(problem.output_Ns) == 1, "a residual needs a single output")
    x = operands.x
    sizes_match = operands.residual.numel() * x.shape[-1] == x.numel() * problem.Ns[0]
    require(sizes_match, "residual and output must match")
