"""Instructions in which the 32 threads of a warp, its *lanes*, exchange values."""

import numpy as np

from tests.ptx.executor.decoding import SHARED, Table
from tests.ptx.executor.faults import Unsupported
from tests.ptx.executor.global_memory import byte_ranges, require_aligned
from tests.ptx.executor.threads import WARP, spoiled

TABLE = Table()
_MATRICES = rf"\.sync\.aligned\.m8n8\.x(?P<count>1|2|4)(?P<transposed>\.trans)?\.{SHARED}\.b16"
_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}
_REDUCTIONS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _require_all_lanes(threads, members):
    threads.require_whole_warps()
    if threads.read_uniform(members) != 0xFFFFFFFF:
        raise Unsupported("the mask leaves out some lanes")


@TABLE.handles(r"bar\.warp\.sync")
def _warp_barrier(op, members):
    members = op.source(members, "b32")
    return lambda program: _require_all_lanes(program.threads, members)


@TABLE.handles(r"elect\.sync")
def _elect(op, targets, members):
    """It names one lane of each warp, and tells each lane whether it is that one."""
    leader, _, is_leader = targets.partition("|")
    leader, is_leader = op.target(leader, "b32"), op.target(is_leader, "pred")
    members = op.source(members, "b32")

    def execute(program):
        threads = program.threads
        _require_all_lanes(threads, members)
        threads.write(leader, np.zeros(threads.count))
        threads.write(is_leader, threads.lanes == 0)

    return execute


@TABLE.handles(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.(?P<type>b32)")
def _shuffle(op, target, source, distance, bound, members):
    """Each lane takes another's value, or keeps its own if that lane is beyond the bound."""
    target, source, distance = op.target(target), op.source(source), op.source(distance)
    bound, members = op.literal(bound, range(WARP)), op.source(members)
    partner_of = {
        "up": np.subtract,
        "down": np.add,
        "bfly": np.bitwise_xor,
        "idx": lambda _, lane: lane,
    }[op["mode"]]

    def execute(program):
        threads = program.threads
        _require_all_lanes(threads, members)
        lanes = partner_of(threads.lanes, threads.read(distance) % WARP)
        inside = lanes >= bound if op["mode"] == "up" else lanes <= bound
        partners = threads.warps * WARP + np.where(inside, lanes, threads.lanes)
        threads.write(target, threads.peek(source)[partners], threads.marks_of(source)[partners])

    return execute


@TABLE.handles(r"redux\.sync\.(?P<name>add|min|max)\.(?P<type>u32|s32)")
@TABLE.handles(r"redux\.sync\.(?P<name>and|or|xor)\.(?P<type>b32)")
def _reduce(op, target, source, members):
    target, source, members = op.target(target), op.source(source), op.source(members, "b32")

    def execute(program):
        threads = program.threads
        _require_all_lanes(threads, members)
        totals = _REDUCTIONS[op["name"]].reduce(threads.peek(source).reshape(-1, WARP), 1)
        has_marks = threads.marks_of(source).reshape(-1, WARP).any(1)
        threads.write(target, totals.repeat(WARP), spoiled(has_marks, target.dtype).repeat(WARP))

    return execute


def _matrix_bytes(op, threads, address):
    """For each active thread, the indices of its four bytes of each 8 × 8 matrix of 16-bit items.

    Lanes 0 to 7 give the addresses of the first matrix's rows, 8 to 15 the second's, and so on.
    The items go out to the lanes two at a time: row by row, or if transposed, column by column.
    """
    threads.require_whole_warps()
    count = int(op["count"])
    rows = threads.addresses(address).reshape(-1, 4, 8)[:, :count].ravel()
    require_aligned(rows, 16)
    indices = byte_ranges(rows, 16).reshape(-1, count, 8, 8, 2)  # warp, matrix, row, column, byte
    if op["transposed"]:
        indices = indices.swapaxes(2, 3)
    by_lane = indices.reshape(-1, count, WARP, 4).swapaxes(1, 2)
    return by_lane.reshape(-1, 4 * count)


@TABLE.handles(rf"ldmatrix{_MATRICES}")
def _load_matrices(op, targets, address):
    targets, address = op.targets(targets, "b32"), op.address(address)

    def execute(program):
        threads = program.threads
        rows = program.shared.load(_matrix_bytes(op, threads, address), threads.active_warps)
        for target, column in zip(targets, rows.view(np.uint32).T, strict=True):
            threads.write_active(target, column)

    return execute


@TABLE.handles(rf"stmatrix{_MATRICES}")
def _store_matrices(op, address, sources):
    sources, address = op.sources(sources, "b32"), op.address(address)

    def execute(program):
        threads = program.threads
        columns = [threads.read(source)[threads.active] for source in sources]
        rows = np.stack(columns, 1).view(np.uint8)
        program.shared.store(_matrix_bytes(op, threads, address), threads.active_warps, rows)

    return execute
