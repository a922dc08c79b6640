"""Per-token quantization, and the handshake that shares it between the programs of a launch."""

import triton
import triton.language as tl

from fp8_fx import schemes
from fp8_fx.kernels.flags import DONE

E4M3_MAX = tl.constexpr(schemes.E4M3_MAX)
AMAX_FLOOR = tl.constexpr(schemes.AMAX_FLOOR)
FLOAT32_MAX = tl.constexpr(schemes.FLOAT32_MAX)
DONE_AT = tl.constexpr(DONE)


@triton.jit
def address(
    base: tl.tensor, rows: tl.tensor, height: tl.tensor, start: tl.tensor,
    DEPTH: tl.constexpr, STEP: tl.constexpr, REACH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Pointers and mask for STEP columns of a [height, DEPTH] matrix, walked up to REACH."""
    columns = start + tl.arange(0, STEP)[None, :]
    inside = rows[:, None] < height
    if REACH > DEPTH:
        inside = inside & (columns < DEPTH)
    return base + rows[:, None].to(tl.int64) * DEPTH + columns, inside


@triton.jit
def _magnitude(values: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order and NaN is the largest, so a max keeps it."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale(magnitude: tl.tensor, B: tl.constexpr) -> tl.tensor:
    amax = magnitude.to(tl.float32, bitcast=True)
    if B.scale_ub is not None:
        amax = tl.where(amax <= FLOAT32_MAX, tl.minimum(amax, B.scale_ub), amax)
    return tl.div_rn(tl.where(amax < AMAX_FLOOR, AMAX_FLOOR, amax), E4M3_MAX)


@triton.jit
def _encode(values: tl.tensor, scale: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """The cast rounds to nearest even, saturates and keeps NaN."""
    scaled = values.to(tl.float32) * tl.div_rn(1.0, scale)[:, None]
    if B.fnuz:  # The same bits mean half as much in fnuz, which has its NaN at 0x80.
        scaled = tl.clamp(scaled, -E4M3_MAX, E4M3_MAX, propagate_nan=tl.PropagateNan.ALL)
        bits = (scaled * 0.5).to(tl.float8e4b8).to(tl.uint8, bitcast=True)
        return tl.where(bits == 0x80, 0x7F, bits).to(tl.uint8)
    else:
        return scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def quantize_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, block: tl.tensor, tokens: tl.tensor,
    B: tl.constexpr,
) -> None:  # fmt: skip
    """Write the codes and scales of one block of `B.rows` tokens."""
    REACH: tl.constexpr = (B.depth + B.chunk - 1) // B.chunk * B.chunk
    codes = codes.to(tl.pointer_type(tl.uint8))
    rows = block * B.rows + tl.arange(0, B.rows)
    if B.chunk >= B.depth:  # The rows fit in registers and are read once.
        source, inside = address(x, rows, tokens, 0, B.depth, B.chunk, REACH)
        values = tl.load(source, inside, 0.0)
        scale = _scale(tl.max(_magnitude(values), 1), B)
        target, inside = address(codes, rows, tokens, 0, B.depth, B.chunk, REACH)
        tl.store(target, _encode(values, scale, B), inside)
    else:
        largest = tl.full([B.rows], 0, tl.int32)
        for start in range(0, B.depth, B.chunk):
            source, inside = address(x, rows, tokens, start, B.depth, B.chunk, REACH)
            largest = tl.maximum(largest, tl.max(_magnitude(tl.load(source, inside, 0.0)), 1))
        scale = _scale(largest, B)
        for start in range(0, B.depth, B.chunk):
            source, inside = address(x, rows, tokens, start, B.depth, B.chunk, REACH)
            target, inside = address(codes, rows, tokens, start, B.depth, B.chunk, REACH)
            tl.store(target, _encode(tl.load(source, inside, 0.0), scale, B), inside)
    tl.store(scales + rows, scale, rows < tokens)


@triton.jit
def quantize_once(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, flags: tl.tensor, tokens: tl.tensor,
    B: tl.constexpr,
) -> None:  # fmt: skip
    """Share the rows out by ticket, and return when all of them are quantized.

    A program waits only after the tickets have run out, and the holder of a ticket never waits.
    So this cannot deadlock, whichever programs are resident.

    Launches alternate between two counters of finished blocks, named by the tickets' lowest bit.
    The last ticket's holder prepares the next launch, so CUDA graphs replay with no memset.
    """
    blocks = tl.cdiv(tokens, B.rows)
    drawn = tl.atomic_add(flags, 2, sem="relaxed")
    side = drawn & 1
    ticket = drawn >> 1
    while ticket < blocks:
        quantize_rows(x, codes, scales, ticket, tokens, B)
        tl.debug_barrier()  # One thread releases the stores of all.
        tl.atomic_add(flags + DONE_AT + side, 1, sem="release")
        ticket = tl.atomic_add(flags, 2, sem="relaxed") >> 1
    if ticket == blocks + tl.num_programs(0) - 1:  # Every program draws one ticket too many.
        tl.store(flags, 1 - side)
        tl.store(flags + DONE_AT + 1 - side, 0)
    while tl.atomic_add(flags + DONE_AT + side, 0, sem="acquire") < blocks:
        pass
