"""Quantize a few tokens. The format's own `encode` makes the codes."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8_fx.kernels.triton.formats.fp8 import FLOAT32_MAX, magnitude, scale_for
from fp8_fx.kernels.triton.formats.int8 import rotate_and_shrink
from fp8_fx.kernels.triton.routing import Routing, expert_of


class Source(NamedTuple):
    """An input that is still to be quantized, as `fp8_quantize` takes it."""

    x: tl.tensor
    tensor_scale: tl.tensor
    norm_weight: tl.tensor
    norm_bias: tl.tensor
    sample_M: tl.tensor
    routing: Routing


class Tokens(NamedTuple):
    """Pointers to a quantized input."""

    codes: tl.tensor
    scales: tl.tensor
    block_scales: tl.tensor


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
def chunk(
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
def _moments(x: tl.tensor, rows: tl.tensor, M: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    """Each row's mean, or zero for RMSNorm, and the factor that normalizes it."""
    K = tl.full([CFG.ROWS, 1], CFG.K, tl.float32)
    mean = tl.full([CFG.ROWS, 1], 0, tl.float32)
    squares = tl.full([CFG.ROWS, 1], 0, tl.float32)
    if CFG.norm.centered:
        for start in range(0, CFG.K, CFG.COLUMNS):
            at, inside = chunk(x, rows, M, start, 1, CFG)
            mean += tl.sum(tl.load(at, inside, 0.0).to(tl.float32), 1)[:, None]
        mean = tl.div_rn(mean, K)
    for start in range(0, CFG.K, CFG.COLUMNS):
        at, inside = chunk(x, rows, M, start, 1, CFG)
        values = tl.where(inside, tl.load(at, inside, 0.0).to(tl.float32) - mean, 0.0)
        squares += tl.sum(values * values, 1)[:, None]
    return mean, tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(squares, K) + CFG.norm.eps))


@triton.jit
def _load(
    source: Source,
    moments: tl.tuple,
    rows: tl.tensor,
    M: tl.tensor,
    start: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    """A chunk of the input, after any norm and any rotation."""
    at, inside = chunk(source.x, rows, M, start, 1, CFG)
    values = tl.load(at, inside, 0.0)
    if CFG.norm is not None:
        values = (values.to(tl.float32) - moments[0]) * moments[1]
        if CFG.norm.batched:
            samples = tl.minimum(rows, M - 1) // source.sample_M
        else:
            samples = tl.full([1], 0, tl.int32)
        if source.norm_weight is not None:
            at, wanted = chunk(source.norm_weight, samples, M, start, 1, CFG)
            values *= tl.load(at, wanted, 0.0).to(tl.float32) + CFG.norm.offset
        if source.norm_bias is not None:
            at, wanted = chunk(source.norm_bias, samples, M, start, 1, CFG)
            values += tl.load(at, wanted, 0.0).to(tl.float32)
        values = tl.where(inside, values, 0.0)
    if CFG.rotation > 1:
        values = rotate_and_shrink(values.to(tl.float32), CFG.rotation)
    return values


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
    if CFG.stores_values:
        target, inside = chunk(scratch.codes, rows, M, start, 1, CFG)
    else:
        bytes = scratch.codes.to(tl.pointer_type(tl.uint8))
        target, inside = chunk(bytes, rows, M, start, CFG.format.code.packing, CFG)
    values = values.to(tl.float32)
    if scale is not None:
        scaled = values * tl.div_rn(1.0, scale)[:, None]
        if CFG.format.per_tensor:  # Infinity must spoil its row, not saturate.
            scaled = tl.where(tl.abs(values) <= FLOAT32_MAX, scaled, float("nan"))
        values = scaled
    if CFG.format.block_size:
        codes, sizes = CFG.encode(values, CFG)
        if CFG.stores_values:
            codes = CFG.decode(codes, sizes, CFG).to(target.dtype.element_ty)
        else:
            base = scratch.block_scales.to(tl.pointer_type(sizes.dtype))
            at, wanted = chunk(base, rows, M, start, CFG.format.block_size, CFG)
            if CFG.transposes_scales:
                blocks = start // CFG.format.block_size + tl.arange(0, sizes.shape[1])
                at = base + blocks[None, :].to(tl.int64) * M + rows[:, None]
            tl.store(at, sizes, wanted)
    else:
        codes = CFG.encode(values, CFG)
    tl.store(target, codes, inside)


@triton.jit
def quantize_rows(
    source: Source, scratch: Tokens, index: tl.tensor, M: tl.tensor, CFG: tl.constexpr
) -> None:
    """Write the codes, scales and block scales of group number `index` of ROWS tokens."""
    rows = index * CFG.ROWS + tl.arange(0, CFG.ROWS)
    moments = None if CFG.norm is None else _moments(source.x, rows, M, CFG)
    if CFG.format.per_tensor or CFG.format.block_size:  # No scale depends on the whole row.
        scale = tl.full([CFG.ROWS], 1, tl.float32)
        if CFG.scale_by_expert:
            scale *= tl.load(source.tensor_scale + expert_of(rows, source.routing, CFG))
        elif CFG.format.per_tensor:
            scale *= tl.load(source.tensor_scale)
        for start in range(0, CFG.K, CFG.COLUMNS):
            values = _load(source, moments, rows, M, start, CFG)
            _store(values, scale if CFG.format.per_tensor else None, scratch, rows, M, start, CFG)
    elif CFG.COLUMNS >= CFG.K:  # The rows fit in registers and are read once.
        values = _load(source, moments, rows, M, 0, CFG)
        scale = scale_for(tl.max(magnitude(values), 1), CFG)
        _store(values, scale, scratch, rows, M, 0, CFG)
    else:
        amax = tl.full([CFG.ROWS], 0, tl.int32)
        for start in range(0, CFG.K, CFG.COLUMNS):
            sizes = magnitude(_load(source, moments, rows, M, start, CFG))
            amax = tl.maximum(amax, tl.max(sizes, 1))
        scale = scale_for(amax, CFG)
        for start in range(0, CFG.K, CFG.COLUMNS):
            _store(_load(source, moments, rows, M, start, CFG), scale, scratch, rows, M, start, CFG)
    if CFG.integer:  # No code is NaN, so the scale must spoil a bad row.
        scale = tl.where(scale <= FLOAT32_MAX, scale * CFG.shrink, float("nan"))
    tl.store(scratch.scales + rows, scale, rows < M)
