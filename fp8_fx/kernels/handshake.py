"""The handshake that shares quantization between the programs of a launch."""

import triton
import triton.language as tl

from fp8_fx.kernels.counters import DONE
from fp8_fx.kernels.quantize import quantize_rows

DONE_AT = tl.constexpr(DONE)


@triton.jit
def quantize_once(
    x: tl.tensor, given: tl.tensor, scratch: tl.tuple, counters: tl.tensor, tokens: tl.tensor,
    B: tl.constexpr,
) -> None:  # fmt: skip
    """Share the rows out by ticket, and return when all of them are quantized.

    A program waits only after the tickets have run out, and the holder of a ticket never waits.
    So this cannot deadlock, whichever programs are resident.

    Launches alternate between two counters of finished blocks, named by the tickets' lowest bit.
    The last ticket's holder prepares the next launch, so CUDA graphs replay with no memset.
    """
    blocks = tl.cdiv(tokens, B.rows)
    drawn = tl.atomic_add(counters, 2, sem="relaxed")
    side = drawn & 1
    ticket = drawn >> 1
    while ticket < blocks:
        quantize_rows(x, given, scratch, ticket, tokens, B)
        tl.debug_barrier()  # One thread releases the stores of all.
        tl.atomic_add(counters + DONE_AT + side, 1, sem="release")
        ticket = tl.atomic_add(counters, 2, sem="relaxed") >> 1
    if ticket == blocks + tl.num_programs(0) - 1:  # Every program draws one ticket too many.
        tl.store(counters, 1 - side)
        tl.store(counters + DONE_AT + 1 - side, 0)
    while tl.atomic_add(counters + DONE_AT + side, 0, sem="acquire") < blocks:
        pass
