"""Choose each scale among its format's candidates, for the least error in the layer's output."""

import torch
from torch import Tensor

from fp8_fx.formats.format import Format, Quantized, as_bytes, ceil_div, inverse_of, round_up
from fp8_fx.weights.packing import allocate, write

_SLICE = 2**18  # elements, which keeps a CPU's temporaries in its cache
_GPU_SLICE = 2**24


def search_width(format: Format) -> int:
    """How many neighbouring inputs are weighed together. Long blocks would need too many sums."""
    return format.block_size if format.is_microscaled else 1


def search_scales(values: Tensor, plain: Quantized, hessians: Tensor) -> Quantized:
    """`hessians` are the pieces on the diagonal of XᵀX: [K / width, width, width]."""
    format, (N, K) = plain.format, values.shape
    elements = _SLICE if values.is_cpu else _GPU_SLICE
    rows = round_up(ceil_div(elements, K), format.block_rows)
    best = allocate(values.shape, format, values.device)
    for start in range(0, N, rows):
        stop = min(start + rows, N)
        part = _search(values[start:stop], plain.channels(start, stop), hessians)
        write(best.channels(start, stop), part)
    return best


class BlockSearch:
    """`search_scales` for one block of inputs at a time, as GPTQ needs it.

    `into` is a result of `search_scales`, so its row scales suit the candidates.
    """

    def __init__(self, plain: Quantized, into: Quantized) -> None:
        candidates = plain.format.scale_candidates(plain)
        options = [as_bytes(candidate.tensors["block_scales"]).T for candidate in candidates]
        self.options = torch.stack(options, 1)  # [blocks, candidates, N]
        self.unit, self.into = plain.scale[:, 0], into

    def choose(self, block: int, columns: Tensor, costs: Tensor) -> Tensor:
        """Store the best scales for `columns`, which are [inputs, N]. Return them as values."""
        format, options = self.into.format, self.options[block]
        element = format.block_scale
        assert element is not None
        scales = (element.decode(options.view(element.dtype)) * self.into.scale.T)[:, None]
        error = _error(columns, scales, format).div_(self.unit)
        choice = error.square_().mul_(costs[:, None]).sum(1).min(0, keepdim=True).indices
        as_bytes(self.into.tensors["block_scales"])[:, block] = options.gather(0, choice)
        return scales[:, 0].gather(0, choice)


def _error(values: Tensor, scales: Tensor, format: Format) -> Tensor:
    return format.code.nearest(values * inverse_of(scales)).mul_(scales).sub_(values)


def _search(values: Tensor, plain: Quantized, hessians: Tensor) -> Quantized:
    format, candidates = plain.format, plain.format.scale_candidates(plain)
    if len(candidates) == 1:
        return plain
    costs = []
    for candidate in candidates:
        error = _error(values, candidate.value_scales(), format)
        error.div_(plain.scale)  # Squares of a very small weight's errors would underflow.
        costs.append(format.reduce_blocks(_weighed(error, hessians), torch.sum))
    choice = torch.stack(costs, -1).argmin(-1, keepdim=True)
    finest = "block_scales" if format.block_scale else "scale"
    options = torch.stack([as_bytes(candidate.tensors[finest]) for candidate in candidates], -1)
    chosen = {finest: options.gather(-1, choice)[..., 0]}
    best = format.wrap(**candidates[0].tensors | chosen)
    return best.with_codes(format.code.nearest(values * inverse_of(best.value_scales())))


def _weighed(error: Tensor, hessians: Tensor) -> Tensor:
    """Terms that add up to `e H eᵀ` in each group."""
    if hessians.shape[-1] == 1:
        return error.square_().mul_(hessians.flatten())
    groups = error.unflatten(1, (len(hessians), -1)).transpose(0, 1)
    return error.mul_((groups @ hessians).transpose(0, 1).flatten(1))
