"""Which tiles to try for a problem: a table for each architecture, and one check of resources."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from fp8_fx.formats.format import FLOAT32, ceil_div, next_power_of_two
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.problem import LARGEST_BUCKET, Problem

FEW_TOKENS = 64


@dataclass(frozen=True)
class Tile:
    BLOCK_M: int
    BLOCK_N: int  # of one weight; a gated tile holds two
    BLOCK_K: int
    num_warps: int
    num_stages: int
    swap: bool = False  # The weight is the left operand, which needs 16 rows for each warp.
    split_k: int = 1
    tma: bool = False
    persistent: bool = False
    private_input: bool = False  # Each program quantizes the only token for itself.
    lazy_input: bool = False  # A tile starts as soon as its own tokens are quantized.
    prefetch: bool = False  # Weights start on their way into L2 while the previous kernel drains.
    swizzled: bool = False  # Block scales are first rearranged for tensor memory.
    half_registers: bool = False  # With 128 a thread, two programs of 8 warps share a processor.

    def __post_init__(self) -> None:
        if self.lazy_input and self.split_k > 1:
            raise ValueError("A tile cannot have both lazy_input and split K.")

    def __str__(self) -> str:
        switches = [name for name, value in vars(self).items() if value is True]
        shape = f"{self.BLOCK_M}×{self.BLOCK_N}×{self.BLOCK_K}"
        sizes = f"warps={self.num_warps} stages={self.num_stages} split_k={self.split_k}"
        return " ".join([shape, sizes, *switches])


class Tiles(NamedTuple):
    """The tiles of one kind of main loop. `_fit` adapts them to a problem."""

    # Up to 64 tokens, which set BLOCK_M. Reading the weight is the limit.
    few: Tile
    # For more. Each has the relative time of one tile, by which the three best are ranked. Those
    # with a time of 0 come first, and four are tried at most.
    many: Mapping[Tile, float]
    # For up to 16 tokens and microscaled weights, in place of `few`.
    unpacking: Tile | None = None
    # Whether to try half of `few`'s rows, where its programs would leave processors idle.
    narrows: bool = False


_FEW = Tile(FEW_TOKENS, 64, 256, 4, 5, swap=True)
_FEW_SHORT = replace(_FEW, BLOCK_K=128)
# A step of blockwise cannot be longer than a block, so it has more of them in flight.
_FEW_BLOCKWISE = replace(_FEW_SHORT, num_stages=8)
# These times were measured on an H100.
_WIDE = {
    Tile(64, 64, 256, 4, 6): 5.6,
    Tile(128, 64, 256, 4, 6): 8.3,
    Tile(128, 128, 128, 8, 6): 13.0,
    Tile(128, 256, 128, 8, 6): 23.0,
}
# For loops with a second accumulator, or with operands in registers.
_NARROW = {Tile(64, 64, 128, 8, 6): 5.6, Tile(128, 64, 128, 8, 6): 8.3}
_MEDIUM = _NARROW | {Tile(128, 128, 128, 8, 6): 13.0}
# Weights are dequantized in registers, where only the left operand may be.
# The smaller tiles fill the GPU where a few hundred tokens would leave half of it idle.
_DEQUANTIZED = Tiles(
    _FEW_SHORT,
    {
        Tile(128, 128, 64, 8, 4, swap=True): 0,
        Tile(64, 128, 64, 4, 4, swap=True): 0,
        Tile(128, 128, 64, 8, 4, swap=True, split_k=2): 0,
    },
)

_FROM_REGISTERS = {
    "codes": Tiles(_FEW, _MEDIUM),
    "precise": Tiles(_FEW, _MEDIUM),
    "integer": Tiles(_FEW, _MEDIUM),
    "blockwise": Tiles(_FEW_BLOCKWISE, _NARROW),
    # Block-scaled MMAs need 128 rows on sm_100.
    "microscaled": Tiles(
        Tile(FEW_TOKENS, 128, 256, 8, 5, swap=True), {Tile(128, 128, 256, 8, 4): 0}
    ),
    "dequantized": _DEQUANTIZED,
}
_FROM_SHARED_MEMORY = _FROM_REGISTERS | {
    "codes": Tiles(_FEW, _WIDE),
    "blockwise": Tiles(_FEW_BLOCKWISE, _MEDIUM),
}
_SM_80 = _FROM_REGISTERS | {
    # With smaller tiles, shared memory is the limit. This one may spill, so its time, which is a
    # guess, keeps it from being the default.
    "integer": Tiles(_FEW, _MEDIUM | {Tile(128, 256, 64, 8, 4): 26.5}, narrows=True),
    "dequantized": _DEQUANTIZED._replace(narrows=True),
}
_PAIRED = Tile(128, 128, 128, 8, 3)
_SM_90 = _FROM_SHARED_MEMORY | {
    # Each step of these two waits for its product. Two small programs fill each other's gaps.
    "blockwise": Tiles(_FEW_BLOCKWISE, {Tile(64, 128, 128, 4, 4): 0} | _MEDIUM),
    "integer": Tiles(_FEW, _MEDIUM | {_PAIRED: 0, replace(_PAIRED, half_registers=True): 0}),
    "dequantized": Tiles(
        _FEW_SHORT,
        # The tallest tile decodes each weight for twice as many tokens.
        {**_DEQUANTIZED.many, Tile(256, 128, 64, 8, 4, swap=True): 0},
        # Two warps multiply from registers, so no step waits for its product.
        unpacking=Tile(16, 64, 256, 2, 5, swap=True),
    ),
}
TILES = {
    **dict.fromkeys(("sm_75", "sm_86", "sm_89", "sm_120", "gfx942", "gfx950"), _FROM_REGISTERS),
    "sm_80": _SM_80,
    "sm_90": _SM_90,
    "sm_100": _FROM_SHARED_MEMORY,
}


def main_loop(problem: Problem, gpu: GPU) -> str:
    """What a step along K does, which decides the tiles."""
    format = problem.format
    if problem.weight_only or format.tensor_cores not in gpu.architecture.tensor_cores:
        return "dequantized"  # It turns codes into 16-bit values, and multiplies those.
    if format.is_microscaled:
        return "microscaled"  # Tensor cores apply the block scales.
    if format.block_size:
        return "blockwise"  # It scales its product, and adds that to a second accumulator.
    if format.code.is_integer:
        return "integer"  # It sums in int32, and Triton waits for each step's product.
    return "codes" if problem.setting.fast_accum else "precise"


def count_tiles(M: int, Ns: tuple[int, ...], tile: Tile) -> int:
    return ceil_div(M, tile.BLOCK_M) * sum(ceil_div(N, tile.BLOCK_N) for N in Ns)


def candidate_tiles(problem: Problem, gpu: GPU) -> list[Tile]:
    """Tiles worth timing. The first is the default."""
    if problem.experts:
        return list(dict.fromkeys(_expert_tiles(problem, gpu)))
    table = TILES[gpu.family][main_loop(problem, gpu)]
    if problem.M > FEW_TOKENS and not _multiplies_fp32(problem):
        tiles = _many_token_tiles(table.many, problem, gpu)
    elif table.unpacking and _unpacks_for_few_tokens(problem):
        # Two warps fill a processor only with split K, so the tile without it is not tried.
        tiles = _few_token_tiles(table.unpacking, problem, gpu)[:2]
    else:
        tiles = _few_token_tiles(table.few, problem, gpu)
        if table.narrows:
            tiles = _with_narrow_tile(tiles, problem, gpu)
    tiles = [_fit(tile, problem, gpu) for tile in tiles]
    return list(dict.fromkeys([*tiles, *_variations(tiles[0], problem, gpu)]))


def _unpacks_for_few_tokens(problem: Problem) -> bool:
    """Two warps lack the registers for a gated tile's two weights, or for fp32."""
    needs_registers = problem.gated or _multiplies_fp32(problem)
    return problem.format.is_microscaled and problem.M <= 16 and not needs_registers


def _with_narrow_tile(tiles: list[Tile], problem: Problem, gpu: GPU) -> list[Tile]:
    """Offer a tile of 32 rows in place of the last one, so that there are no more to build."""
    default, *others = dict.fromkeys(_fit(tile, problem, gpu) for tile in tiles)
    programs = count_tiles(problem.M, problem.output_Ns, default) * default.split_k
    if not others or problem.M > 16 or programs > 0.75 * gpu.processors:
        return tiles
    narrow = replace(default, BLOCK_N=32, num_warps=2, split_k=1, private_input=False)
    return [default, *others[:-1], narrow]


def _variations(tile: Tile, problem: Problem, gpu: GPU) -> Iterator[Tile]:
    """Of the default tile. No GPU has timed these, so each runs only where the tuner prefers it."""
    if gpu.architecture.dependent_launch and problem.M <= FEW_TOKENS and not tile.tma:
        yield replace(tile, prefetch=True)
    if problem.M > 2 * FEW_TOKENS and problem.quantizes and tile.split_k == 1:
        yield replace(tile, lazy_input=True)
    swizzles = gpu.architecture.tensor_memory and main_loop(problem, gpu) == "microscaled"
    fills_pieces = problem.K % 256 == 0 and not any(N % 16 for N in problem.Ns)
    if swizzles and fills_pieces and problem.M > FEW_TOKENS and not problem.gated:
        for BLOCK_N in (128, 256):
            yield _fit(replace(tile, BLOCK_N=BLOCK_N, swizzled=True), problem, gpu)


def _expert_tiles(problem: Problem, gpu: GPU) -> list[Tile]:
    """Those of one matrix that is as wide as all the experts that a batch may reach."""
    # Loads are uneven, and a second tile of tokens would read the expert's weight again.
    M = 2 * problem.M if problem.M <= FEW_TOKENS else problem.M
    reached = problem.experts if problem.grouped else min(problem.experts, 8)
    Ns = tuple(N * reached for N in problem.Ns)
    tiles = candidate_tiles(replace(problem, M=M, Ns=Ns, experts=0), gpu)
    if any(problem.biases):  # Each token looks up its own, which needs the widest tile's registers.
        tiles = [
            tile for tile in tiles if tile.BLOCK_N * _weights_per_tile(problem) <= 128
        ] or tiles
    tiles = [tile for tile in tiles if not (tile.prefetch or tile.lazy_input or tile.swizzled)]
    # Tokens without an order have a tile each, which one program for each serves best.
    return [
        replace(tile, split_k=1, persistent=tile.persistent and problem.grouped) for tile in tiles
    ]


def _many_token_tiles(times: Mapping[Tile, float], problem: Problem, gpu: GPU) -> list[Tile]:
    """Rank tiles by how many waves of them are needed, times the time for one."""
    # The addresses of single-element loads and stores take the registers of the widest tiles.
    widest = max(tile.BLOCK_N for tile in times)
    narrower = {tile: time for tile, time in times.items() if widest > tile.BLOCK_N}
    if any(size % 16 for size in (problem.K, *problem.Ns)) and narrower:
        times = narrower
    always: list[Tile] = []
    ranked = []
    for tile, time in times.items():
        tile = replace(tile, BLOCK_N=tile.BLOCK_N // _weights_per_tile(problem), tma=True)
        waves = math.ceil(count_tiles(problem.M, problem.output_Ns, tile) / gpu.processors)
        if time:
            ranked.append((waves * time, replace(tile, persistent=waves > 1)))
        elif not always or _may_beat(always[0], tile, problem, gpu):
            always.append(tile)
    ranked.sort(key=lambda pair: pair[0])
    return (always + [tile for _, tile in ranked[:3]])[:4]


def _may_beat(default: Tile, tile: Tile, problem: Problem, gpu: GPU) -> bool:
    """Shorter tiles and split K help to fill the GPU. Taller tiles need it to be full."""
    if tile.split_k > 1:
        return tile.split_k <= _most_parts(tile, problem, gpu)
    is_full = count_tiles(problem.M, problem.output_Ns, default) >= 2 * gpu.processors
    return tile.BLOCK_M >= default.BLOCK_M if is_full else tile.BLOCK_M <= default.BLOCK_M


def _most_parts(tile: Tile, problem: Problem, gpu: GPU) -> int:
    """Into how many parts K may be split. Each tile needs a counter, so M must have a bound."""
    if problem.gated or problem.M >= LARGEST_BUCKET:
        return 1
    programs = gpu.processors * ceil_div(4, tile.num_warps)  # A processor runs four warps at once.
    return min(programs // count_tiles(problem.M, problem.output_Ns, tile), problem.K // 1024)


def _few_token_tiles(tile: Tile, problem: Problem, gpu: GPU) -> list[Tile]:
    """Every processor should have many loads in flight."""
    loop, format = main_loop(problem, gpu), problem.format
    # Products of fp32 run without tensor cores, and a block's has a second accumulator.
    if _multiplies_fp32(problem) and format.block_size:
        tile = replace(tile, BLOCK_M=32, num_warps=8, num_stages=3)
    tile = replace(tile, BLOCK_M=min(max(problem.M, 16), tile.BLOCK_M))
    tile_count = count_tiles(problem.M, problem.output_Ns, tile)
    splits = [split for split in (8, 4, 2) if split <= _most_parts(tile, problem, gpu)]
    if loop == "microscaled":
        return [replace(tile, split_k=split) for split in (*splits[:1], 1)]

    # A second wave would leave most processors idle, so the programs share them instead.
    room = gpu.shared_memory // math.ceil(tile_count / gpu.processors)
    stage_bytes = _bytes_per_input(tile, problem, gpu)
    likes_long_steps = tile.BLOCK_K > 128 or (format.code.packing > 1 and tile.BLOCK_M == 16)
    BLOCK_K = 256 if likes_long_steps and 4 * 256 * stage_bytes <= room else 128
    # Adding up the parts of split K costs about a microsecond, which only a long K repays.
    repaid = [
        parts for parts in splits if loop == "dequantized" or problem.K - problem.K // parts > 2048
    ]
    one_token = not problem.weight_only and problem.M == 1
    tile = replace(
        tile,
        BLOCK_K=BLOCK_K,
        num_stages=int(min(max(room // (BLOCK_K * stage_bytes), 3), tile.num_stages)),
        tma=tile.BLOCK_M == FEW_TOKENS,
        split_k=max(repaid, default=1),
        private_input=one_token and tile_count <= gpu.processors,
    )
    if tile.BLOCK_M == FEW_TOKENS:  # Two kinds of loop run short of registers at this height.
        shorter = BLOCK_K if gpu.architecture.async_mma else 64
        if problem.gated and format.block_size:
            tile = replace(tile, num_warps=8, BLOCK_K=shorter)
        elif loop == "dequantized" and format.code.is_integer:
            tile = replace(tile, BLOCK_K=shorter)
    longer = replace(tile, BLOCK_K=256, num_stages=5 if tile.BLOCK_M < FEW_TOKENS else 3)
    return [
        tile,
        replace(tile, private_input=one_token and not tile.private_input),
        replace(tile, split_k=1 if repaid else max(splits, default=1)),
        longer if tile.BLOCK_K < 256 else tile,
    ]


def _fit(tile: Tile, problem: Problem, gpu: GPU) -> Tile:
    """Drop what the GPU or the shape cannot do, and stay within registers and shared memory."""
    format, loop = problem.format, main_loop(problem, gpu)
    if format.is_microscaled and problem.M > FEW_TOKENS:
        if loop == "microscaled" and any(N % 16 for N in problem.Ns):
            tile = replace(tile, BLOCK_N=64)
        if loop == "microscaled" and problem.gated and gpu.family == "sm_120":
            tile = replace(tile, BLOCK_N=32 * format.code.packing)  # Eight-bit codes would spill.
        if loop == "dequantized" and problem.gated and not gpu.architecture.async_mma:
            tile = replace(tile, BLOCK_M=min(tile.BLOCK_M, 64))  # The input is in registers too.
    if loop == "blockwise" and problem.gated and not gpu.capability:  # four accumulators
        tile = replace(tile, BLOCK_M=min(tile.BLOCK_M, 64))
    aligned = problem.K // format.code.packing % 16 == 0
    tma = tile.tma and gpu.architecture.async_mma and aligned
    BLOCK_K = min(tile.BLOCK_K, max(next_power_of_two(problem.K), 32))
    if not aligned or _multiplies_fp32(problem):  # Such tiles pass through registers.
        BLOCK_K = min(BLOCK_K, 32)
    if format.block_scale == FLOAT32:  # A step has one block scale.
        BLOCK_K = min(BLOCK_K, format.block_size)
    shortest = 128 if loop == "microscaled" else 32  # Those MMAs take four block scales at a time.
    BLOCK_K = max(BLOCK_K, shortest)

    # A persistent program stages its output while the next tile's loads are in flight.
    staging = tile.BLOCK_M * min(tile.BLOCK_N, 128) * problem.dtype.itemsize
    room = gpu.shared_memory - 1024 - (staging if tile.persistent and tma else 0)
    stage_bytes = _bytes_per_input(tile, problem, gpu)
    while 3 * BLOCK_K * stage_bytes > room and shortest < BLOCK_K:
        BLOCK_K //= 2
    num_stages = min(tile.num_stages, int(room / (BLOCK_K * stage_bytes))) if gpu.capability else 2
    persistent = tile.persistent and tma
    return replace(tile, BLOCK_K=BLOCK_K, num_stages=num_stages, tma=tma, persistent=persistent)


def _weights_per_tile(problem: Problem) -> int:
    return 2 if problem.gated else 1


def _multiplies_fp32(problem: Problem) -> bool:
    return problem.weight_only and problem.input_dtype.itemsize == 4


def stores_values(problem: Problem, gpu: GPU) -> bool:
    """Whether the quantizer writes 16-bit values, which spares each tile dequantizing its codes."""
    return problem.quantizes and main_loop(problem, gpu) == "dequantized"


def _bytes_per_input(tile: Tile, problem: Problem, gpu: GPU) -> float:
    """Shared memory for one element of K, in one pipeline stage."""
    format = problem.format
    # Microscaled block scales are staged twice.
    scale_bytes = 2 / format.block_size if format.is_microscaled else 0
    weight_bytes = input_bytes = 1 / format.code.packing + scale_bytes
    if problem.weight_only:
        input_bytes = problem.input_dtype.itemsize
    elif stores_values(problem, gpu):
        input_bytes = 2
    return tile.BLOCK_M * input_bytes + tile.BLOCK_N * weight_bytes * _weights_per_tile(problem)


def quantizer_tile(problem: Problem, num_warps: int, programs: int) -> tuple[int, int]:
    """The rows and columns that a program quantizes at a time, all held in registers."""
    format, threads = problem.format, num_warps * 32
    # 256 bytes a thread in vector loads; a thread that loads single elements holds fewer.
    capacity = threads * (16 if problem.K % 16 else 256 // problem.input_dtype.itemsize)
    if format.block_size or format.per_tensor or problem.norm or format.rotation(problem.K) > 1:
        capacity = min(capacity, threads * 32)  # These hold their values in fp32.
    columns = max(min(next_power_of_two(problem.K), capacity), format.block_size)
    tokens = problem.M * (problem.experts if problem.grouped else 1)
    rows = next_power_of_two(ceil_div(tokens, programs))
    return min(rows, capacity // columns, 32), columns
