"""Compare a kernel with the reference, element by element, before trusting it."""

import math

import torch
from torch import Tensor

from fp8_fx import reference
from fp8_fx.problem import BLOCK_ROWS, E2M1_PAIRS, E4M3, Operands, Packed, Problem, Runner

# Kernels take the number of experts at run time, so a few stand for a stack of any size.
PROBED_EXPERTS = 8


class _Dice:
    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(0)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def whole(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.half) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=self.device)
        return values.random_(low, high + 1, generator=self.generator)


def exact_operands(problem: Problem, tokens: int, device: torch.device) -> Operands:
    """Random operands whose sums are exact even in a tensor core's short accumulator.

    FP8 input codes are 64 times a whole number up to 7, and weight codes are -1, 0 or 1. So a
    kernel must match the reference to the output's rounding, and a single wrong term shows.
    """
    dice, experts = _Dice(device), min(problem.experts, PROBED_EXPERTS)
    stack = [experts] if experts else []
    x, x_scale = _exact_input(problem, tokens, dice)
    x_blocks = ends = owners = residual = None
    if problem.prequantized:
        x, x_scale, x_blocks, _ = reference.quantize_input(x, problem.setting, x_scale)
    if problem.grouped:  # Expert 1 gets no tokens.
        owners = dice.whole(0, experts - 1, tokens, dtype=torch.int32)
        owners = owners.where(owners != 1, 0).sort().values
        ends = (owners <= torch.arange(experts, device=device)[:, None]).sum(1, dtype=torch.int32)
        owners = owners if any(problem.biases) else None
    elif experts:
        owners = dice.whole(0, experts - 1, tokens, dtype=torch.int32)
    if problem.residual:
        residual = dice.uniform(-1, 1, tokens, problem.widths[0]).to(problem.residual)
    biases = [
        dice.uniform(-1, 1, *stack, width).to(dtype) if dtype else None
        for width, dtype in zip(problem.widths, problem.biases, strict=True)
    ]
    x = x.to(problem.input_dtype)
    operands = Operands(x, (), (), biases, x_scale, residual, (), x_blocks, ends, owners)
    return operands.with_weights([_exact_weight(problem, stack, n, dice) for n in problem.widths])


def _exact_input(problem: Problem, tokens: int, dice: _Dice) -> tuple[Tensor, Tensor | None]:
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
    return x.flatten(1)[:, :depth].contiguous(), x.new_full((1,), 2.0**-8) if static else None


def _exact_weight(problem: Problem, stack: list[int], width: int, dice: _Dice) -> Packed:
    scheme, depth = problem.scheme, problem.depth
    # Scales of few bits keep the reference exact where the user has turned TF32 on.
    scale = dice.whole(8, 15, *stack, width, 1).float() / 2 ** (3 + depth.bit_length() // 2)
    if scheme.bits == 4:
        codes = dice.whole(0, 255, *stack, width, depth // 2, dtype=E2M1_PAIRS)
        blocks = dice.whole(1, 4, *stack, width, scheme.blocks_in(depth)) / 8
        return Packed(codes, scale, blocks.to(E4M3))
    codes = dice.whole(-1, 1, *stack, width, depth).to(E4M3)
    if not scheme.block:
        return Packed(codes, scale)
    rows = width if problem.blocks_by_row else -(-width // scheme.block_rows)
    return Packed(codes, scale, dice.whole(2, 8, *stack, rows, scheme.blocks_in(depth)).float() / 8)


def mismatch(problem: Problem, operands: Operands, runner: Runner) -> str | None:
    """Describe how `runner` differs from the reference on `exact_operands`, if it does."""
    outputs = runner(operands)
    # The reference works in fp32, so it takes the channels a slice at a time to spare memory.
    longest = max(problem.depth, len(operands.x)) * BLOCK_ROWS
    channels = max(2**24 // longest, 1) * BLOCK_ROWS
    wrong = 0
    for start in range(0, max(problem.widths), channels):
        part = slice(start, start + channels)
        weights = [
            weight.channels(min(start, width), min(part.stop, width))
            for weight, width in zip(operands.weights, problem.widths, strict=True)
        ]
        sliced = operands.with_weights(weights)._replace(
            biases=[None if each is None else each[..., part] for each in operands.biases],
            residual=None if operands.residual is None else operands.residual[:, part],
        )
        for got, expected in zip(outputs, reference.linear(problem, sliced), strict=True):
            # One step of the output's rounding, and fp32 noise on terms of size 1 that cancel.
            close = torch.isclose(
                got[:, part].float(), expected.float(), torch.finfo(got.dtype).eps, 1e-4
            )
            wrong += int(close.logical_not().sum())
    return f"{wrong} outputs differ from the reference" if wrong else None
