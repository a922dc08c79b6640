"""Which tokens and which expert a tile has.

Tiles see the tokens as if each expert's were padded to whole tiles, so no tile has two experts,
and an expert with no tokens has no tile. Each program works this out for itself: the host never
learns the counts.
"""

import triton
import triton.language as tl


@triton.jit
def _groups(routes: tl.tuple, tokens: tl.tensor, B: tl.constexpr) -> tl.tuple:
    """Each expert's first token, its end, and its count of tiles."""
    ends, _, experts = routes
    each = tl.arange(0, B.experts)
    stops = tl.minimum(tl.load(ends + each, each < experts, 0), tokens)
    starts = tl.maximum(tl.load(ends + each - 1, (each > 0) & (each < experts), 0), 0)
    return starts, stops, tl.cdiv(tl.maximum(stops - starts, 0), B.tokens)


@triton.jit
def padded_tokens(routes: tl.tuple, tokens: tl.tensor, B: tl.constexpr) -> tl.tensor:
    if B.grouped:
        return tl.sum(_groups(routes, tokens, B)[2]) * B.tokens
    elif B.experts:  # Unsorted tokens each have a tile.
        return tokens * B.tokens
    else:
        return tokens


@triton.jit
def route(padded_row: tl.tensor, routes: tl.tuple, tokens: tl.tensor, B: tl.constexpr) -> tl.tuple:
    """The expert of the tile at `padded_row`, its first token, and the end of its expert's."""
    tile = padded_row // B.tokens
    if B.grouped:
        starts, stops, tiles = _groups(routes, tokens, B)
        within = tile - (tl.cumsum(tiles, 0) - tiles)
        mine = (within >= 0) & (within < tiles)
        expert = tl.sum(tl.where(mine, tl.arange(0, B.experts), 0))
        first = tl.sum(tl.where(mine, starts + within * B.tokens, 0))
        return expert, first, tl.sum(tl.where(mine, stops, 0))
    else:
        return tl.load(routes[1] + tile), tile, tile + 1
