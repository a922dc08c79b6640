"""The FP8 copy that follows an ordinary weight under plain `torch.compile`."""

import weakref
from typing import Any

import torch
from torch import Tensor

from fp8_fx.torch_internals import is_unwritten, version
from fp8_fx.weights.packing import Packed, pack
from fp8_fx.weights.watch import Watch, checksum, lock, reading, watches


class Shadow:
    """It refers to its weight's storage only weakly, and keeps its own address for life."""

    packed: Packed
    state: tuple[Any, ...] | None = None

    def __init__(self, transposed: bool) -> None:
        self.transposed = transposed

    def is_current(self, weight: Tensor) -> bool:
        """The test that every call makes. False only means that `update` must look closer."""
        return (
            is_unwritten(weight)
            and weight.untyped_storage() is self.storage()
            and self.state == self._state(weight, self.watch.writes)
        )

    def follows(self, weight: Tensor) -> bool:
        return weight.untyped_storage() is self.storage()

    @staticmethod
    def _state(weight: Tensor, writes: int) -> tuple[Any, ...]:
        return writes, version(weight), weight.storage_offset(), weight.stride()

    def update(self, weight: Tensor, force: bool = False) -> None:
        """Requantize in place if `weight` has changed, or is another tensor of the same shape."""
        with lock:
            first, storage = self.state is None, weight.untyped_storage()
            if storage not in watches:
                watches[storage] = Watch(weight)
            watch = watches[storage]
            writes = watch.poll(weight)
            state = self._state(weight, writes if watch.markable else checksum(weight))
            if not (first or force) and self.follows(weight) and state == self.state:
                return
            with reading([(weight, watch)]):
                matrix = weight.detach().T if self.transposed else weight.detach()
                self.packed = pack(matrix, None if first else self.packed)
            if weight.is_cuda and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(weight.device).synchronize()  # Any stream may read next.
            self.storage, self.watch, self.state = weakref.ref(storage), watch, state


# A shadow belongs to a module's attribute, not to a tensor, so it outlives `assign=True`.
shadows: weakref.WeakKeyDictionary[Any, dict[tuple[Any, bool], Shadow]] = (
    weakref.WeakKeyDictionary()
)


def fits(shadow: Shadow, weight: Tensor) -> bool:
    codes = shadow.packed.codes
    shape = codes.shape[::-1] if shadow.transposed else codes.shape
    return shape == weight.shape and codes.device == weight.device


def shadow_of(owner: Any, attribute: Any, weight: Tensor, transposed: bool) -> Shadow:
    if owner is None:  # A parameter outside any module.
        owner = weight.untyped_storage()
        attribute = (weight.storage_offset(), weight.shape, weight.stride())
    with lock:
        owned = shadows.setdefault(owner, {})
        shadow = owned.get((attribute, transposed))
        if shadow is None or not fits(shadow, weight):
            shadow = Shadow(transposed)
        shadow.update(weight)
        owned[attribute, transposed] = shadow
        return shadow
