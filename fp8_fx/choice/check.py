"""Compare a kernel with the reference, element by element, before trusting it."""

import math

import torch
from torch import Tensor

from fp8_fx import reference
from fp8_fx.problem import E4M3, Operands, Problem, Runner
from fp8_fx.schemes import SCHEMES


def exact_operands(problem: Problem, tokens: int, device: torch.device) -> Operands:
    """Random operands whose sums are exact even in a tensor core's short accumulator.

    Input codes are 64 times a whole number up to 7, and weight codes are -1, 0 or 1. So a kernel
    must match the reference to the output's rounding, and a single wrong term shows.
    """
    generator = torch.Generator(device).manual_seed(0)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

    def whole(limit: int, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.float16, device=device)
        return values.random_(-limit, limit + 1, generator=generator)

    depth = problem.depth
    x, x_scale = whole(7, tokens, depth).float(), None
    peaks = torch.randint(depth, (tokens, 1), device=device, generator=generator)
    row_size = uniform(0.25, 1, tokens, 1).mul_(8).round_() / 32
    if problem.input_dtype == E4M3:
        x, x_scale = x * 64, row_size / 64
    else:
        if SCHEMES[problem.setting.scheme].quantizes_input:  # Noise that rounding must remove.
            x *= uniform(0.99, 1, tokens, depth)
        x = x.scatter_(1, peaks, 7.0) * row_size
        if problem.setting.scale_ub is not None:  # Keep the peak below the bound.
            x *= 2.0 ** min(math.floor(math.log2(problem.setting.scale_ub / 2)), 0)
    return Operands(
        x.to(problem.input_dtype),
        [whole(1, width, depth).to(E4M3) for width in problem.widths],
        [uniform(1, 2, width, 1) / math.sqrt(depth) for width in problem.widths],
        [
            uniform(-1, 1, width).to(dtype) if dtype else None
            for width, dtype in zip(problem.widths, problem.biases, strict=True)
        ],
        x_scale,
        uniform(-1, 1, tokens, problem.widths[0]).to(problem.residual)
        if problem.residual
        else None,
    )


def mismatch(problem: Problem, operands: Operands, runner: Runner) -> str | None:
    """Describe how `runner` differs from the reference on `exact_operands`, if it does."""
    outputs = runner(operands)
    # The reference works in fp32, so it takes the channels a slice at a time to spare memory.
    channels = max(2**24 // max(problem.depth, len(operands.x)), 1)
    wrong = 0
    for start in range(0, max(problem.widths), channels):
        part = slice(start, start + channels)
        sliced = operands._replace(
            codes=[each[part] for each in operands.codes],
            scales=[each[part] for each in operands.scales],
            biases=[None if each is None else each[part] for each in operands.biases],
            residual=None if operands.residual is None else operands.residual[:, part],
        )
        for got, expected in zip(outputs, reference.linear(problem, sliced), strict=True):
            # One step of the output's rounding, and fp32 noise on terms of size 1 that cancel.
            close = torch.isclose(
                got[:, part].float(), expected.float(), torch.finfo(got.dtype).eps, 1e-4
            )
            wrong += int(close.logical_not().sum())
    return f"{wrong} outputs differ from the reference" if wrong else None
