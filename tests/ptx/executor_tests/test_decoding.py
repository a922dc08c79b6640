"""Reading PTX, and refusing what the executor does not know."""

import pytest

from tests.ptx.executor.faults import Unsupported
from tests.ptx.executor.parsing import parse
from tests.ptx.executor_tests.snippets import kernel_of, result_of


@pytest.mark.parametrize(
    "statement",
    [
        "tcgen05.fence::before_thread_sync",
        "add.sat.s32 %r0, %r1, %r2",
        "add.rz.f32 %r0, %r1, %r2",
        "add.f32.extra %r0, %r1, %r2",
        "add.f64 %d0, %d1, %d2",
        "add.s32 %r0, %r1",
        "add.s32 %r0, %r1, %undeclared",
        "add.s32 %r0, %r1, 010",
        "add.s32 %h0, %r1, %r2",
        "add.f32 %r0, %r1, 1",
        "cvt.rn.relu.f16.f32 %h0, %r1",
        "prmt.b32.f4e %r0, %r1, %r2, 0",
        "mov.u32 %r0, %tid.y",
        "ld.local.b32 %r0, [%d0]",
        "ld.global.v4.b32 {%r0, %r1}, [%d0]",
        "atom.global.cta.acquire.add.u32 %r0, [%d0], 1",
        "bar.sync 1",
        "bar.sync 0, 32",
        "bra nowhere",
        "shfl.sync.bfly.b32 %r0, %r1, 1, 0x181F, -1",
        "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%r0,%r1,%r2,%r3}, %d0, %d1, 1, -1, 1",
        ".shared .b8 more[16]",
    ],
)
def test_what_is_unknown_is_refused_even_if_it_would_not_run(statement):
    with pytest.raises(Unsupported) as fault:
        kernel_of(f"ret; {statement};")
    assert statement in str(fault.value)


def test_braces_keep_registers_and_labels_apart():
    count_to = """{{
        .reg .b32 count; .reg .pred done;
        mov.b32 count, 0;
        again: add.s32 count, count, 1; add.s32 %r0, %r0, 1;
        setp.eq.s32 done, count, {};
        @!done bra again;
    }}"""
    outer = ".reg .b32 count; mov.b32 count, 100; mov.b32 %r0, 0;"
    body = f"{outer} {count_to.format(3)} {count_to.format(4)} add.s32 %r0, %r0, count;"
    assert set(result_of(body)) == {107}


def test_an_instruction_knows_where_it_came_from():
    listing = parse(
        """.visible .entry f(.param .u32 size, .param .align 64 .b8 descriptor[128])
        .reqntid 128
        {   // no; instruction
            .loc 2 17 4
            @!%p1 st.global.v2.b32 [ %rd1 + 8 ], { %r1, %r2 };
        }
        .file 2 "folder//kernel.py"
        """
    )
    (store,) = listing.instructions
    assert (listing.parameters, listing.threads) == (["size", "descriptor"], 128)
    assert (store.guard, store.operands) == ("!%p1", ["[%rd1+8]", "{%r1,%r2}"])
    assert (store.line, store.origin) == (5, ("folder//kernel.py", 17))


@pytest.mark.parametrize("directive", ["", ".reqntid 48", ".reqntid 32, 4"])
def test_threads_must_be_one_row_of_whole_warps(directive):
    with pytest.raises(Unsupported, match="reqntid"):
        parse(f".entry f()\n{directive}\n{{ ret; }}")
