"""Compare a kernel with the reference, element by element, before trusting it."""

import itertools
from collections.abc import Iterator

import torch

from fp8_fx.kernels import reference
from fp8_fx.kernels.problem import Operands, Problem, Runner
from fp8_fx.tuning.probe import PIECE, Size, exact_operands

_seeds = itertools.count(1)


def mismatch(problem: Problem, size: Size, device: torch.device, runner: Runner) -> str | None:
    """Describe how `runner` differs from the reference, if it does.

    Each check draws new operands. With the same ones, a kernel that writes nothing would pass,
    because the allocator hands it memory that still holds the last answer.
    """
    operands = exact_operands(problem, size, device, next(_seeds))
    outputs, wrong = runner(operands), 0
    for rows, channels, piece in _pieces(problem, operands):
        for got, expected in zip(outputs, reference.linear(problem, piece), strict=True):
            # One step of the output's rounding, and fp32 noise on terms of size 1 that cancel.
            close = torch.isclose(
                got[rows, channels].float(), expected.float(), torch.finfo(got.dtype).eps, 1e-4
            )
            wrong = close.logical_not().sum() + wrong  # type: ignore[assignment]
    return f"{int(wrong)} outputs differ from the reference" if wrong else None


def _pieces(problem: Problem, operands: Operands) -> Iterator[tuple[slice, slice, Operands]]:
    """Ranges of tokens and channels, and their operands. The reference needs much memory."""
    height = min(max(PIECE // problem.K, 1), 2048)
    width = max(height // 128, 1) * 128
    for first in range(0, len(operands.x), height):
        rows = slice(first, first + height)
        by_token = [
            "x",
            "residual",
            "owners",
            "x_block_scales",
            *["x_scale"] * problem.prequantized,
        ]
        present = [name for name in by_token if getattr(operands, name) is not None]
        some = operands._replace(**{name: getattr(operands, name)[rows] for name in present})
        if problem.norm and problem.norm.batched:  # Each token becomes a sample of its own.
            vectors = {key: getattr(some, key) for key in ("norm_weight", "norm_bias")}
            tokens = torch.arange(first, first + len(some.x), device=some.x.device)
            samples = tokens // (len(operands.x) // len(vectors["norm_weight"]))
            some = some._replace(**{key: x[samples] for key, x in vectors.items() if x is not None})
        if some.ends is not None:
            some = some._replace(ends=(some.ends - first).clamp(0, len(some.x)))
        for start in range(0, max(problem.Ns), width):
            channels = slice(start, start + width)
            weights = [
                weight.channels(min(start, outputs), min(channels.stop, outputs))
                for weight, outputs in zip(
                    operands.weights(problem.format), problem.Ns, strict=True
                )
            ]
            piece = some.with_weights(weights)._replace(
                biases=[None if each is None else each[..., channels] for each in some.biases],
                residual=None if some.residual is None else some.residual[:, channels],
            )
            yield rows, channels, piece
