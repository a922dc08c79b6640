"""GPTQ: round a matrix column by column, and let the later columns make up for each error.

An error E in the weight costs `|E L|²` in the output, where `L Lᵀ = XᵀX` and L is lower triangular.
Column k of `E L` depends only on columns k and up of E. So going from the last column to the first,
each is rounded to the codes that bring its column of `E L` nearest to zero. This gives the same
result as the usual formulation, and needs no inverse.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.accuracy.search import BlockSearch
from fp8_fx.formats.format import Format, Quantized, inverse_of
from fp8_fx.weights.packing import write

_PANEL = 64  # columns whose errors reach the remaining ones in one matrix product
# Added to the Hessian's diagonal, as a share of its median: a few huge inputs would decide a mean.
# It is large because later inputs are never quite like those of calibration.
_DAMPING = 0.2


class Factor(NamedTuple):
    """L, for the inputs from the weakest to the strongest, which is rounded first."""

    order: Tensor
    feedback: Tensor  # L, with each column divided by its diagonal element
    costs: Tensor  # of a squared error in each input's weight, once the others have made up for it


def factorize(hessian: Tensor, tokens: int, format: Format, caution: float = 1) -> Factor:
    """`hessian` is XᵀX, summed over so many `tokens`. `caution` multiplies the damping."""
    K = len(hessian)
    hessian = format.unrotated(format.unrotated(hessian).mT).mT
    order = _weakest_first(hessian.diagonal(), format.block_size if _rescales(format) else 1)
    hessian = hessian[order].gather(1, order.expand(K, K))
    diagonal = hessian.diagonal()
    damping = (caution * _DAMPING * diagonal[diagonal > 0].median()).nan_to_num().clamp(min=1e-30)
    # The fewer the tokens for each input, the more of their correlations are chance.
    diagonal.mul_(1 + K / tokens).add_(damping)
    lower, _ = torch.linalg.cholesky_ex(hessian)  # The caller checks what comes of it.
    pivots = lower.diagonal().clone()
    return Factor(order, lower.div_(pivots), pivots.square()[order.argsort()])


def _rescales(format: Format) -> bool:
    """Whether each block is rounded in one go, and gets its scale just before.

    Feedback moves the values that are still to be rounded, and a small block's best scale moves
    with them. Powers of two are too coarse to gain from that.
    """
    return format.is_microscaled and not format.has_power_of_two_scales


def _weakest_first(strengths: Tensor, block_size: int) -> Tensor:
    """An order of the inputs that keeps blocks whole, and ranks each by its strongest input."""
    blocks = strengths.view(-1, block_size)
    order = blocks.amax(1).argsort(stable=True)
    return (block_size * order[:, None] + blocks[order].argsort(dim=1, stable=True)).flatten()


def feed_back_errors(values: Tensor, fitted: Quantized, plain: Quantized, factor: Factor) -> None:
    """Give `fitted` new codes. Any new scales are searched for near those of `plain`."""
    format, K, (order, feedback, costs) = fitted.format, values.shape[1], factor
    columns = format.unrotated(values).mT[order].contiguous()
    scales = fitted.value_scales().mT.contiguous().expand_as(columns)
    targets, codes = columns.clone(), torch.empty_like(columns)
    search = BlockSearch(plain, fitted) if _rescales(format) else None
    panel = format.block_size if search else _PANEL
    for stop in range(K, 0, -panel):
        start = max(stop - panel, 0)
        inputs = order[start:stop]
        steps = scales[inputs]
        if search:
            steps[:] = search.choose(int(inputs[0]) // panel, targets[start:stop], costs[inputs])
        inverses = inverse_of(steps)
        errors = columns[start:stop]
        for k in reversed(range(start, stop)):
            target = targets[k].addmv_(errors[k + 1 - start :].T, feedback[k + 1 : stop, k])
            codes[k] = code = format.code.nearest(target * inverses[k - start])
            columns[k].addcmul_(code, steps[k - start], value=-1)
        targets[:start].addmm_(feedback[start:stop, :start].T, errors)
    write(fitted, fitted.with_codes(codes[order.argsort()].mT))


def output_error(values: Tensor, quantized: Quantized, hessian: Tensor) -> float:
    """The squared error of the layer's output on the tokens of `hessian`."""
    unit = max(float(values.abs().amax()), torch.finfo().tiny)  # so that no square underflows
    error = (quantized.dequantize() - values) / unit
    return float((error @ hessian).mul_(error).sum(dtype=torch.float64)) * unit**2
