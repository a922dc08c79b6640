"""The quantized copy that follows an ordinary weight under plain `torch.compile`."""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from fp8_fx.compat.tensors import is_unwritten
from fp8_fx.formats.format import Format, Quantized
from fp8_fx.weights.packing import quantize_weight
from fp8_fx.weights.watch import Watch, lock, read_only, watches


class FP8Copy:
    """It refers to its weight's storage only weakly, and keeps its own address for life."""

    # The weight as it was when it was last quantized.
    offset: object
    stride: tuple[int, ...]
    storage: weakref.ref[UntypedStorage]
    contents: object  # see `Watch.contents`
    watch: Watch
    quantized: Quantized

    def __init__(
        self, weight: Tensor, format: Format, transposed: bool, matrix: tuple[int, int] | None
    ) -> None:
        """`matrix` is the shape that a weight of more dimensions is viewed in, if it is."""
        self.format, self.transposed, self.matrix = format, transposed, matrix
        self.shape = weight.shape
        self._quantize(weight, _watch_of(weight), None)

    def is_current(self, weight: Tensor) -> bool:
        """The test that every call makes. False only means that `update` must look closer."""
        return (
            is_unwritten(weight)
            and weight.untyped_storage() is self.storage()
            and self.contents == self.watch.writes
            and self.offset == weight.storage_offset()
            and self.stride == weight.stride()
        )

    def follows(self, weight: Tensor) -> bool:
        return weight.untyped_storage() is self.storage()

    def update(self, weight: Tensor, force: bool = False) -> None:
        """Requantize in place if `weight` has changed, or is another tensor of the same shape."""
        with lock:
            watch = _watch_of(weight)
            moved = (self.offset, self.stride) != (weight.storage_offset(), weight.stride())
            is_another = moved or not self.follows(weight)
            if force or is_another or self.contents != watch.contents(weight):
                self._quantize(weight, watch, self.quantized)

    def _quantize(self, weight: Tensor, watch: Watch, into: Quantized | None) -> None:
        self.contents = None  # If this is interrupted, the next call starts again.
        contents = watch.contents(weight)
        matrix = weight.detach().reshape(self.matrix) if self.matrix else weight.detach()
        matrix = matrix.mT if self.transposed else matrix
        self.quantized = read_only(
            [(weight, watch)], lambda: quantize_weight(matrix, self.format, into)
        )
        if weight.is_cuda and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(weight.device).synchronize()  # Any stream may read next.
        self.storage, self.watch = weakref.ref(weight.untyped_storage()), watch
        self.offset, self.stride = weight.storage_offset(), weight.stride()
        self.contents = contents


def _watch_of(weight: Tensor) -> Watch:
    storage = weight.untyped_storage()
    if storage not in watches:
        watches[storage] = Watch(weight)
    return watches[storage]


class _CopyKey(NamedTuple):
    attribute: Hashable
    format: Format
    transposed: bool
    matrix: tuple[int, int] | None


# A copy belongs to a module's attribute, not to a tensor, so it outlives `assign=True`.
fp8_copies: weakref.WeakKeyDictionary[nn.Module | UntypedStorage, dict[_CopyKey, FP8Copy]] = (
    weakref.WeakKeyDictionary()
)


def fits(fp8_copy: FP8Copy, weight: Tensor) -> bool:
    return fp8_copy.shape == weight.shape and fp8_copy.quantized.codes.device == weight.device


def fp8_copy_of(
    module: nn.Module | None,
    name: str,
    weight: Tensor,
    format: Format,
    transposed: bool,
    matrix: tuple[int, int] | None = None,
) -> FP8Copy:
    owner: nn.Module | UntypedStorage
    attribute: Hashable
    if module is not None:
        owner, attribute = module, name
    else:  # A parameter outside any module is known by where it lies.
        owner = weight.untyped_storage()
        attribute = (weight.storage_offset(), weight.shape, weight.stride())
    with lock:
        owned = fp8_copies.setdefault(owner, {})
        key = _CopyKey(attribute, format, transposed, matrix)
        fp8_copy = owned.get(key)
        if fp8_copy is None or not fits(fp8_copy, weight):
            fp8_copy = owned[key] = FP8Copy(weight, format, transposed, matrix)
        else:
            fp8_copy.update(weight)
        return fp8_copy
