"""TMA: one thread has a box of a matrix copied between global and shared memory."""

import functools
from typing import NamedTuple

import numpy as np

from tests.ptx.executor.accesses import argument_at
from tests.ptx.executor.decoding import Table
from tests.ptx.executor.faults import Unsupported
from tests.ptx.executor.global_memory import require_aligned
from tests.ptx.executor.groups import committing, waiting
from tests.ptx.executor.mbarriers import mbarrier_at
from tests.ptx.executor.shared_memory import swizzled

TABLE = Table()


class TensorMap(NamedTuple):
    """The descriptor of a matrix, which a kernel takes as an argument. Sizes count elements."""

    address: int
    shape: tuple[int, int]
    row_stride: int
    itemsize: int
    box: tuple[int, int]
    swizzle: int = 0  # see `swizzled`


class _Box(NamedTuple):
    warp: int  # of the thread that starts the copy
    indices: np.ndarray  # [rows, bytes] in shared memory
    inside: tuple  # an index for the part of those that lies in the matrix
    addresses: np.ndarray  # where each row of that part starts in global memory


def _box_finder(op, shared_address, coordinates):
    """A function that yields each active thread's `_Box`, for "[descriptor, {column, row}]"."""
    descriptor, _, corner = coordinates.strip("[]").partition(",")
    descriptor, corner = op.source(descriptor, "u64"), op.sources(corner, "s32")
    shared_address = op.address(shared_address)

    def find(program):
        threads = program.threads
        matrix = argument_at(program, threads.read_uniform(descriptor))
        if not isinstance(matrix, TensorMap):
            raise Unsupported("the descriptor is not an argument of the kernel")
        columns, rows = (threads.read(coordinate)[threads.active] for coordinate in corner)
        starts = threads.addresses(shared_address)
        for index, warp in enumerate(threads.active_warps):
            yield _box(matrix, int(rows[index]), int(columns[index]), starts[index], warp)

    return find


def _box(matrix, row, column, start, warp):
    (height, width), itemsize = matrix.box, matrix.itemsize
    if min(row, column) < 0 or matrix.swizzle not in (0, width * itemsize):
        raise Unsupported("a box starts before its matrix, or is not as wide as its swizzle")
    require_aligned(start, 128)
    row_bytes = matrix.row_stride * itemsize
    require_aligned(np.array([matrix.address, row_bytes, column * itemsize, width * itemsize]), 16)
    indices = start + np.arange(height * width * itemsize).reshape(height, -1)
    rows = np.arange(row, min(row + height, matrix.shape[0]))
    columns = min(width, max(matrix.shape[1] - column, 0))
    addresses = matrix.address + rows * row_bytes + column * itemsize
    inside = np.s_[: len(rows), : columns * itemsize]
    return _Box(warp, swizzled(indices, matrix.swizzle), inside, addresses)


# With no clusters, "shared::cluster" is a program's own memory too.
@TABLE.handles(
    r"cp\.async\.bulk\.tensor\.2d\.shared::(?:cta|cluster)\.global\.mbarrier::complete_tx::bytes"
)
def _load(op, target, coordinates, mbarrier):
    """What lies beyond the matrix arrives as zeros."""
    find_boxes, mbarrier = _box_finder(op, target, coordinates), op.address(mbarrier)

    def execute(program):
        for box in find_boxes(program):
            rows = np.zeros(box.indices.shape, np.uint8)
            inside = rows[box.inside]
            if inside.size:
                size = inside.shape[1]
                inside[:] = program.memory.load(box.addresses, size, program.clocks, box.warp)
            program.shared.begin_copy(box.indices, box.warp)
            mbarrier_at(program, mbarrier).copies.append((box.indices, rows))

    return execute


@TABLE.handles(r"cp\.async\.bulk\.tensor\.2d\.global\.shared::cta\.bulk_group")
def _store(op, coordinates, source):
    """What lies beyond the matrix is dropped."""
    find_boxes = _box_finder(op, source, coordinates)

    def execute(program):
        shared = program.shared
        for box in find_boxes(program):
            inside = shared.borrow(box.indices, box.warp)[box.inside]
            if inside.size:
                program.memory.store(box.addresses, inside, program.clocks, box.warp)
            program.tma_stores.begin(functools.partial(shared.give_back, box.indices, box.warp))

    return execute


@TABLE.handles(r"cp\.async\.bulk\.commit_group")
def _commit(op):
    return committing("tma_stores")


@TABLE.handles(r"cp\.async\.bulk\.wait_group(?:\.read)?")
def _wait(op, most_left):
    """With `.read` it waits only until shared memory is free. Here global memory is done first."""
    return waiting("tma_stores", op.literal(most_left))
