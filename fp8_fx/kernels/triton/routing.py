"""Which tokens and which expert a tile has.

Tiles see the tokens as if each expert's were padded to whole tiles, so no tile has two experts,
and an expert with no tokens has no tile. Each program works this out for itself: the host never
learns the counts.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Routing(NamedTuple):
    ends: tl.tensor
    owners: tl.tensor
    experts: tl.tensor
    M: tl.tensor


@triton.jit
def _groups(routing: Routing, CFG: tl.constexpr) -> tl.tuple:
    """Each expert's first token, its end, and its count of tiles."""
    ends, _, experts, M = routing
    expert = tl.arange(0, CFG.experts)
    stops = tl.minimum(tl.load(ends + expert, expert < experts, 0), M)
    starts = tl.maximum(tl.load(ends + expert - 1, (expert > 0) & (expert < experts), 0), 0)
    return starts, stops, tl.cdiv(tl.maximum(stops - starts, 0), CFG.BLOCK_M)


@triton.jit
def padded_tokens(routing: Routing, CFG: tl.constexpr) -> tl.tensor:
    if CFG.grouped:
        return tl.sum(_groups(routing, CFG)[2]) * CFG.BLOCK_M
    elif CFG.experts:  # Unsorted tokens each have a tile.
        return routing.M * CFG.BLOCK_M
    else:
        return routing.M


@triton.jit
def route(padded_row: tl.tensor, routing: Routing, CFG: tl.constexpr) -> tl.tuple:
    """The expert of the tile at `padded_row`, its first token, and the end of its expert's."""
    tile = padded_row // CFG.BLOCK_M
    if CFG.grouped:
        starts, stops, tiles = _groups(routing, CFG)
        within = tile - (tl.cumsum(tiles, 0) - tiles)
        mine = (within >= 0) & (within < tiles)
        expert = tl.sum(tl.where(mine, tl.arange(0, CFG.experts), 0))
        first = tl.sum(tl.where(mine, starts + within * CFG.BLOCK_M, 0))
        return expert, first, tl.sum(tl.where(mine, stops, 0))
    else:
        return tl.load(routing.owners + tile), tile, tile + 1


@triton.jit
def expert_of(rows: tl.tensor, routing: Routing, CFG: tl.constexpr) -> tl.tensor:
    """The expert of each token. Those past the last end get the last one."""
    if CFG.grouped:
        expert = tl.arange(0, CFG.experts)
        stops = tl.load(routing.ends + expert, expert < routing.experts - 1, 2**31 - 1)
        return tl.sum((rows[:, None] >= stops[None, :]).to(tl.int32), 1)
    else:
        return tl.load(routing.owners + rows, rows < routing.M, 0)
