"""Quantize a few tokens. The format's own `encode` makes the codes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fp8_fx.kernels.formats.fp8 import FLOAT32_MAX, magnitude, scale_for


class Tokens(NamedTuple):
    """Pointers to a quantized input."""

    codes: Any
    scales: Any
    block_scales: Any


@triton.jit
def address(
    base: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    REACH: tl.constexpr,
) -> tl.tuple:
    """Pointers and mask for STEP columns of a [height, WIDTH] matrix, walked up to REACH."""
    columns = start + tl.arange(0, STEP)[None, :]
    inside = rows[:, None] < height
    if REACH > WIDTH:
        inside = inside & (columns < WIDTH)
    return base + rows[:, None].to(tl.int64) * WIDTH + columns, inside


@triton.jit
def _chunk(
    base: tl.tensor,
    rows: tl.tensor,
    M: tl.tensor,
    start: tl.tensor,
    PER: tl.constexpr,
    CFG: tl.constexpr,
) -> tl.tuple:
    """`address` for COLUMNS inputs, in a matrix that has one element for each PER of them."""
    REACH: tl.constexpr = (CFG.K + CFG.COLUMNS - 1) // CFG.COLUMNS * CFG.COLUMNS
    WIDTH: tl.constexpr = (CFG.K + PER - 1) // PER
    return address(base, rows, M, start // PER, WIDTH, CFG.COLUMNS // PER, REACH // PER)


@triton.jit
def _load(
    x: tl.tensor, rows: tl.tensor, M: tl.tensor, start: tl.tensor, CFG: tl.constexpr
) -> tl.tensor:
    source, inside = _chunk(x, rows, M, start, 1, CFG)
    return tl.load(source, inside, 0.0)


@triton.jit
def _store(
    values: tl.tensor,
    scale: tl.tensor,
    scratch: Tokens,
    rows: tl.tensor,
    M: tl.tensor,
    start: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    """Encode a chunk of values whose row scales are `scale`, or else one."""
    bytes = scratch.codes.to(tl.pointer_type(tl.uint8))
    target, inside = _chunk(bytes, rows, M, start, CFG.format.code.packing, CFG)
    values = values.to(tl.float32)
    if scale is not None:
        scaled = values * tl.div_rn(1.0, scale)[:, None]
        if CFG.format.per_tensor:  # Infinity must spoil its row, not saturate.
            scaled = tl.where(tl.abs(values) <= FLOAT32_MAX, scaled, float("nan"))
        values = scaled
    if CFG.format.block_size:
        codes, sizes = CFG.encode(values, CFG)
        base = scratch.block_scales.to(tl.pointer_type(sizes.dtype))
        at, wanted = _chunk(base, rows, M, start, CFG.format.block_size, CFG)
        tl.store(at, sizes, wanted)
    else:
        codes = CFG.encode(values, CFG)
    tl.store(target, codes, inside)


@triton.jit
def quantize_rows(
    x: tl.tensor,
    tensor_scale: tl.tensor,
    scratch: Tokens,
    index: tl.tensor,
    M: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    """Write the codes, scales and block scales of group number `index` of ROWS tokens."""
    rows = index * CFG.ROWS + tl.arange(0, CFG.ROWS)
    if CFG.format.per_tensor or CFG.format.block_size:  # No scale depends on the whole row.
        scale = tl.full([CFG.ROWS], 1, tl.float32)
        if tensor_scale is not None:
            scale *= tl.load(tensor_scale)
        for start in range(0, CFG.K, CFG.COLUMNS):
            values = _load(x, rows, M, start, CFG)
            _store(values, None if tensor_scale is None else scale, scratch, rows, M, start, CFG)
    elif CFG.COLUMNS >= CFG.K:  # The rows fit in registers and are read once.
        values = _load(x, rows, M, 0, CFG)
        scale = scale_for(tl.max(magnitude(values), 1), CFG)
        _store(values, scale, scratch, rows, M, 0, CFG)
    else:
        amax = tl.full([CFG.ROWS], 0, tl.int32)
        for start in range(0, CFG.K, CFG.COLUMNS):
            amax = tl.maximum(amax, tl.max(magnitude(_load(x, rows, M, start, CFG)), 1))
        scale = scale_for(amax, CFG)
        for start in range(0, CFG.K, CFG.COLUMNS):
            _store(_load(x, rows, M, start, CFG), scale, scratch, rows, M, start, CFG)
    tl.store(scratch.scales + rows, scale, rows < M)
