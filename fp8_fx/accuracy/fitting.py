"""Fit one weight's scales and codes to the statistics of its inputs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.accuracy.gptq import Factor, factorize, feed_back_errors, output_error
from fp8_fx.accuracy.search import search_scales, search_width
from fp8_fx.accuracy.statistics import Inputs
from fp8_fx.formats.format import Format, Quantized
from fp8_fx.weights.packing import allocate, quantize_weight, write

# To make up for an error on a huge input, GPTQ can move other weights by far more than a rounding
# would, which ruins inputs unlike those of calibration. It then starts again with more damping.
_MOST_DRIFT = 3
_CAUTIONS = [32**step for step in range(7)]
_Range = tuple[slice, slice]  # rows and columns


class _Share(NamedTuple):
    """A part of a matrix that has inputs of its own. Only DBRX's matrices have several."""

    rows: slice
    columns: slice
    pieces: Tensor  # by which the search weighs errors
    hessian: Tensor | None = None  # for GPTQ
    factor: Factor | None = None

    def of(self, matrix: Quantized) -> Quantized:
        rows, columns = self.rows, self.columns
        part = matrix.channels(rows.start, rows.stop).inputs(columns.start, columns.stop)
        assert part is not None
        return part


def experts_have_whole_blocks(shape: Sequence[int], format: Format, inputs: Inputs) -> bool:
    """Whether each expert of a weight of [outputs, inputs] has whole blocks to itself."""
    if len(shape) > 2 or inputs.experts == 1:
        return True
    rows, columns = next(_ranges(shape, inputs))
    if inputs.transposed:
        return format.empty(shape, "meta").inputs(0, columns.stop) is not None
    return rows.stop % format.block_rows == 0


def fit_weight(
    weight: Tensor,
    format: Format,
    inputs: Inputs,
    hessians: Mapping[int, Tensor] | None,
    shared_scale: Tensor | None = None,
) -> tuple[Quantized, bool]:
    """With `hessians`, by GPTQ. The flag tells whether a matrix was better off without it."""
    quantized, fell_back = quantize_weight(weight, format, scale=shared_scale), False
    whole = slice(0, weight.shape[-2]), slice(0, weight.shape[-1])
    width = search_width(format) if hessians is None else 1

    def share(expert: int, rows: slice, columns: slice, caution: float) -> _Share:
        moments, hessian = inputs.matrices.get(expert), (hessians or {}).get(expert)
        if moments is not None and hessian is not None:
            hessian = hessian.to(weight.device)
            factor = factorize(hessian, moments.count, format, caution)
            return _Share(rows, columns, factor.costs.view(-1, 1, 1), hessian, factor)
        if moments is not None and hessians is None:
            pieces = moments.local_hessians(inputs.through_bias, inputs.amax)
        else:  # All scales then tie, and the plain one wins.
            pieces = torch.zeros((columns.stop - columns.start) // width, width, width)
        return _Share(rows, columns, pieces.to(weight.device))

    def fit(values: Tensor, plain: Quantized, ranges: Mapping[int, _Range]) -> Quantized | None:
        """None if plain rounding is better."""
        for caution in _CAUTIONS:
            shares = [share(expert, *own, caution) for expert, own in ranges.items()]
            fitted = _search(values, plain, shares)
            if not _feed_back(values, fitted, plain, shares):
                return None
            if hessians is None or _drift(values, fitted, plain) <= _MOST_DRIFT:
                return fitted
        return None

    for index in inputs.matrices if weight.ndim > 2 else [0]:
        values, plain = weight, quantized
        if weight.ndim > 2:
            values, plain, ranges = weight[index], quantized.expert(index), {index: whole}
        else:
            ranges = dict(enumerate(_ranges(weight.shape, inputs)))
        values = values.float().contiguous()
        # Otherwise plain rounding keeps the damage visible, and within its rows.
        if values.isfinite().all():
            if fitted := fit(values, plain, ranges):
                write(plain, fitted)
                continue
            fell_back = True
        if shared_scale is not None:
            write(plain, round_plainly(values, format, shared_scale))
    return quantized, fell_back


def round_plainly(weight: Tensor, format: Format, shared_scale: Tensor | None) -> Quantized:
    """For a weight that is not fitted. It still needs the scale that its fitted siblings have."""
    scale = None if shared_scale is None else shared_scale * format.search_headroom
    return quantize_weight(weight, format, scale=scale)


def _drift(values: Tensor, fitted: Quantized, plain: Quantized) -> float:
    """The error of the fitted weights themselves, in units of plain rounding's."""
    errors = [(x.dequantize() - values).norm(dtype=torch.float64) for x in (fitted, plain)]
    # Weights that were rounded before may have no error at all.
    least = values.norm(dtype=torch.float64) * 2**-8
    return float((errors[0] / errors[1].maximum(least)).nan_to_num(0))


def _ranges(shape: Sequence[int], inputs: Inputs) -> Iterator[_Range]:
    """The rows and columns of each expert: a range of the rows that the module stores."""
    N, K = shape
    size = (K if inputs.transposed else N) // inputs.experts
    for expert in range(inputs.experts):
        own = slice(expert * size, (expert + 1) * size)
        yield (slice(0, N), own) if inputs.transposed else (own, slice(0, K))


def _search(values: Tensor, plain: Quantized, shares: Sequence[_Share]) -> Quantized:
    best = allocate(values.shape, plain.format, values.device)
    # Shares of the same rows choose together, because they have the same row scales.
    for rows, group in groupby(shares, lambda share: share.rows):
        pieces = torch.cat([share.pieces for share in group])
        found = search_scales(values[rows], plain.channels(rows.start, rows.stop), pieces)
        write(best.channels(rows.start, rows.stop), found)
    return best


def _feed_back(
    values: Tensor, fitted: Quantized, plain: Quantized, shares: Sequence[_Share]
) -> bool:
    """Run GPTQ on `fitted` in place, and tell whether it is then as good as `plain`."""
    gain = 0.0
    for share in shares:
        if share.hessian is not None and share.factor is not None:
            exact, part = values[share.rows, share.columns], share.of(fitted)
            feed_back_errors(exact, part, share.of(plain), share.factor)
            gain += output_error(exact, share.of(plain), share.hessian)
            gain -= output_error(exact, part, share.hessian)
    return gain >= 0  # NaN is not.
