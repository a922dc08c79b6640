"""Notice writes to a weight, including those through `.data`, which bump no version counter."""

import contextlib
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp8_fx.torch_internals import is_unwritten, mark_unwritten, version

lock = threading.RLock()


class Watch:
    """Counts the writes to one storage, by marking it copy-on-write.

    Whatever asks for a writable pointer clears the mark. Compiled code does that just to read,
    so graphs that still read a watched weight run inside `reading`.
    """

    created = 0

    def __init__(self, weight: Tensor) -> None:
        Watch.created += 1
        self.markable = mark_unwritten(weight)
        self.writes = 0
        self.readers = 0

    def poll(self, weight: Tensor) -> None:
        if self.markable and not self.readers and not is_unwritten(weight):
            self.writes += 1
            self.markable = mark_unwritten(weight)  # `share_memory_` swaps the memory.

    def contents(self, weight: Tensor) -> object:
        """A value that changes when `weight` does."""
        self.poll(weight)
        if self.markable:
            return self.writes
        if not weight.is_cpu:  # A checksum would stall the GPU on every call.
            return "version", version(weight)
        data = weight.detach().flatten().contiguous().view(torch.uint8)
        return "checksum", zlib.crc32(data.numpy().data)


watches: weakref.WeakKeyDictionary[torch.UntypedStorage, Watch] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def reading(weights: Sequence[tuple[Tensor, Watch]]) -> Iterator[None]:
    """Count earlier writes, and then forgive what the body does to the marks."""
    with lock:
        for weight, watch in weights:
            watch.poll(weight)
            watch.readers += 1
    versions = [version(weight) for weight, _ in weights]
    try:
        yield
    finally:
        with lock:
            for (weight, watch), before in zip(weights, versions, strict=True):
                watch.readers -= 1
                watch.writes += version(weight) != before  # An opaque call in the body wrote.
                # Marking while another thread takes a pointer would move the memory under it.
                if watch.markable and not watch.readers and not is_unwritten(weight):
                    mark_unwritten(weight)
