"""From a weight to codes and scales, and from a view of a weight to a slice of those."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels import reference
from fp8_fx.kernels.problem import E2M1_PAIRS, E4M3, Packed
from fp8_fx.model.records import Reason


def allocate(shape: Sequence[int], setting: Setting, device: torch.device | str) -> Packed:
    """Unwritten storage for a weight of [outputs, inputs] or [experts, outputs, inputs]."""
    scheme, (*stack, outputs, inputs) = SCHEMES[setting.scheme], shape

    def empty(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        # Inference tensors could not be saved for backward or rewritten later.
        with torch.inference_mode(False):
            return torch.empty(*stack, rows, columns, dtype=dtype, device=device)

    codes, blocks = (E2M1_PAIRS, E4M3) if scheme.bits == 4 else (E4M3, torch.float32)
    rows = -(-outputs // scheme.block_rows)
    return Packed(
        empty(outputs, inputs * scheme.bits // 8, codes),
        empty(outputs, 1, torch.float32),
        empty(rows, scheme.blocks_in(inputs), blocks) if scheme.block else None,
    )


@torch.no_grad()
def pack(weight: Tensor, setting: Setting, into: Packed | None = None) -> Packed:
    """Quantize a weight as `allocate` shapes it, in slices that keep the temporaries small."""
    into = into or allocate(weight.shape, setting, weight.device)
    if weight.ndim == 3:
        for index, matrix in enumerate(weight):
            pack(matrix, setting, into.expert(index))
        return into
    scheme, (outputs, inputs) = SCHEMES[setting.scheme], weight.shape
    rows = -(-max(outputs // 16, 2**16 // inputs, 1) // scheme.block_rows) * scheme.block_rows
    scale = None
    if scheme.per_tensor:
        scales = [reference.tensor_scale(part, setting.scheme) for part in weight.split(rows)]
        scale = torch.stack(scales).amax(0)
    for start in range(0, outputs, rows):
        part = reference.quantize_weight(weight[start : start + rows], setting, scale)
        write(into.channels(start, min(start + rows, outputs)), part)
    return into


def write(target: Packed, source: Packed) -> None:
    """Copy a matrix in place. `target` must have as many rows of block scales, or more."""
    if target.is_by_row:
        source = source.by_row()
    for old, new in zip(target[:3], source[:3], strict=True):
        if old is not None and new is not None:
            old.data.copy_(new)  # Through `.data`, which inference tensors allow too.
            torch.autograd.graph.increment_version(old)  # A backward that saved it must fail.


class Window(NamedTuple):
    """A range of output channels of a stored matrix."""

    transposed: bool  # stored as [inputs, outputs]
    start: int
    stop: int


def find_window(
    stored_shape: Sequence[int], stored_stride: Sequence[int], offset: int,
    shape: Sequence[int], stride: Sequence[int],
) -> Window | None:  # fmt: skip
    """Which whole channels an [outputs, inputs] view at `offset` covers, if it is that simple.

    Of a stack of experts, the view must cover all.
    """
    if len(shape) == 3:
        if (shape[0], stride[0]) != (stored_shape[0], stored_stride[0]):
            return None
        window = find_window(stored_shape[1:], stored_stride[1:], offset, shape[1:], stride[1:])
        return window if shape[1] * shape[2] == stored_shape[1] * stored_shape[2] else None
    for transposed in (False, True):
        order = slice(None, None, -1 if transposed else 1)
        (channels, inputs), steps = stored_shape[order], stored_stride[order]
        alike = all(n == 1 or a == b for n, a, b in zip(shape, stride, steps, strict=True))
        start, rest = divmod(offset, max(steps[0], 1))
        if alike and shape[1] == inputs and not rest and 0 <= start <= channels - shape[0]:
            return Window(transposed, start, start + shape[0])
    return None


def oriented(sizes: Sequence[int], transposed: bool) -> tuple[int, ...]:
    """Sizes or strides, with the last two swapped if `transposed`."""
    return (*sizes[:-2], sizes[-1], sizes[-2]) if transposed else tuple(sizes)


def misfit(setting: Setting, inputs: int) -> Reason | None:
    """Why a scheme cannot hold a matrix with so many inputs, if it cannot."""
    scheme = SCHEMES[setting.scheme]
    if scheme.bits == 8 or inputs % scheme.block == 0:
        return None
    why = f"{setting.scheme} needs a multiple of {scheme.block} inputs, and it has {inputs}"
    return Reason(why, "Give it another scheme.")
