"""Kernels index by the problem's sizes, so a tensor that disagrees must not reach them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_fx.problem import E2M1_PAIRS, E4M3, FLOATS, KERNELS, MAX_SIBLINGS, Operands, Problem
from fp8_fx.reference import ACTIVATIONS
from fp8_fx.torch_internals import tree_leaves

_BYTES = (E4M3, torch.uint8)


def require(condition: Any, rule: str) -> None:
    if not condition:
        raise ValueError(f"fp8_fx.linear: {rule}")


def _require_tensor(
    name: str, tensor: Tensor | None, dtypes: Sequence[torch.dtype], *shape: Any
) -> None:
    if tensor is None or tensor.dtype not in dtypes or tensor.shape != shape:
        found = "absent" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
        raise ValueError(f"fp8_fx.linear: {name} must be {dtypes[0]} {list(shape)}, not {found}")


def validate(problem: Problem, operands: Operands, weights: Sequence[Any], kernel: str) -> None:
    x, widths, depth, scheme = operands.x, problem.widths, problem.depth, problem.scheme
    require(kernel in KERNELS, f"kernel must be one of {KERNELS}")
    require(problem.activation in (None, *ACTIVATIONS), "unknown activation")
    require(x.dtype in (*FLOATS, E4M3, E2M1_PAIRS) and problem.dtype in FLOATS, "unsupported dtype")
    require(len(widths) <= MAX_SIBLINGS, f"it takes 1 to {MAX_SIBLINGS} weights")
    require(len(operands.biases) == len(weights) == len(widths), "lists must be equally long")
    require(depth and all(widths), "weights must not be empty")
    require(not problem.gated or widths == widths[:1] * 2, "a gate needs two equal weights")
    require(scheme.bits == 8 or depth % scheme.block == 0, "nvfp4 needs whole blocks of inputs")
    require(
        scheme.block or (not operands.blocks and operands.x_blocks is None),
        "this scheme has no block scales",
    )

    stack = operands.codes[0].shape[:1] if problem.experts else ()
    block_dtypes = _BYTES if scheme.bits == 4 else [torch.float32]
    blocks = scheme.blocks_in(depth)
    for width, weight, bias in zip(widths, operands.weights, operands.biases, strict=True):
        code_dtypes = [E2M1_PAIRS] if scheme.bits == 4 else _BYTES
        _require_tensor("codes", weight.codes, code_dtypes, *stack, width, depth * scheme.bits // 8)
        _require_tensor("scales", weight.scale, [torch.float32], *stack, width, 1)
        if blocks:
            rows = width if problem.blocks_by_row else -(-width // scheme.block_rows)
            _require_tensor("blocks", weight.blocks, block_dtypes, *stack, rows, blocks)
        require(bias is None or bias.shape == (*stack, width), "a bias must be [N] or [E, N]")
    if problem.prequantized and blocks:
        _require_tensor("x_blocks", operands.x_blocks, block_dtypes, *x.shape[:-1], blocks)
    elif not problem.prequantized and operands.x_scale is not None:
        _require_tensor("input_scale", operands.x_scale, [torch.float32], 1)

    require(not stack or x.ndim == 2, "experts take [tokens, K]")
    if operands.ends is not None:
        _require_tensor("ends", operands.ends, [torch.int32], *stack)
    if operands.owners is not None or (stack and any(problem.biases)):
        _require_tensor("owners", operands.owners, [torch.int32], x.shape[0])
    if operands.residual is not None:
        require(len(problem.output_widths) == 1, "a residual needs a single output")
        matching = operands.residual.numel() * x.shape[-1] == x.numel() * widths[0]
        require(matching, "residual and output must match")
    tensors = tree_leaves(list(operands))
    require(all(t is None or t.device == x.device for t in tensors), "tensors must share a device")
