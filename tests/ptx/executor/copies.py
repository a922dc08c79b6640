"""`cp.async`: each thread copies a few bytes from global to shared memory, in the background.

A copy reads its source at once and lands only when it is waited for, which is the worst case.
"""

import functools

import numpy as np

from tests.ptx.executor.decoding import SHARED, Table
from tests.ptx.executor.faults import Unsupported
from tests.ptx.executor.global_memory import byte_ranges, require_aligned
from tests.ptx.executor.groups import committing, waiting

TABLE = Table()


@TABLE.handles(rf"cp\.async\.(?:ca|cg)\.{SHARED}\.global")
def _copy(op, target, source, size, source_size=None):
    """A thread whose `source_size` is zero reads nothing, and writes zeros."""
    target, source = op.address(target), op.address(source)
    source_size = op.source(source_size or size, "u32")
    size = op.literal(size, allowed=[4, 8, 16])

    def execute(program):
        threads, warps = program.threads, program.threads.active_warps
        sizes = threads.read(source_size)[threads.active]
        reads = sizes == size
        if sizes[~reads].any():
            raise Unsupported("a copy reads only part of its bytes")
        rows = np.zeros((len(sizes), size), np.uint8)
        if reads.any():
            sources = threads.addresses(source)[reads]
            require_aligned(sources, size)
            rows[reads] = program.memory.load(sources, size, program.clocks, warps[reads])
        targets = threads.addresses(target)
        require_aligned(targets, size)
        indices = byte_ranges(targets, size)
        program.shared.begin_copy(indices, warps)
        program.copies.begin(functools.partial(program.shared.land, indices, warps, rows))

    return execute


@TABLE.handles(r"cp\.async\.commit_group")
def _commit(op):
    return committing("copies")


@TABLE.handles(r"cp\.async\.wait_group")
def _wait(op, most_left):
    return waiting("copies", op.literal(most_left))
