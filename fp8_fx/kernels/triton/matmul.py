"""One output tile: where it lies, its main loop, the sum over split K, and its store."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp8_fx.kernels.triton.counter_layout import TILE_COUNTERS
from fp8_fx.kernels.triton.epilogue import activate, halves, scale_and_bias
from fp8_fx.kernels.triton.handshake import finish_stores
from fp8_fx.kernels.triton.quantize import Tokens, address
from fp8_fx.kernels.triton.routing import Routing, route

TILES_AT = tl.constexpr(TILE_COUNTERS)
# Programs that run together cover this many token blocks, and so share weights in L2.
GROUP = tl.constexpr(16)


class Layers(NamedTuple):
    """The tuples have an item for each weight or output, as `fp8_linear` takes them."""

    codes: tl.tuple
    scales: tl.tuple
    block_scales: tl.tuple
    biases: tl.tuple
    outputs: tl.tuple
    Ns: tl.tuple
    residual: tl.tensor


class Position(NamedTuple):
    """Where a tile lies."""

    row: tl.tensor  # its first token
    end: tl.tensor  # of the tokens of its expert
    which: tl.tensor  # the number of its weight and output
    expert: tl.tensor
    N: tl.tensor


@triton.jit
def _pick(options: tl.tuple, which: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    chosen = options[0]
    for index in tl.static_range(1, COUNT):
        if which == index:
            chosen = options[index]
    return chosen


@triton.jit
def count_columns(Ns: tl.tuple, CFG: tl.constexpr) -> tl.tensor:
    """How many tiles lie side by side across all outputs."""
    count = 0
    for index in tl.static_range(len(Ns)):
        count += tl.cdiv(Ns[index], CFG.BLOCK_N)
    return count


@triton.jit
def locate(tile: tl.tensor, M: tl.tensor, Ns: tl.tuple, CFG: tl.constexpr) -> tl.tuple:
    """The tile's first token, its output, and its first channel in that output."""
    per_group = GROUP * count_columns(Ns, CFG)
    first = tile // per_group * GROUP
    height = tl.minimum(tl.cdiv(M, CFG.BLOCK_M) - first, GROUP)
    column = tile % per_group // height
    which = tl.full([], 0, tl.int32)
    for index in tl.static_range(len(Ns) - 1):
        count = tl.cdiv(Ns[index], CFG.BLOCK_N)
        beyond = (which == index) & (column >= count)
        column -= tl.where(beyond, count, 0)
        which += tl.where(beyond, 1, 0)
    return (first + tile % per_group % height) * CFG.BLOCK_M, which, column * CFG.BLOCK_N


@triton.jit
def _load(
    source: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    start: tl.tensor,
    ROWS: tl.constexpr,
    PACK: tl.constexpr,
    TMA: tl.constexpr,
    CFG: tl.constexpr,
) -> tl.tensor:
    """One step's tile of a matrix in which an element stands for PACK inputs."""
    if TMA:
        return source.load([first, start // PACK])
    else:
        rows = first + tl.arange(0, ROWS)
        WIDTH: tl.constexpr = (CFG.K + PACK - 1) // PACK
        STEP: tl.constexpr = (CFG.BLOCK_K + PACK - 1) // PACK
        REACH: tl.constexpr = (CFG.SPAN_K * CFG.SPLIT_K + PACK - 1) // PACK
        pointers, inside = address(source, rows, height, start // PACK, WIDTH, STEP, REACH)
        return tl.load(pointers, inside, 0.0)


@triton.jit
def _load_swizzled(
    scales: tl.tensor, first: tl.tensor, start: tl.tensor, ROWS: tl.constexpr, CFG: tl.constexpr
) -> tl.tensor:
    """One step's block scales, from pieces of 128 rows × 4 blocks that are 512 bytes each."""
    SPAN: tl.constexpr = 4 * CFG.format.block_size
    down = first // 128 + tl.arange(0, ROWS // 128)[:, None]
    across = tl.arange(0, CFG.BLOCK_K // SPAN * 512)[None, :]
    pieces = tl.load(scales + (down * (CFG.K // SPAN) + start // SPAN) * 512 + across)
    pieces = tl.reshape(pieces, [ROWS // 128, CFG.BLOCK_K // SPAN, 32, 4, 4])
    return tl.reshape(
        tl.permute(pieces, [0, 3, 2, 1, 4]), [ROWS, CFG.BLOCK_K // CFG.format.block_size]
    )


@triton.jit
def prefetch_weights(weights: tl.tuple, Ns: tl.tuple, M: tl.tensor, CFG: tl.constexpr) -> None:
    """Ask L2 for the start of this program's rows. That is safe even if they are being written."""
    work = tl.program_id(0)
    _, which, channel = locate(work // CFG.SPLIT_K, M, Ns, CFG)
    WIDTH: tl.constexpr = CFG.K // CFG.format.code.packing
    rows = tl.minimum(channel + tl.arange(0, CFG.BLOCK_N), _pick(Ns, which, len(Ns)) - 1)
    lines = work % CFG.SPLIT_K * (CFG.SPAN_K // CFG.format.code.packing) + tl.arange(0, 8) * 128
    offsets = rows[:, None].to(tl.int64) * WIDTH + tl.minimum(lines, WIDTH - 1)[None, :]
    PTX: tl.constexpr = "prefetch.global.L2 [$1]; // $0"
    at = _pick(weights, which, len(Ns)) + offsets
    tl.inline_asm_elementwise(PTX, "=r,l", [at], tl.int32, is_pure=False, pack=1)
    if CFG.gated:
        tl.inline_asm_elementwise(
            PTX, "=r,l", [weights[1] + offsets], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def _step(
    x: tl.tensor,  # a tile of the input
    x_scales: tl.tensor,  # its block scales
    weight: tl.tensor,  # where the codes are
    block_scales: tl.tensor,
    at: Position,
    channel: tl.tensor,
    start: tl.tensor,
    total: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    """Load one weight's tile, and add its product with the input's."""
    first, height = at.expert * at.N + channel, (at.expert + 1) * at.N
    SIZE: tl.constexpr = CFG.format.block_size
    codes = _load(weight, first, height, start, CFG.BLOCK_N, CFG.format.code.packing, CFG.tma, CFG)
    if not SIZE:
        scales = None
    elif CFG.swizzled:
        scales = _load_swizzled(block_scales, first, start, CFG.BLOCK_N, CFG)
    elif CFG.block_rows == 1:
        scales = _load(block_scales, first, height, start, CFG.BLOCK_N, SIZE, False, CFG)
    else:  # The tile lies in one block.
        row = at.expert * tl.cdiv(at.N, CFG.block_rows) + channel // CFG.block_rows
        scales = _load(block_scales, row, row + 1, start, 1, SIZE, False, CFG)
    return CFG.multiply(x, x_scales, codes, scales, total, CFG)


@triton.jit
def _store(
    totals: tl.tuple,  # the accumulator, and a gate's second one
    x_scale: tl.tensor,
    layers: Layers,
    owners: tl.tensor,
    at: Position,
    channel: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    biases, which = layers.biases, at.which
    N = _pick(layers.Ns, which, len(layers.Ns))
    rows = at.row + tl.arange(0, CFG.BLOCK_M)[:, None]
    columns = channel + tl.arange(0, totals[0].shape[1])
    if owners is not None:
        owners = tl.load(owners + rows, rows < at.end, 0)
    scale = _pick(layers.scales, which, len(layers.Ns)) + at.expert * N
    y = scale_and_bias(totals[0], x_scale, scale, biases, owners, which, columns, N, CFG)
    y = activate(y, CFG)
    if CFG.gated:
        scale = layers.scales[1] + at.expert * N
        y *= scale_and_bias(totals[1], x_scale, scale, biases, owners, which + 1, columns, N, CFG)
    offsets = rows.to(tl.int64) * N + columns[None, :]
    inside = (rows < at.end) & (columns[None, :] < N)
    if layers.residual is not None:
        y += tl.load(layers.residual + offsets, inside, 0.0).to(tl.float32)
    output = _pick(layers.outputs, which, len(layers.Ns))
    if CFG.tma_store:
        output.store([at.row, channel], y.to(output.dtype))
    else:
        tl.store(output + offsets, y.to(output.dtype.element_ty), inside)


@triton.jit
def multiply_tile(
    work: tl.tensor,  # the number of a tile and a part of K
    tokens: Tokens,
    layers: Layers,
    routing: Routing,
    counters: tl.tensor,
    partials: tl.tensor,
    padded_M: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = CFG.BLOCK_M
    BLOCK_N: tl.constexpr = CFG.BLOCK_N
    BLOCK_SIZE: tl.constexpr = CFG.format.block_size
    OUTPUTS: tl.constexpr = len(layers.Ns)
    tile = work // CFG.SPLIT_K
    row, which, channel = locate(tile, padded_M, layers.Ns, CFG)
    expert, end = 0, routing.M
    if CFG.experts:
        expert, row, end = route(row, routing, CFG)
    codes = _pick(layers.codes, which, OUTPUTS)
    at = Position(row, end, which, expert, _pick(layers.Ns, which, OUTPUTS))
    block_scales = _pick(layers.block_scales, which, OUTPUTS) if BLOCK_SIZE else None

    SUM: tl.constexpr = tl.int32 if CFG.integer else tl.float32
    total = tl.full([BLOCK_N, BLOCK_M] if CFG.swap else [BLOCK_M, BLOCK_N], 0, SUM)
    up = total
    for offset in tl.range(0, CFG.SPAN_K, CFG.BLOCK_K, num_stages=CFG.scale_stages):
        start = work % CFG.SPLIT_K * CFG.SPAN_K + offset
        x = _load(tokens.codes, row, end, start, BLOCK_M, CFG.x_packing, CFG.tma, CFG)
        scales = None
        if CFG.transposes_scales:
            mine = row + tl.arange(0, BLOCK_M)
            first = tokens.block_scales + (start // BLOCK_SIZE).to(tl.int64) * routing.M
            scales = tl.load(first + mine, mine < tl.where(start < CFG.K, end, 0), 0.0)[:, None]
        elif CFG.swizzled:
            scales = _load_swizzled(tokens.block_scales, row, start, BLOCK_M, CFG)
        elif tokens.block_scales is not None:
            scales = _load(tokens.block_scales, row, end, start, BLOCK_M, BLOCK_SIZE, False, CFG)
        total = _step(x, scales, codes, block_scales, at, channel, start, total, CFG)
        if CFG.gated:
            if CFG.format.is_microscaled and not CFG.dequantizes:
                # Triton 3.6 fails on sm_100 if two MMAs share scales, so spell the load anew.
                last = tl.minimum(end, row + BLOCK_M)
                scales = _load(
                    tokens.block_scales, row, last, start, BLOCK_M, BLOCK_SIZE, False, CFG
                )
            up = _step(
                x, scales, layers.codes[1], layers.block_scales[1], at, channel, start, up, CFG
            )
    if CFG.integer:
        total, up = total.to(tl.float32), up.to(tl.float32)
    if CFG.swap:
        total, up = total.T, up.T

    rows = row + tl.arange(0, BLOCK_M)
    if tokens.scales is None:
        x_scale = tl.full([BLOCK_M], 1, tl.float32)
    else:
        x_scale = tl.load(tokens.scales + rows, rows < end, 0.0)

    if CFG.SPLIT_K > 1:
        # The last part to arrive adds all parts in a fixed order, so results are repeatable.
        cells = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        real = rows[:, None] < routing.M
        tl.store(partials + work * (BLOCK_M * BLOCK_N) + cells, total, real)
        finish_stores(CFG)
        if tl.atomic_add(counters + TILES_AT + tile, 1, sem="acq_rel") == CFG.SPLIT_K - 1:
            tl.store(counters + TILES_AT + tile, 0)
            whole = tl.full([BLOCK_M, BLOCK_N], 0, tl.float32)
            for part in tl.static_range(tl.constexpr(CFG.SPLIT_K)):
                source = partials + (tile * CFG.SPLIT_K + part) * (BLOCK_M * BLOCK_N)
                whole += tl.load(source + cells, real, 0.0, cache_modifier=".cg")
            _store((whole, up), x_scale, layers, routing.owners, at, channel, CFG)
    elif CFG.store_halves:  # Half the staging buffer leaves room for one more pipeline stage.
        left, right = halves(total)
        left_up, right_up = halves(up)
        middle = channel + BLOCK_N // 2
        _store((left, left_up), x_scale, layers, routing.owners, at, channel, CFG)
        _store((right, right_up), x_scale, layers, routing.owners, at, middle, CFG)
    else:
        _store((total, up), x_scale, layers, routing.owners, at, channel, CFG)
