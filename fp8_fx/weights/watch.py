"""Notice writes to a weight, including those through `.data`, which bump no version counter."""

import contextlib
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp8_fx.torch_internals import is_unwritten, mark_unwritten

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

    def poll(self, weight: Tensor) -> int:
        if self.markable and not self.readers and not is_unwritten(weight):
            self.writes += 1
            self.markable = mark_unwritten(weight)  # `share_memory_` swaps the memory.
        return self.writes


watches: weakref.WeakKeyDictionary[torch.UntypedStorage, Watch] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def reading(weights: Sequence[tuple[Tensor, Watch]]) -> Iterator[None]:
    """Count earlier writes, and then forgive what the body does to the marks."""
    with lock:
        for weight, watch in weights:
            watch.poll(weight)
            watch.readers += 1
    try:
        yield
    finally:
        with lock:
            for weight, watch in weights:
                watch.readers -= 1
                # Marking while another thread takes a pointer would move the memory under it.
                if watch.markable and not watch.readers and not is_unwritten(weight):
                    mark_unwritten(weight)


def checksum(weight: Tensor) -> int:
    """For memory that cannot be marked, such as a mapped file. On a GPU this would stall."""
    if not weight.is_cpu:
        return 0
    return zlib.crc32(weight.detach().flatten().contiguous().view(torch.uint8).numpy().data)
