"""An mbarrier is a counter in shared memory through which threads wait for TMA's loads.

It goes through phases. One ends when all its arrivals have come, and all bytes that they announced.
"""

import numpy as np

from tests.ptx.executor.decoding import SHARED, Table
from tests.ptx.executor.faults import MissingWait, Uninitialized, Unsupported
from tests.ptx.executor.global_memory import byte_ranges, require_aligned

TABLE = Table()
_SIZE = 8


class Mbarrier:
    def __init__(self, arrivals):
        self.arrivals = self.missing_arrivals = arrivals
        self.missing_bytes = 0
        self.parity = 0  # of the number of the current phase
        self.copies = []  # the indices and the bytes of each load that has not landed

    @property
    def state(self):
        return self.parity, self.missing_arrivals, self.missing_bytes, len(self.copies)

    def arrive(self, announced_bytes):
        if not self.missing_arrivals:
            raise MissingWait("an arrival at an mbarrier whose last phase was never waited for")
        self.missing_arrivals -= 1
        self.missing_bytes += announced_bytes
        self._end_phase_if_complete()

    def has_ended(self, parity, shared):
        """Whether the last phase of this parity is over. It lands only the copies that it must."""
        while self.parity == parity and self.copies:
            indices, rows = self.copies.pop(0)
            shared.land(indices, None, rows)
            self.missing_bytes -= rows.size
            self._end_phase_if_complete()
        return self.parity != parity

    def _end_phase_if_complete(self):
        if not self.missing_arrivals and not self.missing_bytes:
            self.parity ^= 1
            self.missing_arrivals = self.arrivals


def _place(program, address):
    """The one address that the active threads give, and each thread's indices of its bytes."""
    addresses = program.threads.addresses(address)
    require_aligned(addresses, _SIZE)
    if (addresses != addresses[0]).any():
        raise Unsupported("threads name different mbarriers")
    return int(addresses[0]), byte_ranges(addresses, _SIZE)


def mbarrier_at(program, address):
    place, indices = _place(program, address)
    if place not in program.mbarriers:
        raise Uninitialized(f"no mbarrier is at {place}")
    # As a read, this races with another warp's `init` or `inval`.
    if program.shared.load(indices, program.threads.active_warps).any():
        raise Uninitialized(f"a store has overwritten the mbarrier at {place}")
    return program.mbarriers[place]


def _clear(program, address):
    place, indices = _place(program, address)
    old = program.mbarriers.pop(place, None)
    if old and old.copies:
        raise MissingWait("an mbarrier is cleared while TMA still uses it")
    program.shared.store(indices, program.threads.active_warps, np.zeros(indices.shape, np.uint8))
    return place


@TABLE.handles(rf"mbarrier\.init\.{SHARED}\.b64")
def _initialize(op, address, arrivals):
    address, arrivals = op.address(address), op.source(arrivals, "u32")

    def execute(program):
        place = _clear(program, address)
        program.mbarriers[place] = Mbarrier(program.threads.read_uniform(arrivals))

    return execute


@TABLE.handles(rf"mbarrier\.inval\.{SHARED}\.b64")
def _invalidate(op, address):
    address = op.address(address)
    return lambda program: _clear(program, address)


@TABLE.handles(rf"mbarrier\.arrive\.expect_tx\.{SHARED}\.b64")
def _arrive(op, token, address, announced):
    if token != "_":
        raise Unsupported("the phase's token is not modelled")
    address, announced = op.address(address), op.source(announced, "u32")

    def execute(program):
        mbarrier = mbarrier_at(program, address)
        for size in program.threads.read(announced)[program.threads.active].tolist():
            mbarrier.arrive(size)

    return execute


@TABLE.handles(rf"mbarrier\.try_wait\.parity\.{SHARED}\.b64")
def _try_wait(op, target, address, parity):
    target, address = op.target(target, "pred"), op.address(address)
    parity = op.source(parity, "u32")

    def execute(program):
        threads = program.threads
        threads.require_everyone()  # So what lands is for all to read, with no barrier.
        mbarrier = mbarrier_at(program, address)
        ended = mbarrier.has_ended(threads.read_uniform(parity) & 1, program.shared)
        threads.write(target, np.full(threads.count, ended))

    return execute
