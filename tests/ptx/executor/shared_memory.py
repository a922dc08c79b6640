"""A program's shared memory, which finds races between warps and with asynchronous work.

Methods take indices of bytes, in rows, and the warp that uses each row.
"""

import numpy as np

from tests.ptx.executor.faults import MissingWait, OutOfBounds, Race, Uninitialized

NOBODY, SEVERAL = -1, -2  # in place of a warp's number
_BLANK, _IN_FLIGHT, _READY = range(3)


def swizzled(addresses, width):
    """Where TMA and `wgmma` keep bytes, with rows of `width` bytes, or 0 for no swizzle.

    The 16-byte pieces of a row change places, so that those of a column lie in different banks.
    """
    return addresses ^ ((addresses >> 7) % (width // 16) << 4) if width else addresses


class SharedMemory:
    def __init__(self, size):
        self.data = np.zeros(size, np.uint8)
        self.state = np.full(size, _BLANK, np.int8)
        # The warp that has written each byte since the last barrier, and the one that has read it.
        self.writer = np.full(size, NOBODY, np.int8)
        self.reader = np.full(size, NOBODY, np.int8)
        # TMA and `wgmma` see an ordinary store only after its warp's `fence.proxy.async`.
        self.unfenced = np.full(size, NOBODY, np.int8)
        self.borrowers = np.zeros(size, np.int16)  # running instructions that read each byte

    def barrier(self):
        self.writer.fill(NOBODY)
        self.reader.fill(NOBODY)

    def fence(self, warps):
        """`warps` execute a proxy fence, or None for all."""
        if warps is None:
            self.unfenced.fill(NOBODY)
        else:
            self.unfenced[np.isin(self.unfenced, warps)] = NOBODY

    def load(self, indices, warps):
        self._require_readable(indices, warps)
        _record(self.reader, indices, warps)
        return self.data[indices]

    def store(self, indices, warps, rows):
        self._require_writable(indices, warps)
        # Warps that hold copies of a value all store it, which is harmless.
        if (_by_others(self.writer, indices, warps) & (self.data[indices] != rows)).any():
            raise Race("a store over another warp's store, with no barrier between")
        self._put(indices, rows)
        _record(self.writer, indices, warps)
        _record(self.unfenced, indices, warps)

    def begin_copy(self, indices, warps):
        """From now until `land`, nothing may touch these bytes."""
        self._require_writable(indices, warps)
        if _by_others(self.writer, indices, warps).any():
            raise Race("a copy over another warp's store, with no barrier between")
        self.state[indices] = _IN_FLIGHT

    def land(self, indices, warps, rows):
        """End a copy. `warps` have waited for it, or None for all. Others need a barrier."""
        self._put(indices, rows)
        self.unfenced[indices] = NOBODY
        self.writer[indices] = NOBODY
        if warps is not None:
            _record(self.writer, indices, warps)

    def borrow(self, indices, warps):
        """Read for TMA or `wgmma`, which may go on reading until `give_back`."""
        self._require_readable(indices, warps)
        if (self.unfenced[indices] != NOBODY).any():
            raise Race("an asynchronous read of a store, with no proxy fence between")
        self.borrowers[indices] += 1
        return self.data[indices]

    def give_back(self, indices, warps):
        """Only `warps` know that the read is over, so others need a barrier before they write."""
        self.borrowers[indices] -= 1
        _record(self.reader, indices, warps)

    def _put(self, indices, rows):
        self.data[indices] = rows
        if (self.data[indices] != rows).any():
            raise Race("threads store different values to one place")
        self.state[indices] = _READY

    def _require_inside(self, indices):
        if indices.min() < 0 or indices.max() >= self.data.size:
            span = f"{indices.min()} to {indices.max() + 1}"
            raise OutOfBounds(f"bytes {span} of shared memory, of {self.data.size}")

    def _require_readable(self, indices, warps):
        self._require_inside(indices)
        state = self.state[indices]
        if (state != _READY).any():
            if (state == _IN_FLIGHT).any():
                raise MissingWait("a read of shared memory that a copy is still filling")
            raise Uninitialized("shared memory is read before it is written")
        if _by_others(self.writer, indices, warps).any():
            raise Race("a read of another warp's store, with no barrier between")

    def _require_writable(self, indices, warps):
        self._require_inside(indices)
        if (self.state[indices] == _IN_FLIGHT).any():
            raise MissingWait("a write to shared memory that a copy is still filling")
        if self.borrowers[indices].any():
            raise MissingWait("a write to shared memory that a wgmma or TMA is still reading")
        if _by_others(self.reader, indices, warps).any():
            raise Race("a write over what another warp reads, with no barrier between")


def _column(warps):
    return np.asarray(warps, np.int8).reshape(-1, 1)


def _by_others(users, indices, warps):
    """For each index, whether a warp other than the one given may have used it."""
    found = users[indices]
    return (found != NOBODY) & ((found != _column(warps)) | (found == SEVERAL))


def _record(users, indices, warps):
    contested = _by_others(users, indices, warps)
    users[indices] = _column(warps)
    contested |= users[indices] != _column(warps)  # Warps of this very instruction overlap.
    users[indices[contested]] = SEVERAL
