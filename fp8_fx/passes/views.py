"""Follow a product's operand back to its weight, through views and casts."""

from collections.abc import Sequence

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from fp8_fx.compat.sharding import local
from fp8_fx.formats.format import FLOATS
from fp8_fx.kernels.problem import contiguous_strides
from fp8_fx.model.records import Reason
from fp8_fx.passes.nodes import example, name_of, same_layout, storage_of
from fp8_fx.weights.packing import Window, find_window, oriented
from fp8_fx.weights.tensor import FP8Weight

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")


def casts_between(operand: fx.Node, source: fx.Node) -> list[fx.Node] | None:
    """None unless the operand is the weight's own values, viewed or cast to another float type."""
    casts, node = [], operand
    while storage_of(node) is not storage_of(source):
        if not node.all_input_nodes:
            return None
        parent = node.all_input_nodes[0]
        if storage_of(node) is not storage_of(parent):
            if not _only_casts(node, parent):
                return None
            casts.append(node)
        node = parent
    return casts


def _only_casts(node: fx.Node, parent: fx.Node) -> bool:
    if name_of(node) not in _CASTS:
        return False
    new, old = example(node), example(parent)
    are_floats = new.dtype in FLOATS and old.dtype in FLOATS
    return are_floats and new.device == old.device and same_layout(new, old)


def window_of(operand: fx.Node, source: fx.Node, flipped: bool) -> Window | Reason:
    view, weight = example(operand), local(example(source))
    casts = casts_between(operand, source)
    # Each value that starts a new storage, beside the last view of that storage.
    starts = [*map(example, casts or ()), weight]
    ends = [view, *(example(cast.all_input_nodes[0]) for cast in casts or ())]
    pairs = list(zip(starts, ends, strict=True))
    if casts is None or any(a.dtype != b.dtype or a.is_neg() or b.is_neg() for a, b in pairs):
        remedy = "Store the result as a parameter, for example with remove_parametrizations."
        return Reason("the weight is computed in the graph", remedy)
    offset = sum(end.storage_offset() - start.storage_offset() for start, end in pairs)
    numbers = [*view.shape, *view.stride(), *weight.shape, *weight.stride(), offset]
    if not all(map(is_concrete_int, numbers)):
        return Reason("the weight's shape is dynamic", "Keep it static.")
    if not view.numel():
        return Reason("the weight is empty", "Nothing is needed.")
    shape, stride = (oriented(_integers(sizes), flipped) for sizes in (view.shape, view.stride()))
    if weight.ndim == view.ndim:
        stored_shape, stored_stride = _integers(weight.shape), _integers(weight.stride())
        window = find_window(stored_shape, stored_stride, int(offset), shape, stride)
    elif weight.is_contiguous() and not isinstance(weight, FP8Weight):
        window = _window_as_matrix(_integers(weight.shape), int(offset), shape, stride)
    else:
        window = None
    if window is None or (isinstance(weight, FP8Weight) and window.transposed != weight.transposed):
        why = "only part of each output channel is used, or in another order"
        return Reason(why, "Give that part a parameter of its own.")
    return window


def _window_as_matrix(
    stored_shape: Sequence[int], offset: int, shape: Sequence[int], stride: Sequence[int]
) -> Window | None:
    """For a weight such as [heads, head size, inputs], all of which is used as one matrix."""
    for width in contiguous_strides(stored_shape)[:-1]:
        matrix = torch.Size(stored_shape).numel() // width, width
        if window := find_window(matrix, (width, 1), offset, shape, stride):
            return window._replace(matrix=matrix)
    return None


def _integers(sizes: Sequence[int | torch.SymInt]) -> list[int]:
    return [int(size) for size in sizes]
