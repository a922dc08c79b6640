"""Programs that take turns, wait for each other, or never end."""

import numpy as np
import pytest

from tests.ptx.executor.faults import Hang, Race
from tests.ptx.executor_tests.snippets import run

# Each program draws five tickets, and writes its number on each.
TICKETS = """
    @!%first ret;
    mov.b32 %r2, 0;
    again: atom.global.gpu.relaxed.add.u32 %r0, [%counter], 1;
    mad.wide.u32 %d0, %r0, 4, %owners;
    st.global.b32 [%d0], %ctaid.x;
    add.s32 %r2, %r2, 1; setp.lt.s32 %p0, %r2, 5;
    @%p0 bra again;
"""
# Each program stores its number, and waits until all have. Then it reads its neighbour's.
MEETING = """
    mad.wide.u32 %d0, %ctaid.x, 4, %numbers;
    setp.eq.u32 %p1, %tid, 32;
    @%p1 st.global.b32 [%d0], %ctaid.x;
    bar.sync 0;
    @!%first ret;
    red.global.gpu.release.add.u32 [%counter], 1;
    spin: ld.global.gpu.acquire.b32 %r0, [%counter];
    setp.lt.u32 %p0, %r0, %nctaid.x;
    @%p0 bra spin;
    xor.b32 %r1, %ctaid.x, 1; mad.wide.u32 %d1, %r1, 4, %numbers;
    ld.global.b32 %r2, [%d1];
    mad.wide.u32 %d2, %ctaid.x, 4, %seen; st.global.b32 [%d2], %r2;
"""


def owners_of_tickets(**schedule):
    owners = np.zeros(20, np.int32)
    run(TICKETS, {"counter": np.zeros(1, np.int32), "owners": owners}, programs=4, **schedule)
    assert np.bincount(owners).tolist() == [5] * 4
    return tuple(owners.tolist())


def changes_of_owner(owners):
    return np.count_nonzero(np.diff(owners))


def meet(body=MEETING, resident=4, seed=0):
    counter, numbers, seen = np.zeros((3, 4), np.int32)
    arrays = {"counter": counter, "numbers": numbers, "seen": seen}
    run(body, arrays, threads=64, programs=4, blank=["numbers"], resident=resident, seed=seed)
    return seen.tolist()


def test_the_seed_decides_how_programs_interleave():
    orders = [owners_of_tickets(seed=seed) for seed in range(8)]
    assert orders == [owners_of_tickets(seed=seed) for seed in range(8)]
    assert len(set(orders)) > 4
    assert max(map(changes_of_owner, orders)) > 3


def test_programs_that_are_resident_alone_still_start_in_any_order():
    orders = [owners_of_tickets(seed=seed, resident=1) for seed in range(8)]
    assert set(map(changes_of_owner, orders)) == {3}
    assert len({order[0] for order in orders}) > 1


@pytest.mark.parametrize("seed", range(4))
def test_a_spin_ends_when_the_other_programs_arrive(seed):
    assert meet(seed=seed) == [1, 0, 3, 2]


def test_waiting_for_a_program_that_cannot_start_is_a_deadlock():
    with pytest.raises(Hang, match=r"deadlock: .*ld\.global\.gpu\.acquire"):
        meet(resident=3)


@pytest.mark.parametrize(
    "old, new", [("release", "relaxed"), ("acquire", "relaxed"), ("bar.sync 0;", "")]
)
@pytest.mark.parametrize("seed", range(2))
def test_a_read_needs_a_barrier_a_release_and_an_acquire_after_the_store(old, new, seed):
    with pytest.raises(Race, match="nothing orders a read of numbers"):
        meet(MEETING.replace(old, new), seed=seed)


def test_a_loop_that_changes_nothing_is_a_deadlock():
    with pytest.raises(Hang, match="deadlock"):
        run("again: bra again;")


def test_a_loop_that_counts_for_ever_runs_into_the_limit():
    with pytest.raises(Hang, match="no progress"):
        run("mov.b32 %r0, 0; again: add.s32 %r0, %r0, 1; bra again;", limit=1000)


def test_a_loop_that_counts_only_in_shared_memory_is_no_deadlock():
    out = np.zeros(1, np.int32)
    body = """
        st.shared.b32 [smem], 0;
        again: ld.shared.b32 %r0, [smem]; add.s32 %r0, %r0, 1; st.shared.b32 [smem], %r0;
        setp.lt.s32 %p0, %r0, 5; mov.b32 %r0, 0;
        @%p0 bra again;
        ld.shared.b32 %r0, [smem]; st.global.b32 [%out], %r0;
    """
    run(body, {"out": out})
    assert out.item() == 5
