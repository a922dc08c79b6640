"""Guards, branches, undefined registers, and exchanges within a warp."""

import numpy as np
import pytest

from tests.ptx.executor.faults import Hang, Uninitialized, Unsupported
from tests.ptx.executor_tests.snippets import loads, result_of, run, stores

TID = np.arange(64)
LANE = TID % 32


def test_threads_leave_a_loop_at_different_times_and_meet_again():
    body = """
        mov.b32 %r0, 0; mov.b32 %r1, %tid;
        loop: setp.eq.s32 %p0, %r1, 0;
        @%p0 bra done;
        add.s32 %r0, %r0, %r1; sub.s32 %r1, %r1, 1;
        bra loop;
        done: bar.sync 0;
    """
    np.testing.assert_array_equal(result_of(body, threads=64), TID * (TID + 1) // 2)


def test_a_barrier_waits_for_threads_on_a_detour_that_lies_after_it():
    body = """
        @%first bra detour;
        meet: bar.sync 0;
        ld.shared.b32 %r0, [smem];
        bra done;
        detour: st.shared.b32 [smem], 7;
        bra meet;
        done:
    """
    assert set(result_of(body, threads=64)) == {7}


def test_threads_that_have_returned_do_nothing_more():
    body = "setp.ge.u32 %p0, %tid, 5; @%p0 ret; bar.sync 0; mov.b32 %r0, 1;"
    np.testing.assert_array_equal(result_of(body, threads=64), TID < 5)


@pytest.mark.parametrize(
    "body",
    ["@%first bar.sync 0;", "@%first bra other; bar.sync 0; ret; other: bar.sync 0;"],
)
def test_a_barrier_that_only_some_threads_reach_is_a_hang(body):
    with pytest.raises(Hang, match="barrier"):
        run(body)


@pytest.mark.parametrize(
    "body",
    [
        "",
        "@%first mov.b32 %r0, 1;",
        "mul.lo.s32 %r0, %r9, 0;",
        "and.b32 %r0, %r9, 256;",
        "mov.b32 %r0, 1; @%p7 mov.b32 %r0, 2;",
        "selp.b32 %r0, 1, 1, %p7;",
        "selp.b32 %r0, %r9, 1, %first;",
        "ld.shared.b32 %r0, [%r9];",
        "prmt.b32 %r0, 1, %r9, 0x0040;",
        "mov.b32 %r1, {1, %h7}; add.s32 %r2, %r1, 1; shr.u32 %r0, %r2, 16;",
        "@%first mov.b32 %r1, 1; shfl.sync.idx.b32 %r0, %r1, 1, 31, -1;",
        "@%first mov.b32 %r1, 1; redux.sync.max.s32 %r0, %r1, -1;",
    ],
)
def test_an_undefined_value_that_has_an_effect_is_a_fault(body):
    with pytest.raises(Uninitialized, match="never written"):
        result_of(body)


@pytest.mark.parametrize(
    "body",
    [
        "add.s32 %r0, %r9, 1; mov.b32 %r0, 1;",
        "mov.b32 %r1, {1, %h7}; and.b32 %r0, %r1, 0xFFFF;",
        "@%first mov.b32 %r0, 1; @!%first mov.b32 %r0, 1;",
        "@%first mov.b32 %r1, 1; selp.b32 %r0, %r1, 1, %first;",
        "prmt.b32 %r1, 1, %r9, 0x4410; or.b32 %r2, %r1, 0; cvt.u32.u16 %r0, %r2;",
        "mov.b32 %r1, {0, %h7}; add.s16x2 %r2, %r1, 1; cvt.u32.u16 %r0, %r2;",
        "cvt.rn.satfinite.e4m3x2.f32 %h0, %r9, 0f3B000000; cvt.u32.u8 %r0, %h0;",
        "@%first mov.b32 %r1, 1; shfl.sync.idx.b32 %r0, %r1, 0, 31, -1;",
    ],
)
def test_an_undefined_value_that_is_dropped_is_harmless(body):
    assert set(result_of(body)) == {1}


@pytest.mark.parametrize(
    "body, expected",
    [
        ("shfl.sync.bfly.b32 %r0, %tid, 5, 31, -1;", TID ^ 5),
        ("shfl.sync.idx.b32 %r0, %tid, 3, 31, -1;", TID - LANE + 3),
        ("shfl.sync.up.b32 %r0, %tid, 2, 0, -1;", np.where(LANE < 2, TID, TID - 2)),
        ("shfl.sync.down.b32 %r0, %tid, 2, 31, -1;", np.where(LANE > 29, TID, TID + 2)),
        ("redux.sync.add.s32 %r0, %tid, -1;", np.where(TID < 32, 496, 1520)),
        ("sub.s32 %r1, %laneid, 3; redux.sync.max.s32 %r0, %r1, -1;", 28),
        ("elect.sync %r1|%p0, -1; selp.b32 %r0, 1, 0, %p0;", LANE == 0),
    ],
)
def test_exchanges_within_a_warp(body, expected):
    np.testing.assert_array_equal(result_of(body, threads=64), expected)


@pytest.mark.parametrize("body", ["@%first bar.warp.sync -1;", "redux.sync.add.s32 %r0, 1, 255;"])
def test_exchanges_need_the_whole_warp(body):
    with pytest.raises(Unsupported, match="some"):
        run(body)


@pytest.mark.parametrize("modifier", ["", ".trans"])
def test_matrices_are_loaded_and_stored_two_items_to_a_lane(modifier):
    matrices = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    loaded, stored = np.zeros((32, 4, 2), np.uint16), np.zeros((32, 8), np.uint16)
    shape = f"sync.aligned.m8n8.x4{modifier}.shared.b16"
    body = f"""
        {loads("rows", 0, 4)} shl.b32 %r9, %tid, 4;
        st.shared.v4.b32 [%r9], {{%r0, %r1, %r2, %r3}};
        ldmatrix.{shape} {{%r4, %r5, %r6, %r7}}, [%r9]; {stores("loaded", 4, 4)}
        stmatrix.{shape} [%r9+512], {{%r4, %r5, %r6, %r7}};
        ld.shared.v4.b32 {{%r10, %r11, %r12, %r13}}, [%r9+512]; {stores("stored", 10, 4)}
    """
    run(body, {"rows": matrices.reshape(32, 8), "loaded": loaded, "stored": stored})
    for lane, matrix, half in np.ndindex(loaded.shape):
        row, column = lane // 4, lane % 4 * 2 + half
        place = (column, row) if modifier else (row, column)
        assert loaded[lane, matrix, half] == matrices[matrix][place]
    np.testing.assert_array_equal(stored.ravel(), matrices.ravel())
