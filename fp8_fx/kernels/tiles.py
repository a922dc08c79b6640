"""Pure functions from a problem and a card to tile shapes."""

import math
from dataclasses import dataclass, replace

from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.problem import Problem

FEW_TOKENS = 64

# Time for one tokens × channels tile, relative to the others, as measured on an H100.
_TILE_TIME = {(64, 64): 5.6, (128, 64): 8.3, (128, 128): 13.0, (128, 256): 23.0}


@dataclass(frozen=True)
class Tile:
    tokens: int
    channels: int  # of one weight; a gated tile holds two
    step: int  # along K
    warps: int
    stages: int
    swap: bool = False  # The weight is the left operand, which needs 64 rows.
    split_k: int = 1
    tma: bool = False
    persistent: bool = False
    decode: bool = False  # Each program quantizes the only token for itself.

    def __str__(self) -> str:
        switches = [name for name, value in vars(self).items() if value is True]
        shape = f"{self.tokens}×{self.channels}×{self.step}"
        sizes = f"warps={self.warps} stages={self.stages} split_k={self.split_k}"
        return " ".join([shape, sizes, *switches])


def count_tiles(tokens: int, widths: tuple[int, ...], height: int, channels: int) -> int:
    return -(-tokens // height) * sum(-(-width // channels) for width in widths)


def decodes(problem: Problem, gpu: GPU) -> bool:
    """Whether the kernel decodes weights, because tensor cores cannot take them as they are."""
    return not problem.scheme.quantizes_input or (problem.scheme.bits == 4 and not gpu.has_fp4)


def _wide_input(problem: Problem) -> bool:
    return problem.input_dtype.itemsize == 4 and not problem.scheme.quantizes_input


def candidate_tiles(problem: Problem, gpu: GPU) -> list[Tile]:
    """Tiles worth timing. The first is the default."""
    if problem.experts:
        return _expert_tiles(problem, gpu)
    if problem.scheme.bits == 4 and not decodes(problem, gpu):
        tiles = _block_scaled_tiles(problem, gpu)
    elif problem.tokens > FEW_TOKENS and not decodes(problem, gpu):
        tiles = _upright_tiles(problem, gpu)
    elif problem.tokens > FEW_TOKENS and not _wide_input(problem):
        # Codes are decoded in registers, so they stay the left operand. Before sm_90, the input
        # is in registers too.
        crowded = problem.gated and problem.scheme.bits == 4 and gpu.capability < 90
        tokens, channels = 64 if crowded else 128, 64 if problem.gated else 128
        tiles = [Tile(tokens, channels, 64, 8, 4, swap=True, tma=True)]
    else:
        tiles = _few_token_tiles(problem, gpu)
    return list(dict.fromkeys(_fit(tile, problem, gpu) for tile in tiles))


def _expert_tiles(problem: Problem, gpu: GPU) -> list[Tile]:
    """Those of one matrix that is as wide as all the experts that a batch may reach."""
    # Loads are uneven, and a second tile of tokens would read the expert's weight again.
    tokens = 2 * problem.tokens if problem.tokens <= FEW_TOKENS else problem.tokens
    reached = problem.experts if problem.grouped else min(problem.experts, 8)
    widths = tuple(width * reached for width in problem.widths)
    tiles = candidate_tiles(replace(problem, tokens=tokens, widths=widths, experts=0), gpu)
    if any(problem.biases):  # Each token looks up its own, which needs the widest tile's registers.
        widest = 64 if problem.gated else 128
        tiles = [tile for tile in tiles if tile.channels <= widest] or tiles
    # Tokens without an order have a tile each, which one program for each serves best.
    return list(
        dict.fromkeys(
            replace(tile, split_k=1, persistent=tile.persistent and problem.grouped)
            for tile in tiles
        )
    )


def _block_scaled_tiles(problem: Problem, gpu: GPU) -> list[Tile]:
    """Block-scaled MMAs need 128 rows on sm_100."""
    if problem.tokens > FEW_TOKENS:
        narrow = problem.gated or any(width % 16 for width in problem.widths)
        return [Tile(128, 64 if narrow else 128, 256, 8, 4, tma=True)]
    tile = Tile(max(problem.tokens, 16), 128, 256, 8, 5, swap=True)
    count = count_tiles(1, problem.output_widths, 1, tile.channels)
    return [replace(tile, split_k=n) for n in (*_splits(problem, gpu, count)[:1], 1)]


def _splits(problem: Problem, gpu: GPU, count: int) -> list[int]:
    """Into how many parts K may be split when there are `count` tiles, most first."""
    most = 1 if problem.gated else min(gpu.processors // count, problem.depth // 1024)
    return [split for split in (8, 4, 2) if split <= most]


def _few_token_tiles(problem: Problem, gpu: GPU) -> list[Tile]:
    """Reading the weight is the limit, so every processor should have many loads in flight."""
    quantizes, scheme = not decodes(problem, gpu), problem.scheme
    # Products of fp32 run without tensor cores, and a block's has a second accumulator.
    most = 32 if _wide_input(problem) and scheme.block else FEW_TOKENS
    tokens = min(max(problem.tokens, 16), most)
    count = count_tiles(problem.tokens, problem.output_widths, tokens, 64)
    # A second wave would leave most processors idle, so the programs share them instead.
    room = gpu.shared_memory // math.ceil(count / gpu.processors)
    row_bytes = _row_bytes(tokens, 64, problem)
    long = (quantizes and not scheme.block) or (scheme.bits == 4 and tokens == 16)
    step = 256 if long and 4 * 256 * row_bytes <= room else 128
    # A step of blockwise cannot be longer than a block, so it has more of them in flight.
    stages = int(min(max(room // (step * row_bytes), 3), 8 if quantizes and scheme.block else 5))
    crowded = problem.gated and scheme.block and tokens == FEW_TOKENS
    if crowded and not gpu.has_async_mma:  # Operands are in registers too.
        step = 64
    tile = Tile(tokens, 64, step, 8 if crowded else 4, stages, swap=True, tma=tokens == FEW_TOKENS)

    splits = _splits(problem, gpu, count)
    # Adding up the parts costs about a microsecond, which only a long K repays.
    repaid = [n for n in splits if not quantizes or problem.depth - problem.depth // n > 2048]
    may_decode = scheme.quantizes_input and problem.tokens == 1
    tile = replace(
        tile, split_k=max(repaid, default=1), decode=may_decode and count <= gpu.processors
    )
    return [
        tile,
        replace(tile, decode=may_decode and not tile.decode),
        replace(tile, split_k=1 if repaid else max(splits, default=1)),
        replace(tile, step=256, stages=5 if tokens < FEW_TOKENS else 3) if step < 256 else tile,
    ]


def _row_bytes(tokens: int, channels: int, problem: Problem) -> float:
    """Shared memory for one element of K, in one pipeline stage."""
    code = 0.625 if problem.scheme.bits == 4 else 1  # with block scales, which are staged twice
    input_size = code if problem.scheme.quantizes_input else problem.input_dtype.itemsize
    return tokens * input_size + channels * code * (2 if problem.gated else 1)


def _upright_tiles(problem: Problem, gpu: GPU) -> list[Tile]:
    """Rank shapes by how many waves of tiles they need, times the time for one."""
    weights = 2 if problem.gated else 1
    # Promoting to fp32 needs a second accumulator, and older MMAs keep operands in registers.
    roomy = gpu.has_async_mma and problem.setting.fast_accum and not problem.scheme.block
    # So do the addresses of single-element loads and stores.
    aligned = not any(size % 16 for size in (problem.depth, *problem.widths))

    def count(shape: tuple[int, int]) -> int:
        return count_tiles(problem.tokens, problem.output_widths, shape[0], shape[1] // weights)

    widest = 64 << (roomy + aligned)
    if problem.scheme.block and not gpu.has_async_mma:
        widest = 64
    shapes = [shape for shape in _TILE_TIME if shape[1] <= widest]
    shapes.sort(key=lambda shape: math.ceil(count(shape) / gpu.processors) * _TILE_TIME[shape])
    tiles = []
    if problem.scheme.block and gpu.capability == 90 and aligned:
        # Each step waits for its product. Two programs fit a processor, and fill each other's gaps.
        tiles.append(Tile(64, 128 // weights, 128, 4, 4, tma=True))
    for tokens, channels in shapes[:3]:
        large = channels >= 128 or not roomy
        tile = Tile(tokens, channels // weights, 128 if large else 256, 8 if large else 4, 6)
        persistent = count((tokens, channels)) > gpu.processors
        tiles.append(replace(tile, tma=True, persistent=persistent))
    return tiles


def _fit(tile: Tile, problem: Problem, gpu: GPU) -> Tile:
    """Drop what the card or the shape cannot do, and keep the pipeline within shared memory."""
    scheme = problem.scheme
    aligned = problem.depth * scheme.bits // 8 % 16 == 0
    # On sm_120, Triton 3.6 makes each TMA load spill to local memory.
    tma = tile.tma and gpu.has_async_mma and aligned
    row_bytes = _row_bytes(tile.tokens, tile.channels, problem)
    # A persistent program stages its output while the next tile's loads are in flight.
    staging = tile.tokens * min(tile.channels, 128) * problem.dtype.itemsize
    room = gpu.shared_memory - 1024 - (staging if tile.persistent and tma else 0)
    step = min(tile.step, max(1 << (problem.depth - 1).bit_length(), 32))
    # Unaligned rows and fp32 products pass through registers.
    if not aligned or _wide_input(problem):
        step = min(step, 32)
    if scheme.block_rows > 1:  # A step has one block scale.
        step = min(step, scheme.block)
    # Block-scaled MMAs take 64 inputs at a time.
    shortest = 128 if scheme.bits == 4 and not decodes(problem, gpu) else 32
    step = max(step, shortest)
    while 3 * step * row_bytes > room and step > shortest:
        step //= 2
    stages = min(tile.stages, int(room / (step * row_bytes))) if gpu.capability else 2
    return replace(tile, step=step, stages=stages, tma=tma, persistent=tile.persistent and tma)


def quantizer_block(problem: Problem, warps: int, programs: int) -> tuple[int, int]:
    """The rows and columns that a program quantizes at a time, all held in registers."""
    # 256 bytes a thread in vector loads; a thread that loads single elements holds fewer.
    capacity = warps * 32 * (16 if problem.depth % 16 else 256 // problem.input_dtype.itemsize)
    if problem.scheme.block or problem.scheme.per_tensor:  # They hold fp32, and read rows once.
        capacity = min(capacity, warps * 32 * 32)
    columns = max(min(1 << (problem.depth - 1).bit_length(), capacity), problem.scheme.block)
    tokens = problem.tokens * (problem.experts if problem.grouped else 1)
    rows = 1 << (math.ceil(tokens / programs) - 1).bit_length()
    return min(rows, capacity // columns, 32), columns
