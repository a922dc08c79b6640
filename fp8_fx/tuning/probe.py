"""Made-up operands on which to check and time kernels, in little more memory than a real call."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.kernels import reference
from fp8_fx.kernels.problem import E2M1_PAIRS, E4M3, Operands, Packed, Problem

# Elements that are worked on at a time, so that temporaries stay small.
PIECE = 2**22
# Kernels take the number of experts at run time, so a few stand for a stack of any size.
_MOST_EXPERTS = 8
# What a probe may spend on tokens beyond the real call's, to be timed at its bucket's size.
_SPARE_BYTES = 32 * 2**20


class Size(NamedTuple):
    """What a `Problem` holds only rounded up."""

    tokens: int
    experts: int = 0


def probe_size(problem: Problem, real: Size) -> Size:
    experts = min(real.experts, _MOST_EXPERTS)
    per_token = 6 * problem.depth + 8 * sum(problem.widths)  # at most, with scratch and residual
    affordable = real.tokens + _SPARE_BYTES // per_token
    return Size(min(problem.tokens * max(experts, 1), affordable), experts)


def fill(tensor: Tensor, make: Callable[[int, int], Tensor]) -> Tensor:
    """Write `make(rows, columns)` into a contiguous tensor, a piece at a time."""
    columns = tensor.shape[-1]
    for piece in tensor.view(-1, columns).split(max(PIECE // columns, 1)):
        piece.copy_(make(len(piece), columns))
    return tensor


class _Dice:
    def __init__(self, device: torch.device, seed: int) -> None:
        self.device = device
        self.generator = (
            None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
        )

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.empty(torch.float32, *shape).uniform_(low, high, generator=self.generator)

    def whole(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.half) -> Tensor:
        return self.empty(dtype, *shape).random_(low, high + 1, generator=self.generator)


def exact_operands(problem: Problem, size: Size, device: torch.device, seed: int = 0) -> Operands:
    """Random operands whose sums are exact even in a tensor core's short accumulator.

    FP8 input codes are 64 times a whole number up to 7, and weight codes are -1, 0 or 1. So a
    kernel must match the reference to the output's rounding, and a single wrong term shows.
    """
    dice, (tokens, experts) = _Dice(device, seed), size
    stack = [experts] if experts else []
    x, x_scale, x_blocks = _exact_input(problem, tokens, dice)
    ends = owners = residual = None
    if problem.grouped:  # Expert 1 gets no tokens.
        owners = dice.whole(0, experts - 1, tokens, dtype=torch.int32)
        owners = owners.where(owners != 1, 0).sort().values
        ends = (owners <= torch.arange(experts, device=device)[:, None]).sum(1, dtype=torch.int32)
        owners = owners if any(problem.biases) else None
    elif experts:
        owners = dice.whole(0, experts - 1, tokens, dtype=torch.int32)
    if problem.residual:
        residual = dice.empty(problem.residual, tokens, problem.widths[0])
        fill(residual, lambda *shape: dice.uniform(-1, 1, *shape))
    biases = [
        dice.uniform(-1, 1, *stack, width).to(dtype) if dtype else None
        for width, dtype in zip(problem.widths, problem.biases, strict=True)
    ]
    operands = Operands(x, (), (), biases, x_scale, residual, (), x_blocks, ends, owners)
    return operands.with_weights([_exact_weight(problem, stack, n, dice) for n in problem.widths])


def _exact_input(
    problem: Problem, tokens: int, dice: _Dice
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`x`, `x_scale` and `x_blocks`."""
    scheme = problem.scheme
    static = scheme.per_tensor and scheme.quantizes_input
    scale = dice.empty(torch.float32, 1).fill_(2.0**-8) if static else None
    x = dice.empty(
        problem.input_dtype, tokens, problem.depth // (1 + (problem.input_dtype == E2M1_PAIRS))
    )
    scales, blocks = [], []
    for piece in x.split(max(PIECE // problem.depth, 1)):
        values = _exact_values(problem, len(piece), dice)
        if problem.prequantized:
            values, row_scales, block_scales, _ = reference.quantize_input(
                values, problem.setting, scale
            )
            scales.append(row_scales)
            blocks += [] if block_scales is None else [block_scales]
        piece.copy_(values)
    return x, torch.cat(scales) if scales else scale, torch.cat(blocks) if blocks else None


def _exact_values(problem: Problem, tokens: int, dice: _Dice) -> Tensor:
    """Whole numbers times a power of two, in which each run that shares a scale has a peak."""
    scheme, depth = problem.scheme, problem.depth
    run = scheme.block or depth
    shape = (tokens, -(-depth // run))
    largest, peak = (4, 6.0) if scheme.bits == 4 else (7, 7.0)
    x = dice.whole(-largest, largest, *shape, run).float()
    if scheme.quantizes_input:  # Noise that rounding must remove.
        x *= dice.uniform(0.99, 1, *x.shape)
    peaks = dice.whole(0, (depth - 1) % run, *shape, 1, dtype=torch.int64)
    static = scheme.per_tensor and scheme.quantizes_input
    smallest = -2 if static and not scheme.block else -4
    x = x.scatter_(2, peaks, peak) * 2 ** dice.whole(smallest, -2, *shape, 1).float()
    if problem.setting.scale_ub is not None and not static:  # Keep the peak below the bound.
        x *= 2.0 ** min(math.floor(math.log2(problem.setting.scale_ub / 2)), 0)
    return x.flatten(1)[:, :depth]


def _exact_weight(problem: Problem, stack: list[int], width: int, dice: _Dice) -> Packed:
    scheme, depth = problem.scheme, problem.depth
    # Scales of few bits keep the reference exact where the user has turned TF32 on.
    scale = dice.whole(8, 15, *stack, width, 1).float() / 2 ** (3 + depth.bit_length() // 2)
    if scheme.bits == 4:
        codes = dice.whole(0, 255, *stack, width, depth // 2, dtype=E2M1_PAIRS)
        blocks = dice.empty(E4M3, *stack, width, scheme.blocks_in(depth))
        return Packed(codes, scale, fill(blocks, lambda *shape: dice.whole(1, 4, *shape) / 8))
    codes = fill(dice.empty(E4M3, *stack, width, depth), lambda *shape: dice.whole(-1, 1, *shape))
    if not scheme.block:
        return Packed(codes, scale)
    rows = width if problem.blocks_by_row else -(-width // scheme.block_rows)
    return Packed(
        codes,
        scale,
        dice.whole(2, 8, *stack, rows, scheme.blocks_in(depth), dtype=torch.float32).div_(8),
    )
