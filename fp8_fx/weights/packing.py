"""From a weight to codes and scales, and from a view of a weight to a slice of those."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.formats.format import Format, Quantized, round_up
from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels.devices import gpu_of, scheme_on
from fp8_fx.model.records import Reason


def allocate(shape: Sequence[int], format: Format, device: torch.device | str) -> Quantized:
    # Inference tensors could not be saved for backward or rewritten later.
    with torch.inference_mode(False):
        return format.empty(shape, device)


@torch.no_grad()
def quantize_weight(
    weight: Tensor, format: Format, into: Quantized | None = None, scale: Tensor | None = None
) -> Quantized:
    """For [N, K] or [experts, N, K], in slices that keep the temporaries small.

    `scale` replaces the one that a per-tensor format would take from a matrix.
    """
    into = into or allocate(weight.shape, format, weight.device)
    if weight.ndim == 3:
        for index, matrix in enumerate(weight):
            quantize_weight(matrix, format, into.expert(index))
        return into
    N, rows = len(weight), _rows_at_a_time(weight, format)
    if format.per_tensor:
        scale = tensor_scale([weight], format) if scale is None else scale.to(weight.device)
    for start in range(0, N, rows):
        part = format.quantize(weight[start : start + rows], scale=scale)
        write(into.channels(start, min(start + rows, N)), part)
    return into


@torch.no_grad()
def tensor_scale(matrices: Iterable[Tensor], format: Format) -> Tensor:
    """The per-tensor scale of one matrix, or of several as if they were joined."""
    scales = [
        format.tensor_scale(part)
        for matrix in matrices
        for part in matrix.split(_rows_at_a_time(matrix, format))
    ]
    return torch.stack([scale.to(scales[0].device) for scale in scales]).amax(0)


def _rows_at_a_time(matrix: Tensor, format: Format) -> int:
    N, K = matrix.shape
    return round_up(max(N // 16, 2**16 // K, 1), format.block_rows)


def write(target: Quantized, source: Quantized) -> None:
    """Copy a matrix in place. `target` must have as many rows of block scales, or more."""
    source = source.by_row() if target.is_by_row else source
    for name, old in target._replace(input_scale=None).tensors.items():
        old.data.copy_(getattr(source, name))  # Through `.data`, which inference tensors allow too.
        torch.autograd.graph.increment_version(old)  # A backward that saved it must fail.
    prepare(target)


def prepare(weight: Quantized) -> Quantized:
    """Make true, in place, what kernels assume of FP8 codes so that their main loops are short."""
    limit = weight.format.code.first_non_finite
    if limit is None or type(weight.codes) is not Tensor or not weight.codes.numel():
        return weight
    bits = weight.codes.data.view(torch.uint8)
    # Some read a NaN code as a number, so its row's scale must spoil the result.
    is_spoilt = (bits.amax(-1) >= 0x80 + limit) | (bits.view(torch.int8).amax(-1) >= limit)
    weight.scale.data.masked_fill_(is_spoilt[..., None], torch.nan)
    if gpu_of(bits.device).architecture.fnuz:  # There, the bits of -0 mean NaN.
        bits.masked_fill_(bits == 0x80, 0)
    return weight


class Window(NamedTuple):
    """A range of output channels of a stored matrix."""

    transposed: bool  # stored as [inputs, outputs]
    start: int
    stop: int
    matrix: tuple[int, int] | None = None  # what a weight of more dimensions is viewed as

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Of the codes for a weight of `shape`: outputs before inputs."""
        return oriented(self.matrix or shape, self.transposed)


def find_window(
    stored_shape: Sequence[int],
    stored_stride: Sequence[int],
    offset: int,
    shape: Sequence[int],
    stride: Sequence[int],
) -> Window | None:
    """Which whole channels an [outputs, inputs] view at `offset` covers, if it is that simple.

    Of a stack of experts, the view must cover all.
    """
    if len(shape) == 3:
        if (shape[0], stride[0]) != (stored_shape[0], stored_stride[0]):
            return None
        window = find_window(stored_shape[1:], stored_stride[1:], offset, shape[1:], stride[1:])
        return window if shape[1] * shape[2] == stored_shape[1] * stored_shape[2] else None
    for transposed in (False, True):
        channels, inputs = oriented(stored_shape, transposed)
        expected_stride = oriented(stored_stride, transposed)
        # The stride of a dimension of size one means nothing.
        same_strides = all(shape[at] == 1 or stride[at] == expected_stride[at] for at in (0, 1))
        start, offset_in_row = divmod(offset, max(expected_stride[0], 1))
        has_whole_rows = same_strides and shape[1] == inputs and not offset_in_row
        if has_whole_rows and 0 <= start <= channels - shape[0]:
            return Window(transposed, start, start + shape[0])
    return None


def oriented(sizes: Sequence[int], transposed: bool) -> tuple[int, ...]:
    """Sizes or strides, with the last two swapped if `transposed`."""
    return (*sizes[:-2], sizes[-1], sizes[-2]) if transposed else tuple(sizes)


def misfit(setting: Setting, inputs: int) -> Reason | None:
    """Why a scheme cannot hold a matrix with so many inputs, if it cannot."""
    needed = setting.weight_format.misfit(inputs)
    if needed is None:
        return None
    why = f"{setting.scheme} needs {needed}, and it has {inputs}"
    return Reason(why, "Give it another scheme.")


def caveat(setting: Setting, inputs: int, device: torch.device) -> Reason | None:
    """How a quantized layer falls short of its setting, if it does."""
    gpu, format = gpu_of(device), setting.weight_format
    if scheme_on(gpu, setting.scheme) != setting.scheme:
        why = f"{gpu.name} has no FP8 tensor cores, so its inputs are not quantized"
        return Reason(why, "For faster prefill on this card, use the scheme 'int8'.")
    if format.rotates and format.rotation(inputs) == 1:
        why = f"it runs unrotated, and so less accurately: {inputs} inputs are no multiple of 16"
        return Reason(why, "Give it the scheme 'int8_weight_only' if that matters.")
    return None
