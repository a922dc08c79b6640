"""`cp.async`, TMA and mbarriers. A test of a fault changes one thing in a piece that works."""

import numpy as np
import pytest

from tests.ptx.executor.faults import Hang, MissingWait, Race, Uninitialized
from tests.ptx.executor_tests.snippets import result_of, run

TID = np.arange(64)
COPIES = """
    setp.lt.u32 %p0, %tid, 50; selp.b32 %r2, 4, 0, %p0;
    cp.async.ca.shared.global [%mine], [%my_x], 4, %r2; cp.async.commit_group;
    cp.async.ca.shared.global [%mine+256], [%x], 4; cp.async.commit_group;
    cp.async.wait_group 1; bar.sync 0;
    xor.b32 %r1, %mine, 128; ld.shared.b32 %r0, [%r1];
"""
_LOAD = "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"
_WAIT = """{{
    again: mbarrier.try_wait.parity.shared.b64 %p0, [smem+4096], {}; @!%p0 bra again;
}}"""
# Two phases. In the first, two boxes of 256 bytes arrive, and in the second, one.
TMA_LOADS = f"""
    mov.b64 %d0, descriptor; cvta.param.u64 %d0, %d0;
    @%first mbarrier.init.shared.b64 [smem+4096], 1; bar.sync 0;
    @%first mbarrier.arrive.expect_tx.shared.b64 _, [smem+4096], 512;
    @%first {_LOAD} [smem], [%d0, {{0, 0}}], [smem+4096];
    @%first {_LOAD} [smem+256], [%d0, {{8, 0}}], [smem+4096];
    {_WAIT.format(0)}
    ld.shared.b32 %r1, [%mine+256]; bar.sync 0; // refill
    @%first mbarrier.arrive.expect_tx.shared.b64 _, [smem+4096], 256;
    @%first {_LOAD} [smem+256], [%d0, {{8, 8}}], [smem+4096];
    {_WAIT.format(1)}
    ld.shared.b32 %r0, [%mine+256];
"""
TMA_STORE = """
    mov.b64 %d0, descriptor;
    st.shared.b32 [%mine], %tid; fence.proxy.async.shared::cta; bar.sync 0; // filled
    @%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%d0, {8, 8}], [smem];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; bar.sync 0; // emptied
    st.shared.b32 [%mine], 0;
"""


def edited(body, old, new):
    assert old in body
    return body.replace(old, new)


def matrix():
    return np.arange(1, 11 * 12 + 1, dtype=np.uint32).reshape(11, 12)


def copy(body):
    return result_of(body, {"x": np.arange(1, 51, dtype=np.int32)}, threads=64)


def load(body, **options):
    return result_of(body, {"matrix": matrix()}, threads=64, box=(8, 8), **options).reshape(8, 8)


def store(body):
    target = matrix()
    run(body, {"matrix": target}, threads=64, box=(8, 8))
    return target


def test_a_copy_lands_at_its_wait_and_fills_with_zeros():
    np.testing.assert_array_equal(copy(COPIES)[TID ^ 32], np.where(TID < 50, TID + 1, 0))


@pytest.mark.parametrize(
    "old, new, fault",
    [
        ("wait_group 1", "wait_group 2", MissingWait),
        ("[%r1]", "[%r1+256]", MissingWait),
        ("cp.async.commit_group;", "", MissingWait),
        ("cp.async.wait_group", "st.shared.b32 [%mine], 0; cp.async.wait_group", MissingWait),
        ("bar.sync 0;", "", Race),
        ("[%r1];", "[%r1]; cp.async.ca.shared.global [%mine], [%x], 4;", Race),
    ],
)
def test_faults_of_copies(old, new, fault):
    with pytest.raises(fault):
        copy(edited(COPIES, old, new))


def test_tma_loads_zeros_beyond_the_matrix():
    np.testing.assert_array_equal(load(TMA_LOADS), np.pad(matrix()[8:, 8:], [(0, 5), (0, 4)]))


def test_a_swizzle_of_32_bytes_swaps_the_halves_of_the_last_four_rows():
    expected = matrix()[:8, :8].copy()
    expected[4:] = np.roll(expected[4:], 4, 1)
    got = load(edited(TMA_LOADS, "%r0, [%mine+256]", "%r0, [%mine]"), swizzle=32)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "old, new, fault, message",
    [
        (_WAIT.format(0), "", MissingWait, "still filling"),
        (_WAIT.format(0), _WAIT.format(1), MissingWait, "still filling"),
        (_WAIT.format(1), _WAIT.format(0), MissingWait, "still filling"),
        (f"{_WAIT.format(0)}\n    ld.shared.b32 %r1, [%mine+256];", "", MissingWait, "arrival"),
        (f"{_WAIT.format(1)}\n    ld.shared.b32 %r0, [%mine+256];", "ret;", MissingWait, "ends"),
        (_WAIT.format(1), "@%first mbarrier.inval.shared.b64 [smem+4096];", MissingWait, "cleared"),
        ("], 512;", "], 256;", MissingWait, "still filling"),
        ("], 512;", "], 768;", Hang, "deadlock"),
        ("1; bar.sync 0;", "2; bar.sync 0;", Hang, "deadlock"),
        ("1; bar.sync 0;", "1;", Race, "a read of another warp's store"),
        ("bar.sync 0; // refill", "", Race, "what another warp reads"),
        ("@%first mbarrier.init.shared.b64 [smem+4096], 1;", "", Uninitialized, "no mbarrier"),
        ("// refill", "@%first st.shared.b32 [smem+4096], 1;", Uninitialized, "overwritten"),
    ],
)
def test_faults_of_tma_loads(old, new, fault, message):
    with pytest.raises(fault, match=message):
        load(edited(TMA_LOADS, old, new))


def test_tma_stores_only_inside_the_matrix():
    expected = matrix()
    expected[8:, 8:] = TID.reshape(8, 8)[:3, :4]
    np.testing.assert_array_equal(store(TMA_STORE), expected)


@pytest.mark.parametrize(
    "old, new, fault, message",
    [
        ("fence.proxy.async.shared::cta;", "", Race, "no proxy fence"),
        ("fence.proxy", "setp.lt.u32 %p0, %tid, 32; @%p0 fence.proxy", Race, "no proxy fence"),
        ("bar.sync 0; // filled", "", Race, "a read of another warp's store"),
        ("bar.sync 0; // emptied", "", Race, "what another warp reads"),
        ("wait_group.read 0", "wait_group.read 1", MissingWait, "still reading"),
        ("cp.async.bulk.wait_group.read 0;", "ret;", MissingWait, "ends"),
    ],
)
def test_faults_of_tma_stores(old, new, fault, message):
    with pytest.raises(fault, match=message):
        store(edited(TMA_STORE, old, new))
