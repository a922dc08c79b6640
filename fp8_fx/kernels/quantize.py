"""Quantize a few tokens, in each scheme."""

import triton
import triton.language as tl

from fp8_fx.formats import schemes
from fp8_fx.kernels.codes import (
    E2M1_MAX,
    E4M3_MAX,
    FLOAT32_MAX,
    from_e4m3,
    to_e2m1_pairs,
    to_e4m3,
)

AMAX_FLOOR = tl.constexpr(schemes.AMAX_FLOOR)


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
    return to_e4m3(values.to(tl.float32) * tl.div_rn(1.0, scale)[:, None], B)


@triton.jit
def _in_blocks(values: tl.tensor, B: tl.constexpr) -> tl.tensor:
    return tl.reshape(values, [B.rows, B.chunk // B.block, B.block])


@triton.jit
def _encode_blockwise(values: tl.tensor, B: tl.constexpr) -> tl.tuple:
    blocks = _scale(tl.max(_in_blocks(_magnitude(values), B), 2), B)
    if B.ue8m0:  # Any bit of the mantissa carries into the exponent.
        bits = (blocks.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000
        blocks = tl.where(blocks <= FLOAT32_MAX, bits.to(tl.float32, bitcast=True), blocks)
    scaled = _in_blocks(values, B) * tl.div_rn(1.0, blocks)[:, :, None]
    return to_e4m3(tl.reshape(scaled, values.shape), B), blocks


@triton.jit
def _encode_nvfp4(values: tl.tensor, B: tl.constexpr) -> tl.tuple:
    amax = tl.max(_in_blocks(_magnitude(values), B), 2).to(tl.float32, bitcast=True)
    blocks = to_e4m3(amax * (1 / E2M1_MAX), B)
    size = from_e4m3(blocks).to(tl.float32)
    # A block whose scale rounds to zero keeps only its signs.
    scaled = _in_blocks(values, B) * tl.div_rn(1.0, tl.where(size > 0, size, 1.0))[:, :, None]
    return to_e2m1_pairs(tl.reshape(scaled, values.shape)), blocks


@triton.jit
def _quantize_in_one_pass(
    x: tl.tensor, given: tl.tensor, scratch: tl.tuple, rows: tl.tensor, tokens: tl.tensor,
    B: tl.constexpr,
) -> None:  # fmt: skip
    """For schemes in which no scale depends on the whole row."""
    REACH: tl.constexpr = (B.depth + B.chunk - 1) // B.chunk * B.chunk
    PACK: tl.constexpr = 8 // B.bits
    codes, scales, blocks = scratch
    scale = tl.full([B.rows], 1, tl.float32)
    if given is not None:
        scale *= tl.load(given)
    for start in range(0, B.depth, B.chunk):
        source, inside = address(x, rows, tokens, start, B.depth, B.chunk, REACH)
        values = tl.load(source, inside, 0.0).to(tl.float32)
        if given is not None:  # Infinity must spoil its row, not saturate.
            scaled = values * tl.div_rn(1.0, scale)[:, None]
            values = tl.where(tl.abs(values) <= FLOAT32_MAX, scaled, float("nan"))
        if B.block:
            if B.bits == 4:
                encoded, sizes = _encode_nvfp4(values, B)
            else:
                encoded, sizes = _encode_blockwise(values, B)
            at, wanted = address(
                blocks.to(tl.pointer_type(sizes.dtype)), rows, tokens, start // B.block,
                B.blocks, B.chunk // B.block, REACH // B.block,
            )  # fmt: skip
            tl.store(at, sizes, wanted)
        else:
            encoded = to_e4m3(values, B)
        target, fits = address(
            codes.to(tl.pointer_type(tl.uint8)), rows, tokens, start // PACK,
            B.depth // PACK, B.chunk // PACK, REACH // PACK,
        )  # fmt: skip
        tl.store(target, encoded, fits)
    tl.store(scales + rows, scale, rows < tokens)


@triton.jit
def _quantize_rowwise(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    B: tl.constexpr,
) -> None:  # fmt: skip
    REACH: tl.constexpr = (B.depth + B.chunk - 1) // B.chunk * B.chunk
    codes = codes.to(tl.pointer_type(tl.uint8))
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
def quantize_rows(
    x: tl.tensor, given: tl.tensor, scratch: tl.tuple, block: tl.tensor, tokens: tl.tensor,
    B: tl.constexpr,
) -> None:  # fmt: skip
    """Write the codes, scales and block scales of `B.rows` tokens. `given` is their one scale."""
    rows = block * B.rows + tl.arange(0, B.rows)
    if given is not None or B.block:
        _quantize_in_one_pass(x, given, scratch, rows, tokens, B)
    else:
        _quantize_rowwise(x, scratch[0], scratch[1], rows, tokens, B)
