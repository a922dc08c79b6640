"""Which stores to global memory each warp is sure to see. These are vector clocks.

Each warp of a launch counts its own time, and knows a time of every other warp, up to which it
sees that warp's stores. Barriers spread such knowledge within a program. Between programs, it
travels from a release to a later acquire of the same address.
"""

import numpy as np


class Clocks:
    """Those of one program. Methods take the numbers of its own warps."""

    def __init__(self, program, programs, warp_count):
        self.warps = np.arange(warp_count)
        self.ids = program * warp_count + self.warps  # in the whole launch
        self.known = np.zeros((warp_count, programs * warp_count), np.int32)
        self._tick(self.warps)

    def now(self, warps):
        return self.known[warps, self.ids[warps]]

    def sees(self, warps, writers, times):
        """For a row of stores for each of `warps`, whether that warp is sure to see them."""
        return self.known[np.reshape(warps, (-1, 1)), writers] >= times

    def barrier(self):
        self.known[:] = self.known.max(0)
        self._tick(self.warps)

    def release(self, warp, released, address):
        released[address] = np.maximum(released.get(address, 0), self.known[warp])
        self._tick(warp)

    def acquire(self, warp, released, address):
        self.known[warp] = np.maximum(released.get(address, 0), self.known[warp])

    def _tick(self, warps):
        """What these warps store from now on is not part of what they have passed on."""
        self.known[warps, self.ids[warps]] += 1
