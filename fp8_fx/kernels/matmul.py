"""One output tile: where it lies, its main loop, the sum over split K, and its store."""

import triton
import triton.language as tl

from fp8_fx.kernels.counters import TILES
from fp8_fx.kernels.epilogue import activate, halves, scale_and_bias
from fp8_fx.kernels.quantize import address
from fp8_fx.kernels.routing import route
from fp8_fx.kernels.steps import blockwise_step, nvfp4_step, plain_step

TILES_AT = tl.constexpr(TILES)
# Programs that run together cover this many token blocks, and so share weights in L2.
GROUP = tl.constexpr(16)


@triton.jit
def _pick(options: tl.tuple, which: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    chosen = options[0]
    for index in tl.static_range(1, COUNT):
        if which == index:
            chosen = options[index]
    return chosen


@triton.jit
def count_columns(widths: tl.tuple, B: tl.constexpr) -> tl.tensor:
    """How many tiles lie side by side across all outputs."""
    count = 0
    for index in tl.static_range(len(widths)):
        count += tl.cdiv(widths[index], B.channels)
    return count


@triton.jit
def _locate(tile: tl.tensor, tokens: tl.tensor, widths: tl.tuple, B: tl.constexpr) -> tl.tuple:
    """The tile's first token, its output, and its first channel in that output."""
    per_group = GROUP * count_columns(widths, B)
    first = tile // per_group * GROUP
    height = tl.minimum(tl.cdiv(tokens, B.tokens) - first, GROUP)
    column = tile % per_group // height
    which = tl.full([], 0, tl.int32)
    for index in tl.static_range(len(widths) - 1):
        count = tl.cdiv(widths[index], B.channels)
        beyond = (which == index) & (column >= count)
        column -= tl.where(beyond, count, 0)
        which += tl.where(beyond, 1, 0)
    return (first + tile % per_group % height) * B.tokens, which, column * B.channels


@triton.jit
def _load(
    source: tl.tensor, first: tl.tensor, height: tl.tensor, start: tl.tensor, ROWS: tl.constexpr,
    PACK: tl.constexpr, TMA: tl.constexpr, B: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One step's tile of a matrix in which an element stands for PACK inputs."""
    if TMA:
        return source.load([first, start // PACK])
    else:
        rows = first + tl.arange(0, ROWS)
        DEPTH: tl.constexpr = (B.depth + PACK - 1) // PACK
        STEP: tl.constexpr = (B.step + PACK - 1) // PACK
        REACH: tl.constexpr = (B.span * B.split_k + PACK - 1) // PACK
        pointers, inside = address(source, rows, height, start // PACK, DEPTH, STEP, REACH)
        return tl.load(pointers, inside, 0.0)


@triton.jit
def _step(
    x: tl.tensor, x_blocks: tl.tensor, weight: tl.tensor, blocks: tl.tensor, place: tl.tuple,
    start: tl.tensor, total: tl.tensor, B: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load one weight's tile, and add its product with the tile `x`."""
    expert, channel, width = place
    first, height = expert * width + channel, (expert + 1) * width
    codes = _load(weight, first, height, start, B.channels, 8 // B.bits, B.tma, B)
    if not B.block:
        return plain_step(x, codes, total, B)
    elif B.bits == 4:
        sizes = _load(blocks, first, height, start, B.channels, B.block, False, B)
        return nvfp4_step(x, x_blocks, codes, sizes, total, B)
    elif B.block_rows == 1:
        sizes = _load(blocks, first, height, start, B.channels, B.block, False, B)
        return blockwise_step(x, x_blocks, codes, sizes, total, B)
    else:  # The tile lies in one block.
        row = expert * tl.cdiv(width, B.block_rows) + channel // B.block_rows
        sizes = _load(blocks, row, row + 1, start, 1, B.block, False, B)
        return blockwise_step(x, x_blocks, codes, sizes, total, B)


@triton.jit
def _store(
    total: tl.tensor, up: tl.tensor, x_scale: tl.tensor, layers: tl.tuple, residual: tl.tensor,
    owners: tl.tensor, where: tl.tuple, channel: tl.tensor, B: tl.constexpr,
) -> None:  # fmt: skip
    _, scales, _, biases, outputs, widths = layers
    row, end, which, expert = where
    width = _pick(widths, which, len(widths))
    rows = row + tl.arange(0, B.tokens)[:, None]
    columns = channel + tl.arange(0, total.shape[1])
    if owners is not None:
        owners = tl.load(owners + rows, rows < end, 0)
    scale = _pick(scales, which, len(widths)) + expert * width
    y = activate(scale_and_bias(total, x_scale, scale, biases, owners, which, columns, width, B), B)
    if B.gated:
        scale = scales[1] + expert * width
        y *= scale_and_bias(up, x_scale, scale, biases, owners, which + 1, columns, width, B)
    offsets = rows.to(tl.int64) * width + columns[None, :]
    inside = (rows < end) & (columns[None, :] < width)
    if residual is not None:
        y += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    output = _pick(outputs, which, len(widths))
    if B.tma_store:
        output.store([row, channel], y.to(output.dtype))
    else:
        tl.store(output + offsets, y.to(output.dtype.element_ty), inside)


@triton.jit
def multiply_tile(
    work: tl.tensor, inputs: tl.tuple, layers: tl.tuple, routes: tl.tuple, residual: tl.tensor,
    counters: tl.tensor, partials: tl.tensor, tokens: tl.tensor, padded: tl.tensor, B: tl.constexpr,
) -> None:  # fmt: skip
    x, x_scales, x_blocks = inputs
    weights, _, blocks, _, _, widths = layers
    tile = work // B.split_k
    row, which, channel = _locate(tile, padded, widths, B)
    expert, end = 0, tokens
    if B.experts:
        expert, row, end = route(row, routes, tokens, B)
    weight = _pick(weights, which, len(widths))
    place = (expert, channel, _pick(widths, which, len(widths)))
    sizes = _pick(blocks, which, len(widths)) if B.block else None

    total = tl.full([B.channels, B.tokens] if B.swap else [B.tokens, B.channels], 0, tl.float32)
    up = total
    for offset in range(0, B.span, B.step):
        start = work % B.split_k * B.span + offset
        values = _load(x, row, end, start, B.tokens, B.x_pack, B.tma, B)
        x_sizes = None
        if x_blocks is not None:
            x_sizes = _load(x_blocks, row, end, start, B.tokens, B.block, False, B)
        total = _step(values, x_sizes, weight, sizes, place, start, total, B)
        if B.gated:
            if x_blocks is not None and B.bits == 4 and not B.decodes:
                # Triton 3.6 fails on sm_100 if two MMAs share scales, so spell the load anew.
                last = tl.minimum(end, row + B.tokens)
                x_sizes = _load(x_blocks, row, last, start, B.tokens, B.block, False, B)
            up = _step(values, x_sizes, weights[1], blocks[1], place, start, up, B)
    if B.swap:
        total, up = total.T, up.T

    rows = row + tl.arange(0, B.tokens)
    if x_scales is None:
        x_scale = tl.full([B.tokens], 1, tl.float32)
    else:
        x_scale = tl.load(x_scales + rows, rows < end, 0.0)

    owners, where = routes[1], (row, end, which, expert)
    if B.split_k > 1:
        # The last part to arrive adds all parts in a fixed order, so results are repeatable.
        SIZE: tl.constexpr = B.tokens * B.channels
        cells = tl.arange(0, B.tokens)[:, None] * B.channels + tl.arange(0, B.channels)[None, :]
        real = rows[:, None] < tokens
        tl.store(partials + work * SIZE + cells, total, real)
        tl.debug_barrier()
        if tl.atomic_add(counters + TILES_AT + tile, 1, sem="acq_rel") == B.split_k - 1:
            tl.store(counters + TILES_AT + tile, 0)
            whole = tl.full([B.tokens, B.channels], 0, tl.float32)
            for part in tl.static_range(tl.constexpr(B.split_k)):
                at = partials + (tile * B.split_k + part) * SIZE
                whole += tl.load(at + cells, real, 0.0, cache_modifier=".cg")
            _store(whole, up, x_scale, layers, residual, owners, where, channel, B)
    elif B.store_halves:  # Half the staging buffer leaves room for one more pipeline stage.
        left, right = halves(total)
        left_up, right_up = halves(up)
        middle = channel + B.channels // 2
        _store(left, left_up, x_scale, layers, residual, owners, where, channel, B)
        _store(right, right_up, x_scale, layers, residual, owners, where, middle, B)
    else:
        _store(total, up, x_scale, layers, residual, owners, where, channel, B)
