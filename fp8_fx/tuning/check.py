"""Compare a kernel with the reference, element by element, before trusting it."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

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
    outputs = runner(operands)
    wrong: Tensor | int = 0  # It stays on the device until the end.
    for rows, channels, piece in _pieces(problem, operands):
        for got, expected in zip(outputs, reference.linear(problem, piece), strict=True):
            # One step of the output's rounding, and fp32 noise on terms of size 1 that cancel.
            step = torch.finfo(got.dtype).eps
            close = torch.isclose(got[rows, channels].float(), expected.float(), step, atol=1e-4)
            wrong = close.logical_not().sum() + wrong
    return f"{int(wrong)} outputs differ from the reference" if wrong else None


def _pieces(problem: Problem, operands: Operands) -> Iterator[tuple[slice, slice, Operands]]:
    """Ranges of tokens and channels, and their operands. The reference needs much memory."""
    height = min(max(PIECE // problem.K, 1), 2048)
    width = max(height // 128, 1) * 128
    for first_token in range(0, len(operands.x), height):
        rows = slice(first_token, first_token + height)
        some_tokens = _of_tokens(problem, operands, rows)
        for first_channel in range(0, max(problem.Ns), width):
            channels = slice(first_channel, first_channel + width)
            yield rows, channels, _of_channels(problem, some_tokens, channels)


def _of_tokens(problem: Problem, operands: Operands, rows: slice) -> Operands:
    x = operands.x[rows]
    piece = operands._replace(
        x=x,
        residual=_indexed(operands.residual, rows),
        owners=_indexed(operands.owners, rows),
        x_block_scales=_indexed(operands.x_block_scales, rows),
    )
    if problem.prequantized:
        piece = piece._replace(x_scale=_indexed(operands.x_scale, rows))
    if problem.norm and problem.norm.batched:  # Each token becomes a sample of its own.
        assert operands.norm_weight is not None
        tokens_per_sample = len(operands.x) // len(operands.norm_weight)
        tokens = torch.arange(rows.start, rows.start + len(x), device=x.device)
        samples = tokens // tokens_per_sample
        piece = piece._replace(
            norm_weight=operands.norm_weight[samples],
            norm_bias=_indexed(operands.norm_bias, samples),
        )
    if operands.ends is not None:
        piece = piece._replace(ends=(operands.ends - rows.start).clamp(0, len(x)))
    return piece


def _of_channels(problem: Problem, operands: Operands, channels: slice) -> Operands:
    weights = [
        weight.channels(min(channels.start, N), min(channels.stop, N))
        for weight, N in zip(operands.weights(problem.format), problem.Ns, strict=True)
    ]
    return operands.with_weights(weights)._replace(
        biases=[None if bias is None else bias[..., channels] for bias in operands.biases],
        residual=None if operands.residual is None else operands.residual[:, channels],
    )


def _indexed(tensor: Tensor | None, index: slice | Tensor) -> Tensor | None:
    return None if tensor is None else tensor[index]
