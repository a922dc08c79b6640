"""Notice writes to a weight, including those through `.data`, which bump no version counter.

Ctrl-C can stop this code between any two steps. Each order of steps is chosen so that the worst
outcome is a write that is counted though it did not happen.
"""

import threading
import weakref
import zlib
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8_fx.compat.tensors import is_unwritten, mark_unwritten, version

lock = threading.RLock()
Result = TypeVar("Result")


class Watch:
    """Counts the writes to one storage, by marking it copy-on-write.

    Whatever asks for a writable pointer clears the mark. Compiled code does that just to read,
    so graphs that still read a watched weight run through `read_only`.
    """

    created = 0

    def __init__(self, weight: Tensor) -> None:
        Watch.created += 1
        self.markable = mark_unwritten(weight)
        self.writes = 0
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()  # generators of `read_only`

    def lost_its_mark(self, weight: Tensor) -> bool:
        """False during a read: marking while a thread takes a pointer would move the memory."""
        if not self.markable or is_unwritten(weight):
            return False
        return not any(reader.gi_running for reader in self.readers)

    def poll(self, weight: Tensor) -> None:
        if self.lost_its_mark(weight):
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


def read_only(weights: Sequence[tuple[Tensor, Watch]], function: Callable[[], Result]) -> Result:
    """Count earlier writes, call `function`, and forgive what it does to the marks.

    It runs in a generator, whose `gi_running` the interpreter clears however the call ends.
    An interrupt could skip the decrement of a counter, and then no write would be seen again.
    """

    def read() -> Generator[Result, None, None]:
        with lock:
            for weight, watch in weights:
                watch.poll(weight)
                watch.readers.add(reader)
        versions = [version(weight) for weight, _ in weights]
        result = function()
        with lock:
            for (weight, watch), before in zip(weights, versions, strict=True):
                watch.writes += version(weight) != before  # An opaque call in `function` wrote.
                watch.readers.discard(reader)
                if watch.lost_its_mark(weight):
                    mark_unwritten(weight)
        yield result

    reader = read()
    (result,) = reader
    return result
