"""Branches, barriers and fences."""

from tests.ptx.executor.decoding import Table, do_nothing
from tests.ptx.executor.faults import Hang

TABLE = Table()


@TABLE.handles(r"bra(?:\.uni)?")
def _branch(op, label):
    target = op.label(label)
    return lambda program: program.jump(target)


@TABLE.handles(r"ret")
def _return(op):
    return lambda program: program.exit()


@TABLE.handles(r"bar\.sync")
def _barrier(op, number):
    """Threads go in step already. What came before it can now race with nothing after it."""
    op.literal(number, allowed=[0])

    def execute(program):
        if not program.threads.everyone and (program.threads.active != program.path).any():
            raise Hang("deadlock: some threads skip a barrier")
        program.shared.barrier()
        program.clocks.barrier()

    return execute


@TABLE.handles(r"fence\.proxy\.async(?:\.shared::cta)?")
def _fence_shared_memory(op):
    def execute(program):
        threads = program.threads
        threads.require_whole_warps()
        program.shared.fence(None if threads.everyone else threads.active_warps)

    return execute


@TABLE.handles(r"fence\.proxy\.async\.global")
@TABLE.handles(r"griddepcontrol\.(?:wait|launch_dependents)")
def _order_global_memory(op):
    """Here TMA has no path of its own to global memory, and launches never overlap."""
    return do_nothing
