"""How programs wait: for the previous kernel, and for each other while they quantize the input."""

import triton
import triton.language as tl

from fp8_fx.kernels.triton.counter_layout import BANDS, DONE, LAZY
from fp8_fx.kernels.triton.quantize import Source, Tokens, quantize_rows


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
LAZY_AT = tl.constexpr(LAZY)
BAND_COUNT = tl.constexpr(BANDS)


@triton.jit
def finish_stores(CFG: tl.constexpr) -> None:
    """After this, one thread may release the stores of its whole program."""
    if CFG.waits_for_stores:
        tl.inline_asm_elementwise(
            "s_waitcnt vmcnt(0) ; $0", "=v", [], tl.int32, is_pure=False, pack=1
        )
    tl.debug_barrier()


@triton.jit
def begin_reading(CFG: tl.constexpr) -> None:
    """Between quantizing, or waiting for it, and the main loop's loads."""
    if CFG.tma and CFG.dependent_launch:
        fence_before_tma()
    finish_stores(CFG)


@triton.jit
def quantize_together(
    source: Source,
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
        quantize_rows(source, scratch, ticket, M, CFG)
        finish_stores(CFG)
        tl.atomic_add(counters + DONE_AT + side, 1, sem="release")
        ticket = tl.atomic_add(counters, 2, sem="relaxed") >> 1
    if ticket == groups + tl.num_programs(0) - 1:  # Every program draws one ticket too many.
        tl.store(counters, 1 - side)
        tl.store(counters + DONE_AT + 1 - side, 0)
    while tl.atomic_add(counters + DONE_AT + side, 0, sem="acquire") < groups:
        pass


@triton.jit
def quantize_lazily(
    source: Source,
    scratch: Tokens,
    counters: tl.tensor,
    row: tl.tensor,
    M: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    """Return as soon as the tile of tokens at `row` is quantized.

    Tokens are counted in bands of whole tiles. A program claims groups of rows in order, until all
    up to the end of its band are claimed, and then waits for that band alone. As above, it never
    waits while it holds a group.
    """
    tickets, done = counters + LAZY_AT, counters + LAZY_AT + 64
    per_band = tl.cdiv(tl.cdiv(M, CFG.BLOCK_M), BAND_COUNT) * (CFG.BLOCK_M // CFG.ROWS)  # groups
    band, groups = row // CFG.ROWS // per_band, tl.cdiv(M, CFG.ROWS)
    end = tl.minimum((band + 1) * per_band, groups)
    while tl.atomic_add(tickets, 0, sem="relaxed") < end:
        ticket = tl.atomic_add(tickets, 1, sem="relaxed")
        if ticket < groups:
            quantize_rows(source, scratch, ticket, M, CFG)
            finish_stores(CFG)
            tl.atomic_add(done + ticket // per_band, 1, sem="release")
    while tl.atomic_add(done + band, 0, sem="acquire") < end - band * per_band:
        pass
    begin_reading(CFG)


@triton.jit
def finish_lazily(counters: tl.tensor) -> None:
    """The last program to finish clears the counters of `quantize_lazily` for the next launch."""
    if tl.atomic_add(counters + LAZY_AT + 32, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        tl.store(counters + LAZY_AT + tl.arange(0, 2 * BAND_COUNT), 0)
