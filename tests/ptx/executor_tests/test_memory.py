"""Bounds, alignment, unwritten bytes, and races between the warps of a program."""

import numpy as np
import pytest

from tests.ptx.executor.faults import Misaligned, OutOfBounds, Race, Uninitialized
from tests.ptx.executor.global_memory import GlobalMemory
from tests.ptx.executor.scheduler import Launch
from tests.ptx.executor_tests.snippets import kernel_of, result_of, run

TID = np.arange(64)
# %r1 is the place of the same lane in the other warp.
WRITE = "xor.b32 %r1, %mine, 128; st.shared.b32 [%mine], %tid;"


def test_narrow_loads_extend_as_their_type_says():
    arrays = {"x": np.full(32, 0x80, np.uint8)}
    assert set(result_of("ld.global.s8 %r0, [%my_x];", arrays)) == {0xFFFFFF80}
    assert set(result_of("ld.global.b8 %r0, [%my_x];", arrays)) == {0x80}


def test_a_guarded_load_touches_nothing_for_the_other_threads():
    body = "mov.b32 %r0, 9; setp.lt.u32 %p0, %tid, 3; @%p0 ld.global.b32 %r0, [%my_x];"
    assert result_of(body, {"x": np.arange(3, dtype=np.int32)})[:5].tolist() == [0, 1, 2, 9, 9]


@pytest.mark.parametrize(
    "body, fault",
    [
        ("ld.global.b32 %r0, [%my_x+4];", OutOfBounds),
        ("st.global.b32 [%my_x+-4], 1;", OutOfBounds),
        ("ld.global.b32 %r0, [0];", OutOfBounds),
        ("prefetch.global.L2 [%x+128];", OutOfBounds),
        ("atom.global.gpu.relaxed.add.u32 %r0, [%x+128], 1;", OutOfBounds),
        ("ld.param.b32 %r0, [x+1024];", OutOfBounds),
        ("st.shared.b32 [%mine+16260], 1;", OutOfBounds),
        ("st.shared.b32 [%mine+-4], 1;", OutOfBounds),
        ("ld.global.v2.b32 {%r0, %r1}, [%x+4];", Misaligned),
        ("st.shared.b32 [%mine+2], 1;", Misaligned),
        ("ld.shared.b32 %r0, [%mine];", Uninitialized),
        ("st.global.b16 [%my_scratch], 1; ld.global.b32 %r0, [%my_scratch];", Uninitialized),
    ],
)
def test_a_bad_access_is_a_fault_that_names_its_instruction(body, fault):
    x, scratch = np.zeros((2, 32), np.int32)  # Neighbours, so that an overrun would hit one.
    with pytest.raises(fault) as raised:
        run(body, {"x": x, "scratch": scratch}, blank=["scratch"])
    assert body.split(";")[-2].strip() in str(raised.value)


def test_an_input_cannot_be_written():
    memory = GlobalMemory()
    address = memory.add("the weight", np.zeros(1, np.int32))
    with pytest.raises(OutOfBounds, match="the weight, which is an input"):
        Launch(kernel_of(f"st.global.b32 [{address}], 1;"), [], memory).run()


@pytest.mark.parametrize(
    "before, after",
    [
        (WRITE, "ld.shared.b32 %r0, [%r1];"),
        (WRITE, "st.shared.b32 [%r1], %tid;"),
        (f"{WRITE} bar.sync 0; ld.shared.b32 %r0, [%r1];", "st.shared.b32 [%mine], 0;"),
        (f"{WRITE} bar.sync 0; ld.shared.b32 %r0, [smem];", "@%first st.shared.b32 [smem], 1;"),
        ("@%first st.global.b32 [%x], 1;", "ld.global.b32 %r0, [%x];"),
    ],
)
def test_warps_race_unless_a_barrier_parts_them(before, after):
    arrays = {"x": np.zeros(1, np.int32)}
    run(f"{before} bar.sync 0; {after}", arrays, threads=64)
    for no_barrier in ("", "bar.warp.sync -1;"):
        with pytest.raises(Race):
            run(f"{before} {no_barrier} {after}", arrays, threads=64)


def test_a_warp_reads_its_own_stores_with_no_barrier():
    body = f"{WRITE} xor.b32 %r2, %mine, 4; ld.shared.b32 %r0, [%r2];"
    np.testing.assert_array_equal(result_of(body, threads=64), TID ^ 1)


def test_threads_may_store_to_one_place_only_if_they_agree():
    body = "st.shared.b32 [smem], {}; bar.sync 0; ld.shared.b32 %r0, [smem];"
    assert set(result_of(body.format(5), threads=64)) == {5}
    with pytest.raises(Race, match="different values"):
        result_of(body.format("%tid"), threads=64)
