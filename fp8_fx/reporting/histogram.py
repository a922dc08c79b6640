"""A table of figures beside a histogram on a logarithmic axis, as HTML."""

import math
from collections.abc import Mapping, Sequence

from fp8_fx.reporting.page import template

_WIDTH, _HEIGHT = 420, 120  # pixels


def as_html(table: Mapping[str, str], bins: Sequence[tuple[float, int]], axis: str) -> str:
    """`bins` has the start and the count of each. Their starts grow by one factor."""
    step, tallest = _WIDTH / max(len(bins), 1), max((count for _, count in bins), default=1)
    bars, ticks = [], []
    for index, (start, count) in enumerate(bins):
        # A single row of the tail must still show.
        height = max(_HEIGHT * count / tallest, 1.5) if count else 0
        bars.append((round(index * step, 1), round(height, 1), f"{count:,} from {start:.2g}"))
        if math.isclose(power := math.log10(start), round(power), abs_tol=1e-6):
            ticks.append((round(index * step, 1), f"{start:.0e}".replace("e-0", "e-")))
    if bins and not ticks:
        ticks = [(0, f"{bins[0][0]:.2g}")]
    sizes = {"width": _WIDTH, "height": _HEIGHT, "step": round(step * 0.9, 1)}
    ticks = ticks[:: 1 + len(ticks) // 9]
    return template("comparison.html").render(
        table=table, bars=bars, ticks=ticks, axis=axis, **sizes
    )
