"""GPTQ: round a matrix column by column, and let the later columns make up for each error.

An error E in the weight costs `|E L|²` in the output, where `L Lᵀ = XᵀX` and L is lower triangular.
Column k of `E L` depends only on columns k and up of E. So going from the last column to the first,
each is rounded to the codes that bring its column of `E L` nearest to zero. This gives the same
result as the usual formulation, and needs no inverse.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.formats.format import Format, Quantized, inverse_of

_PANEL = 64  # columns whose errors reach the remaining ones in one matrix product
_DAMPING = 0.01  # of the mean of the Hessian's diagonal


class Factor(NamedTuple):
    """L, for the inputs from the weakest to the strongest, which is rounded first."""

    order: Tensor
    feedback: Tensor  # L, with each column divided by its diagonal element
    costs: Tensor  # of a squared error in each input's weight, once the others have made up for it


def factorize(hessian: Tensor, tokens: int, format: Format) -> Factor:
    """`hessian` is XᵀX, summed over so many `tokens`."""
    K = len(hessian)
    hessian = format.unrotated(format.unrotated(hessian).mT).mT
    order = hessian.diagonal().argsort(stable=True)
    hessian = hessian[order].gather(1, order.expand(K, K))
    diagonal = hessian.diagonal()
    damping = (_DAMPING * diagonal.mean()).clamp(min=1e-30)
    # The fewer the tokens for each input, the more of their correlations are chance.
    diagonal.mul_(1 + K / tokens).add_(damping)
    lower, _ = torch.linalg.cholesky_ex(hessian)  # The caller checks what comes of it.
    pivots = lower.diagonal().clone()
    return Factor(order, lower.div_(pivots), pivots.square()[order.argsort()])


def feed_back_errors(values: Tensor, scaled: Quantized, factor: Factor) -> Quantized:
    """New codes for the scales of `scaled`."""
    format, K, (order, feedback, _) = scaled.format, values.shape[1], factor
    columns = format.unrotated(values).mT[order].contiguous()
    scales = scaled.value_scales().mT.contiguous().expand_as(columns)
    targets, codes = columns.clone(), torch.empty_like(columns)
    for stop in range(K, 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        steps = scales[order[start:stop]]
        inverses = inverse_of(steps)
        errors = columns[start:stop]
        for k in reversed(range(start, stop)):
            target = targets[k].addmv_(errors[k + 1 - start :].T, feedback[k + 1 : stop, k])
            codes[k] = code = format.code.nearest(target * inverses[k - start])
            columns[k].addcmul_(code, steps[k - start], value=-1)
        targets[:start].addmm_(feedback[start:stop, :start].T, errors)
    return scaled.with_codes(codes[order.argsort()].mT)


def output_error(values: Tensor, quantized: Quantized, hessian: Tensor) -> float:
    """The squared error of the layer's output on the tokens of `hessian`."""
    unit = max(float(values.abs().amax()), torch.finfo().tiny)  # so that no square underflows
    error = (quantized.dequantize() - values) / unit
    return float((error @ hessian).mul_(error).sum(dtype=torch.float64)) * unit**2
