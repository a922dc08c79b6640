"""Check the arguments of `fp8_fx.linear`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_fx.compat.tensors import tree_leaves
from fp8_fx.formats.format import E4M3, FLOATS
from fp8_fx.kernels.problem import KERNELS, MAX_SIBLINGS, Operands, Problem
from fp8_fx.kernels.reference import ACTIVATIONS


def require(condition: Any, rule: str) -> None:
    if not condition:
        raise ValueError(f"fp8_fx.linear: {rule}")


def _require_tensor(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: Any) -> None:
    dtypes = (dtype, torch.uint8) if dtype == E4M3.dtype else (dtype,)
    if tensor is None or tensor.dtype not in dtypes or tensor.shape != shape:
        found = "absent" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
        raise ValueError(f"fp8_fx.linear: {name} must be {dtype} {list(shape)}, not {found}")


def _require_floats(name: str, tensor: Tensor | None) -> None:
    if tensor is not None:
        rule = f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}"
        require(tensor.dtype in FLOATS, rule)
        require(tensor.layout == torch.strided, f"{name} must be dense")


def validate(problem: Problem, operands: Operands, weights: Sequence[Any], kernel: str) -> None:
    """Kernels index by the problem's sizes, so a tensor that disagrees must not reach them."""
    x, Ns, K, format = operands.x, problem.Ns, problem.K, problem.format
    require(kernel in KERNELS, f"kernel must be one of {KERNELS}")
    require(problem.activation in (None, *ACTIVATIONS), "unknown activation")
    require(
        x.dtype in (*FLOATS, format.code.dtype) and problem.dtype in FLOATS, "unsupported dtype"
    )
    for bias in operands.biases:
        _require_floats("a bias", bias)
    for name in ("residual", "norm_weight", "norm_bias"):
        _require_floats(name, getattr(operands, name))
    require(len(Ns) <= MAX_SIBLINGS, f"it takes 1 to {MAX_SIBLINGS} weights")
    require(len(operands.biases) == len(weights) == len(Ns), "lists must be equally long")
    require(K and all(Ns), "weights must not be empty")
    require(not problem.gated or Ns == Ns[:1] * 2, "a gate needs two equal weights")
    require(not format.misfit(K), f"this scheme needs {format.misfit(K)}")
    unused = not operands.block_scales and operands.x_block_scales is None
    require(format.block_size or unused, "this scheme has no block scales")

    stack, blocks = operands.codes[0].shape[:1] if problem.experts else (), format.blocks_in(K)
    for index, (N, bias) in enumerate(zip(Ns, operands.biases, strict=True)):
        _require_tensor(
            "codes", operands.codes[index], format.code.dtype, *stack, N, K // format.code.packing
        )
        _require_tensor("scales", operands.scales[index], torch.float32, *stack, N, 1)
        if format.block_scale:
            rows = -(-N // problem.block_rows)
            given = operands.block_scales[index] if operands.block_scales else None
            _require_tensor("block_scales", given, format.block_scale.dtype, *stack, rows, blocks)
        require(bias is None or bias.shape == (*stack, N), "a bias must be [N] or [E, N]")
    if problem.prequantized and format.block_scale:
        shape = (*x.shape[:-1], blocks)
        _require_tensor("x_block_scales", operands.x_block_scales, format.block_scale.dtype, *shape)
    elif not problem.prequantized and operands.x_scale is not None:
        _require_tensor("input_scale", operands.x_scale, torch.float32, 1)

    if problem.norm:
        require(
            not (problem.weight_only or problem.prequantized or stack),
            "a norm needs a dense layer that quantizes",
        )
        samples = operands.norm_weight.shape[:1] if problem.norm.batched else ()  # type: ignore[union-attr]
        require(
            not samples or x.numel() // K % samples[0] == 0, "samples must have equally many tokens"
        )
        shape = (*samples, K)
        given_shapes = [
            t.shape for t in (operands.norm_weight, operands.norm_bias) if t is not None
        ]
        require(
            all(each == shape for each in given_shapes), "a norm's vectors must be [K] or [B, K]"
        )
    require(not stack or x.ndim == 2, "experts take [tokens, K]")
    if operands.ends is not None:
        _require_tensor("ends", operands.ends, torch.int32, *stack)
    if operands.owners is not None or (stack and any(problem.biases)):
        _require_tensor("owners", operands.owners, torch.int32, x.shape[0])
    if operands.residual is not None:
        require(len(problem.output_Ns) == 1, "a residual needs a single output")
        matching = operands.residual.numel() * x.shape[-1] == x.numel() * Ns[0]
        require(matching, "residual and output must match")
    tensors = tree_leaves(list(operands))
    require(all(t is None or t.device == x.device for t in tensors), "tensors must share a device")
