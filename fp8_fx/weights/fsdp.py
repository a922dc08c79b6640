"""A converted weight under FSDP2: each rank holds some rows of its codes and scales.

FSDP2 pads each rank's rows with `new_zeros`, copies them in, and narrows the padding away again.
Its extension for tensor subclasses then lets the all-gather move codes.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fp8_fx.compat.sharding import FSDPLayout, fsdp_layout
from fp8_fx.formats.format import Quantized, as_bytes, ceil_div
from fp8_fx.kernels.problem import contiguous_strides
from fp8_fx.model.catalog import ATTACHED, join
from fp8_fx.ops.usage import share_usage
from fp8_fx.weights.packing import oriented

if TYPE_CHECKING:
    from fp8_fx.weights.tensor import FP8Weight


class Gathering(NamedTuple):
    """What FSDP2 keeps for us while the all-gather runs."""

    fields: list[str]  # of `Quantized`, one for each tensor that travels
    size: int  # of the whole weight's first dimension
    input_scale: Tensor | None  # if all ranks have the same


def leading_range(view: "FP8Weight") -> Quantized | None:
    """The codes of a view, if it is a range of a matrix's outputs or of a stack's experts."""
    quantized = view.quantized
    stored = oriented(quantized.shape, view.transposed)
    is_stack, step = len(stored) == 3, math.prod(stored[1:])
    shape, stride, offset = view.view_layout
    same_layout = tuple(shape[1:]) == stored[1:] and tuple(stride) == contiguous_strides(stored)
    if not (same_layout and step) or offset % step or (view.transposed and not is_stack):
        return None
    start, stop = offset // step, offset // step + shape[0]
    return quantized.expert(slice(start, stop)) if is_stack else quantized.channels(start, stop)


def zeros_like(weight: "FP8Weight", size: int, layout: FSDPLayout) -> Quantized:
    """Room for one rank's part: `size` outputs or experts."""
    _refuse_other_layouts(weight, layout)
    held = weight.quantized
    zeros = held.format.empty((size, *held.shape[1:]), held.codes.device)
    # Rows may share block scales only if every rank starts at a block.
    if not _keeps_blocks(held, size):
        zeros = zeros.by_row().map(Tensor.contiguous)
    for tensor in zeros.tensors.values():
        as_bytes(tensor).zero_()
    if held.input_scale is None:
        return zeros
    # A rank without rows copies nothing, and still needs a matrix's scale.
    count = size if weight.ndim == 3 else 1
    return zeros._replace(input_scale=held.input_scale[:1].repeat(count))


def _keeps_blocks(held: Quantized, size: int) -> bool:
    is_stack = len(held.shape) == 3
    # One row of one block scale is both, and must not decide it: other ranks have more.
    is_by_row = held.is_by_row and held.shape[-2] > 1
    return not is_by_row and (is_stack or size % held.format.block_rows == 0)


def _refuse_other_layouts(weight: "FP8Weight", layout: FSDPLayout) -> None:
    if layout.dimension:
        why = "its codes are divided only along the first dimension"
    elif weight.transposed and weight.ndim == 2:
        why = "it is [inputs, outputs], so each rank would get a part of every row of codes"
    elif layout.is_tensor_parallel:
        why = "it is sharded by tensor parallelism too"
    else:
        return
    _, path = getattr(layout.module, ATTACHED, (None, type(layout.module).__name__))
    raise ValueError(
        f"fully_shard cannot shard {join(path, layout.attribute)!r}, which is {weight!r}: {why}. "
        "Pass it in ignored_params, or give its layer the recipe entry None."
    )


def before_gather(shard: "FP8Weight") -> tuple[list[Tensor], Gathering]:
    layout = fsdp_layout()
    assert layout is not None and layout.padded_size is not None
    held, size = shard.quantized, layout.padded_size
    tensors = held.map(as_bytes).tensors
    heights = dict.fromkeys(tensors, size)
    if shard.ndim == 2 and _keeps_blocks(held, size):
        heights["block_scales"] = ceil_div(size, held.format.block_rows)
    if shard.ndim == 2:
        tensors.pop("input_scale", None)
    elif held.input_scale is not None:
        tensors["input_scale"] = held.input_scale.expand(len(shard))
    padded = [_padded(tensor, heights[name]) for name, tensor in tensors.items()]
    shared_scale = None if "input_scale" in tensors else held.input_scale
    return padded, Gathering(list(tensors), layout.size, shared_scale)


def _padded(tensor: Tensor, height: int) -> Tensor:
    if len(tensor) == height:
        return tensor.contiguous()
    return torch.cat([tensor, tensor.new_zeros((height - len(tensor), *tensor.shape[1:]))])


def after_gather(shard: "FP8Weight", gathered: Sequence[Tensor], about: Gathering) -> Quantized:
    """Views of `gathered`, whose memory FSDP2 frees and fills again for each call."""
    tensors = {"input_scale": about.input_scale, **dict(zip(about.fields, gathered, strict=True))}
    padded = shard.setting.weight_format.wrap(**tensors)  # type: ignore[arg-type]
    share_usage(shard.codes, padded.codes)
    return padded.expert(slice(about.size)) if shard.ndim == 3 else padded.channels(0, about.size)
