"""How programs wait: for the previous kernel, and for each other while they quantize the input."""

import triton
import triton.language as tl

from fp8_fx.kernels.counters import DONE
from fp8_fx.kernels.quantize import Tokens, quantize_rows


@triton.jit
def follow_previous_kernel() -> None:
    """Wait for the previous kernel's writes, and let the next kernel begin its launch."""
    tl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0",
        "=r",
        [],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def fence_before_tma() -> None:
    """TMA reads through its own proxy, which an acquire alone does not order after stores."""
    tl.inline_asm_elementwise(
        "fence.proxy.async.global; // $0", "=r", [], dtype=tl.int32, is_pure=False, pack=1
    )


DONE_AT = tl.constexpr(DONE)


@triton.jit
def quantize_together(
    x: tl.tensor,
    tensor_scale: tl.tensor,
    scratch: Tokens,
    counters: tl.tensor,
    M: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    """Each program claims groups of rows from an atomic counter, and quantizes them. All programs
    then wait until every group is done.

    A program waits only when no group is left to claim, and never while it holds one. So this
    cannot deadlock, whichever programs are resident.

    Launches alternate between two counters of finished groups, and the lowest bit of a ticket says
    which. Whoever draws the last ticket resets the other, so CUDA graphs replay with no memset.
    """
    groups = tl.cdiv(M, CFG.ROWS)
    drawn = tl.atomic_add(counters, 2, sem="relaxed")
    side = drawn & 1
    ticket = drawn >> 1
    while ticket < groups:
        quantize_rows(x, tensor_scale, scratch, ticket, M, CFG)
        tl.debug_barrier()  # One thread releases the stores of all.
        tl.atomic_add(counters + DONE_AT + side, 1, sem="release")
        ticket = tl.atomic_add(counters, 2, sem="relaxed") >> 1
    if ticket == groups + tl.num_programs(0) - 1:  # Every program draws one ticket too many.
        tl.store(counters, 1 - side)
        tl.store(counters + DONE_AT + 1 - side, 0)
    while tl.atomic_add(counters + DONE_AT + side, 0, sem="acquire") < groups:
        pass
