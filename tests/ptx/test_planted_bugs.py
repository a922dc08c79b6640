"""Each test breaks the PTX of a build that is right, and the executor must say what is wrong."""

import re

import pytest

from tests.ptx.bridge import executing
from tests.ptx.executor.faults import Hang, MissingWait, OutOfBounds, Race, Uninitialized
from tests.ptx.runs import looping, named, shaped

pytestmark = pytest.mark.ptx
COPYING = shaped("sm_80", "weight_only", "decode")  # cp.async, and weights decoded in registers
TMA = looping()  # the handshake, TMA's loads and stores, and wgmma
IN_PARTS = named("sm_89", "few-split-k-siblings")
BARRIER = r"bar\.sync\s+0;"
UNORDERED = Race, "nothing orders a read"
# Which of the two it is depends on whether the program that writes has had its turn yet.
TOO_EARLY = (Race, Uninitialized), "written tensor 0"


def planting(pattern, replacement):
    def edit(ptx):
        broken = re.sub(pattern, replacement, ptx, flags=re.DOTALL)
        assert broken != ptx, f"The PTX has no {pattern}"
        return broken

    return edit


# The run, the pattern and what replaces it, and then the fault and its message.
BUGS = {
    "no barrier after the copies' wait": (
        (COPYING, rf"(cp\.async\.wait_group\s+[1-9]\d*;.*?){BARRIER}", r"\1"),
        (Race, "a read of another warp's store"),
    ),
    "no barrier before a buffer is filled again": (
        (COPYING, rf"(ldmatrix.*?){BARRIER}", r"\1"),
        (Race, "a write over what another warp reads"),
    ),
    "no barrier at all": ((TMA, BARRIER, ""), (Race, "no barrier")),
    "no proxy fence before TMA's store": (
        (TMA, r"fence\.proxy\.async\.shared::cta;", ""),
        (Race, "no proxy fence"),
    ),
    "no wait for cp.async": (
        (COPYING, r"cp\.async\.wait_group\s+\d+;", ""),
        (MissingWait, "a read of shared memory that a copy is still filling"),
    ),
    "a wait for one cp.async too few": (
        (COPYING, r"(cp\.async\.wait_group\s+)([1-9]\d*)", lambda x: f"{x[1]}{int(x[2]) + 1}"),
        (MissingWait, "a read of shared memory that a copy is still filling"),
    ),
    "a wait for one wgmma too few": (
        (TMA, r"(wgmma\.wait_group\.sync\.aligned) 1;", r"\1 2;"),
        (MissingWait, "that a wgmma or TMA is still reading"),
    ),
    "no wait for the last wgmma": (
        (TMA, r"wgmma\.wait_group\.sync\.aligned 0;", ""),
        (MissingWait, "the accumulator of a running wgmma"),
    ),
    "no wait at the mbarrier": (
        (TMA, r"mbarrier\.try_wait\S+ (\w+),[^;]*;", r"mov.pred \1, 1;"),
        (MissingWait, "a read of shared memory that a copy is still filling"),
    ),
    "a wait for the wrong phase": (
        (TMA, r"(mbarrier\.try_wait[^;]*), %r\d+;", r"\1, 0;"),
        (MissingWait, "a read of shared memory that a copy is still filling"),
    ),
    "no wait for TMA's store": (
        (TMA, r"cp\.async\.bulk\.wait_group[^;]*;", ""),
        (MissingWait, "TMA"),
    ),
    "no spin in the handshake": (
        (TMA, r"ld\.global\.gpu\.acquire\.b32 (%r\d+),[^;]*;", r"mov.b32 \1, 9999;"),
        TOO_EARLY,
    ),
    "a spin that does not acquire": ((TMA, r"gpu\.acquire", "gpu.relaxed"), UNORDERED),
    "a count that does not release": ((TMA, r"gpu\.release", "gpu.relaxed"), UNORDERED),
    "an unordered arrival of split K": ((IN_PARTS, r"gpu\.acq_rel", "gpu.relaxed"), UNORDERED),
    "no count in the handshake": (
        (TMA, r"@%p\d+ (atom|red)\.global\.gpu\.release[^;]*;", ""),
        (Hang, "deadlock"),
    ),
    "too many bytes announced": (
        (TMA, r"(expect_tx[^;]*, )(\d+);", lambda x: f"{x[1]}{int(x[2]) + 16};"),
        (Hang, "deadlock"),
    ),
    "no mask on the copies": (
        (COPYING, r"(cp\.async\.cg[^;]*), %r\d+;", r"\1;"),
        (OutOfBounds, "of x_codes"),
    ),
}


@pytest.mark.parametrize("run", [COPYING, TMA, IN_PARTS], ids=str)
def test_the_builds_are_right_without_a_bug(run):
    with executing(run.gpu):
        assert run.mismatch() is None


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_a_fault(name):
    (run, pattern, replacement), (fault, message) = BUGS[name]
    with (
        executing(run.gpu, edit=planting(pattern, replacement)),
        pytest.raises(fault, match=message),
    ):
        run.mismatch()


@pytest.mark.parametrize(
    "run, right, wrong",
    [
        pytest.param(COPYING, 0x9180, 0x9181, id="the bytes that prmt picks"),
        pytest.param(COPYING, 0x87F087F0, 0x87F087E0, id="the last bit of a weight's mantissa"),
        pytest.param(TMA, "0f43E00000", "0f43F00000", id="480 as the largest code"),
    ],
)
def test_a_wrong_constant_differs_from_the_reference(run, right, wrong):
    with executing(run.gpu, edit=planting(rf"\b{right}\b", str(wrong))):
        assert "outputs differ from the reference" in run.mismatch()
