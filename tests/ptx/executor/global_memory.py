"""Global memory: the caller's arrays, at addresses so far apart that no overrun meets another."""

from typing import NamedTuple

import numpy as np

from tests.ptx.executor.faults import Misaligned, OutOfBounds, Race, Uninitialized

_SPACING = 2**40
_ALIGNMENT = 256  # An address is as aligned as its array, because a build may rely on that.
_BEFORE_LAUNCH, _NEVER = 0, -1  # times


class _Buffer(NamedTuple):
    name: str
    start: int
    data: np.ndarray  # bytes
    # For each byte of a writable buffer, the warp that wrote it last, and that warp's time.
    writers: np.ndarray | None
    times: np.ndarray | None


def byte_ranges(starts, size):
    """A row of `size` consecutive indices for each start."""
    return starts[:, None] + np.arange(size)


def require_aligned(addresses, alignment):
    if np.any(addresses % alignment):
        raise Misaligned(f"an address is no multiple of {alignment}")


class GlobalMemory:
    def __init__(self):
        self.buffers = {}
        self.version = 0  # It grows whenever a byte changes.
        self.released = {}  # by address; see `Clocks`

    def add(self, name, array, writable=False, blank=False):
        """The address of a contiguous array. A `blank` one must be written before it is read."""
        assert array.flags.c_contiguous
        data, number = array.reshape(-1).view(np.uint8), len(self.buffers) + 1
        start = number * _SPACING + _SPACING // 2 + data.ctypes.data % _ALIGNMENT
        writers = times = None
        if writable or blank:
            writers = np.zeros(data.size, np.int32)
            times = np.full(data.size, _NEVER if blank else _BEFORE_LAUNCH, np.int32)
        self.buffers[number] = _Buffer(name, start, data, writers, times)
        return start

    def address_of(self, array):
        """Where an array lies, if it is part of one that was added."""
        for buffer in self.buffers.values():
            offset = array.ctypes.data - buffer.data.ctypes.data
            if 0 <= offset <= buffer.data.size - array.nbytes:
                return buffer.start + offset
        return None

    def locate(self, addresses, size):
        """The buffer of the first address, and the indices in it of `size` bytes at each."""
        buffer = self.buffers.get(int(addresses[0]) // _SPACING)
        if buffer is None:
            raise OutOfBounds(f"no buffer is near the address {int(addresses[0]):#x}")
        offsets = addresses - buffer.start
        first, end = int(offsets.min()), int(offsets.max()) + size
        if first < 0 or end > buffer.data.size:
            raise OutOfBounds(f"bytes {first} to {end} of {buffer.name}, of {buffer.data.size}")
        return buffer, byte_ranges(offsets, size)

    def load(self, addresses, size, clocks=None, warps=None):
        """A row of bytes for each address. Atomics need no order, and so give no `clocks`."""
        buffer, indices = self.locate(addresses, size)
        if buffer.times is not None:
            times = buffer.times[indices]
            if (times == _NEVER).any():
                byte = indices[times == _NEVER][0]
                raise Uninitialized(f"byte {byte} of {buffer.name} is read before it is written")
            if clocks and not clocks.sees(warps, buffer.writers[indices], times).all():
                raise Race(f"nothing orders a read of {buffer.name} after another warp's store")
        return buffer.data[indices]

    def store(self, addresses, rows, clocks, warps):
        buffer, indices = self.locate(addresses, rows.shape[1])
        if buffer.times is None:
            raise OutOfBounds(f"a store to {buffer.name}, which is an input")
        self.version += bool((buffer.data[indices] != rows).any())
        buffer.data[indices] = rows
        warps = np.reshape(warps, (-1, 1))
        buffer.writers[indices], buffer.times[indices] = clocks.ids[warps], clocks.now(warps)
