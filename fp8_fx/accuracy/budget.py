"""Spend a budget of size where it removes the most error."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    size: float
    error: float


def choose(menus: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """The index of one option from each menu. Their smallest must fit the budget together.

    From the smallest, it keeps making the change that removes the most error for its size and still
    fits. No other choice has less error at any size that it passes before a change fails to fit.
    """
    chosen = [menu.index(min(menu)) for menu in menus]
    left = budget - sum(min(menu).size for menu in menus)
    changes: list[tuple[float, int, int, int]] = []  # a heap of slope, menu, old and new option

    def offer(item: int) -> None:
        now = menus[item][chosen[item]]
        for index, other in enumerate(menus[item]):
            if other.size > now.size and other.error < now.error:
                slope = (other.error - now.error) / (other.size - now.size)
                heapq.heappush(changes, (slope, item, chosen[item], index))

    for item in range(len(menus)):
        offer(item)
    while changes:
        _, item, old, new = heapq.heappop(changes)
        growth = menus[item][new].size - menus[item][old].size
        if chosen[item] == old and growth <= left:
            chosen[item], left = new, left - growth
            offer(item)
    return chosen
