"""Loads, stores and atomics."""

import numpy as np

from tests.ptx.executor.decoding import SHARED, Table
from tests.ptx.executor.faults import OutOfBounds, Unsupported
from tests.ptx.executor.global_memory import byte_ranges, require_aligned
from tests.ptx.executor.numbers import DTYPES

TABLE = Table()
PARAMETER_STRIDE = 128  # Each parameter has an address, because TMA finds its descriptor by one.
_DATA = r"(?:\.v(?P<count>2|4|8))?\.(?P<type>[bus](?:8|16|32|64)|f32)"
_CACHE = r"(?:\.ca|\.cg|\.nc)?"  # There is no cache here.


def argument_at(program, address):
    index, offset = divmod(address, PARAMETER_STRIDE)
    if offset or not 0 <= index < len(program.arguments):
        raise OutOfBounds(f"no parameter is at {address:#x}")
    return program.arguments[index]


@TABLE.handles(r"ld\.param(?:::entry)?\.(?P<type>[bus](?:8|16|32|64)|f32)")
def _load_parameter(op, target, address):
    target, address = op.target(target), op.address(address)

    def execute(program):
        threads = program.threads
        value = argument_at(program, threads.read_uniform(address.base) + address.offset)
        threads.write(target, np.full(threads.count, value % 2**64, np.uint64))

    return execute


def _size(op, registers):
    """The bytes that each thread moves."""
    if len(registers) != int(op["count"] or 1):
        raise Unsupported("the vector's length is not the instruction's")
    return len(registers) * DTYPES[op["type"]].itemsize


@TABLE.handles(rf"ld\.(?P<space>global){_CACHE}{_DATA}")
@TABLE.handles(rf"ld\.(?P<space>{SHARED}){_DATA}")
def _load(op, targets, address):
    targets, address = op.targets(targets), op.address(address)
    size, is_global = _size(op, targets), op["space"] == "global"

    def execute(program):
        threads = program.threads
        addresses = threads.addresses(address)
        require_aligned(addresses, size)
        if is_global:
            rows = program.memory.load(addresses, size, program.clocks, threads.active_warps)
        else:
            rows = program.shared.load(byte_ranges(addresses, size), threads.active_warps)
        for target, column in zip(targets, rows.view(targets[0].dtype).T, strict=True):
            threads.write_active(target, column)

    return execute


@TABLE.handles(rf"st\.(?P<space>global|{SHARED}){_DATA}")
def _store(op, address, sources):
    sources, address = op.sources(sources), op.address(address)
    size, is_global = _size(op, sources), op["space"] == "global"

    def execute(program):
        threads = program.threads
        addresses = threads.addresses(address)
        require_aligned(addresses, size)
        columns = [threads.read(source)[threads.active] for source in sources]
        rows = np.stack(columns, 1).view(np.uint8)
        if is_global:
            program.memory.store(addresses, rows, program.clocks, threads.active_warps)
        else:
            program.shared.store(byte_ranges(addresses, size), threads.active_warps, rows)

    return execute


def _atomic(op, target, address, addend=None):
    """Threads take their turns. Without an `addend`, it only loads."""
    target, address = op.target(target), op.address(address)
    acquires, releases = (op["order"] in (name, "acq_rel") for name in ("acquire", "release"))

    def execute(program):
        threads, memory, clocks = program.threads, program.memory, program.clocks
        addresses, olds = threads.addresses(address), []
        require_aligned(addresses, 4)
        for index, warp in enumerate(threads.active_warps):
            place = addresses[index : index + 1]
            old = memory.load(place, 4).view(target.dtype)
            olds.append(old.item())
            if acquires:
                clocks.acquire(warp, memory.released, place.item())
            if addend:
                new = old + threads.read(addend)[threads.active][index]
                memory.store(place, new.view(np.uint8), clocks, warp)
            if releases:
                clocks.release(warp, memory.released, place.item())
        threads.write_active(target, olds)

    return execute


@TABLE.handles(r"ld\.global\.gpu\.(?P<order>relaxed|acquire)\.(?P<type>[bus]32)")
def _atomic_load(op, target, address):
    return _atomic(op, target, address)


@TABLE.handles(
    r"atom\.global\.gpu\.(?P<order>relaxed|acquire|release|acq_rel)\.add\.(?P<type>[us]32)"
)
def _atomic_add(op, target, address, addend):
    return _atomic(op, target, address, op.source(addend))


@TABLE.handles(r"red\.global\.gpu\.(?P<order>relaxed|release)\.add\.(?P<type>[us]32)")
def _atomic_add_without_result(op, address, addend):
    return _atomic(op, "_", address, op.source(addend))


@TABLE.handles(r"prefetch\.global\.L2")
def _prefetch(op, address):
    """A GPU forgives a stray prefetch, but that would be a mistake all the same."""
    address = op.address(address)
    return lambda program: program.memory.locate(program.threads.addresses(address), 1)
