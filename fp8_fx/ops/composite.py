"""`linear`: bring the many forms of a call to the one that kernels take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_fx.compat.tensors import tree_leaves
from fp8_fx.formats.schemes import E4M3_MAX, SCHEMES, Setting
from fp8_fx.kernels import reference
from fp8_fx.kernels.problem import (
    E2M1_PAIRS,
    E4M3,
    FLOATS,
    KERNELS,
    MAX_SIBLINGS,
    Operands,
    Problem,
)
from fp8_fx.kernels.reference import ACTIVATIONS
from fp8_fx.ops.dispatch import library, run
from fp8_fx.ops.gradient import run_with_gradient

library.define("quantize(Tensor x, float? scale_ub=None) -> (Tensor, Tensor)")
library.define(
    "linear(Tensor x, Tensor[] codes, Tensor[] scales, Tensor?[] biases, Tensor?[] weights, "
    "Tensor? x_scale=None, Tensor? residual=None, Tensor[]? blocks=None, Tensor? x_blocks=None, "
    "Tensor? ends=None, Tensor? owners=None, Tensor? input_scale=None, *, ScalarType? dtype=None, "
    "str scheme='rowwise', float? scale_ub=None, bool fast_accum=True, bool ue8m0=False, "
    "str? activation=None, bool gated=False, str kernel='auto') -> Tensor[]"
)


def _linear(
    x: Tensor, codes: list[Tensor], scales: list[Tensor], biases: list[Tensor | None],
    weights: list[Tensor | None], x_scale: Tensor | None = None, residual: Tensor | None = None,
    blocks: list[Tensor] | None = None, x_blocks: Tensor | None = None,
    ends: Tensor | None = None, owners: Tensor | None = None, input_scale: Tensor | None = None,
    *, dtype: torch.dtype | None = None,
    scheme: str = "rowwise", scale_ub: float | None = None, fast_accum: bool = True,
    ue8m0: bool = False, activation: str | None = None, gated: bool = False, kernel: str = "auto",
) -> list[Tensor]:  # fmt: skip
    """`activation(x @ w.T + bias) + residual` for each weight; `weights` serve the gradient.

    `x_scale` and `x_blocks` describe an `x` that is quantized already, and `input_scale` is the
    layer's static scale. Stacked weights take `ends` or `owners`, or else an `x` that has a
    matrix for each expert.
    """
    require(scheme in SCHEMES, f"scheme must be one of {tuple(SCHEMES)}")
    require(len(codes) == len(scales) == len(blocks or codes) > 0, "lists must be equally long")
    setting = Setting(scheme, scale_ub, fast_accum, ue8m0)
    dtype = dtype or (x.dtype if x.dtype in FLOATS else torch.bfloat16)
    experts, leading = int(codes[0].shape[0]) if codes[0].ndim == 3 else 0, x.shape[:-1]
    if experts and ends is None and owners is None:
        require(x.ndim == 3 and len(x) == experts, "x must have a matrix for each expert")
        ends = torch.arange(1, experts + 1, device=x.device) * x.shape[1]
        x = x.flatten(0, 1)
    if owners is not None:  # Indexing wraps negative numbers and refuses large ones, as eager does.
        owners = torch.arange(experts, dtype=torch.int32, device=x.device)[owners]
    operands = Operands(
        x, codes, scales, biases, x_scale, residual, blocks or (), x_blocks,
        None if ends is None else ends.int(), owners,
    )  # fmt: skip
    operands = _with_input_scales(operands, setting, input_scale, dtype)
    by_row = SCHEMES[scheme].block_rows > 1 and any(
        each.shape[-2] == weight.shape[-2] > 1
        for each, weight in zip(operands.blocks, codes, strict=False)
    )
    if by_row:
        operands = operands.with_weights([each.by_row() for each in operands.weights])
    x = operands.x
    problem = Problem(
        0,
        int(x.shape[-1]) * (2 if x.dtype == E2M1_PAIRS else 1),
        tuple(int(each.shape[-2]) for each in codes),
        x.dtype,
        dtype,
        setting,
        tuple(None if bias is None else bias.dtype for bias in biases),
        activation,
        gated,
        None if residual is None else residual.dtype,
        bool(by_row),
        experts and 1 << (experts - 1).bit_length(),
        ends is not None,
    )
    validate(problem, operands, weights, kernel)
    differentiable = [x, residual, *biases, *weights]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in differentiable):
        outputs = run_with_gradient(problem, kernel, operands, weights)
    else:
        outputs = run(problem, kernel, operands)
    return [y.view(*leading, y.shape[-1]) for y in outputs] if x.ndim <= len(leading) else outputs


def _with_input_scales(
    operands: Operands, setting: Setting, static: Tensor | None, dtype: torch.dtype
) -> Operands:
    """Fill in the scales that the caller left out."""
    x, x_scale, x_blocks = operands.x, operands.x_scale, operands.x_blocks
    scheme = SCHEMES[setting.scheme]
    if x.dtype in (E4M3, E2M1_PAIRS):
        four_bits = x.dtype == E2M1_PAIRS
        require(
            not four_bits or (scheme.bits == 4 and x_blocks is not None),
            "packed e2m1 input needs its block scales and an nvfp4 layer",
        )
        if x_scale is None and static is not None:
            x_scale = static if four_bits else static * (scheme.limit / E4M3_MAX)
        rows = x.new_ones((*x.shape[:-1], 1), dtype=torch.float32)
        x_scale = rows if x_scale is None else x_scale.float().expand_as(rows)
        if four_bits and x_blocks is not None and x_blocks.dtype == torch.uint8:
            x_blocks = x_blocks.view(E4M3)
        if scheme.quantizes_input and four_bits == (scheme.bits == 4):
            if scheme.block and x_blocks is None:
                x_blocks = rows.expand(*x.shape[:-1], scheme.blocks_in(x.shape[-1]))
            return operands._replace(x_scale=x_scale, x_blocks=x_blocks)
        x = reference.dequantize(x, x_scale, x_blocks)
        x = x if scheme.quantizes_input else x.to(dtype)
    else:
        require(x_scale is None and x_blocks is None, "x_scale goes with a quantized input")
    if not (scheme.per_tensor and scheme.quantizes_input):
        static = None
    elif static is None:
        values = x.detach()
        if operands.ends is not None:  # Rows past the last end may never have been written.
            rows = torch.arange(x.shape[0], device=x.device)[:, None]
            values = values.where(rows < operands.ends[-1], 0)
        static = reference.tensor_scale(values, setting.scheme, setting.scale_ub)
    return operands._replace(x=x, x_scale=static, x_blocks=None)


library.impl("quantize", reference.quantize, "CompositeImplicitAutograd")
library.impl("linear", _linear, "CompositeImplicitAutograd")

linear = torch.ops.fp8_fx.linear.default
quantize = torch.ops.fp8_fx.quantize.default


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
