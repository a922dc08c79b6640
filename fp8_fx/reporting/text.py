"""A report as aligned text."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fp8_fx.records import GraphBreak, Layer

HEADINGS = ("layer", "count", "out × in", "scheme", "fused", "kernel", "predicted speed-up")


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.4g} {unit}"
        count /= 1000
    return f"{count:.4g} GB"


def summary(layers: Sequence[Layer], graphs: int, breaks: int) -> list[str]:
    rewritten = [layer for layer in layers if layer.scheme]
    share = sum(layer.flops for layer in rewritten) / max(sum(layer.flops for layer in layers), 1)
    before, after = (
        sum(getattr(x, f"bytes_{when}") for x in rewritten) for when in ("before", "after")
    )
    lines = [
        f"Layers: {len(rewritten)} in FP8, {len(layers) - len(rewritten)} left alone. "
        f"Linear FLOPs in FP8: {share:.0%}. Graphs: {graphs}. Graph breaks: {breaks}.",
        f"Weights of the FP8 layers: {size(before)} before, {size(after)} after.",
    ]
    if held := sum(layer.bytes_before for layer in rewritten if layer.keeps_original):
        lines.append(
            f"Both copies are in memory: fp8_fx.quantize_ frees the originals ({size(held)})."
        )
    return lines


def _predicted(layer: Layer) -> str:
    if layer.prediction is None:
        return ""
    _, few, many, break_even = layer.prediction
    verdict = {None: ", will not pay off", 1: ""}.get(
        break_even, f", pays from {break_even} tokens"
    )
    return f"{few:.1f}× / {many:.1f}×{verdict}"


def cells(layer: Layer) -> tuple[str, ...]:
    shape = " × ".join(map(str, layer.shape))
    return (
        shape,
        layer.scheme or "left alone",
        " ".join(layer.fused),
        layer.kernel or "",
        _predicted(layer),
    )


def fold(layers: Sequence[Layer]) -> list[tuple[str, list[Layer]]]:
    """Group layers that differ only in one block index, as in `layers.{0-3,7}.mlp`."""
    groups = defaultdict(list)
    for layer in layers:
        before, index, after = (
            *re.split(r"(?<![^.])(\d+)(?![^.])", layer.name, maxsplit=1),
            "",
            "",
        )[:3]
        groups[before, bool(index), after, cells(layer), layer.reason].append((index, layer))
    folded = []
    for (before, _, after, *_), members in groups.items():
        name = members[0][1].name
        if len(members) > 1:
            name = f"{before}{{{_ranges([int(index) for index, _ in members])}}}{after}"
        folded.append((name or "(model)", [layer for _, layer in members]))
    return folded


def _ranges(numbers: list[int]) -> str:
    present = set(numbers)
    starts = sorted(n for n in present if n - 1 not in present)
    stops = sorted(n for n in present if n + 1 not in present)
    return ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, stops, strict=True))


def as_text(layers: Sequence[Layer], graphs: int, breaks: Sequence[GraphBreak]) -> str:
    groups = fold(layers)
    rows = [HEADINGS, *((name, str(len(group)), *cells(group[0])) for name, group in groups)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [*summary(layers, graphs, len(breaks)), ""]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if cards := {layer.prediction.card for layer in layers if layer.prediction}:
        where = ", ".join(sorted(cards))
        lines.append(f"Speed-ups are predictions for 1 / 4096 tokens against bf16 on {where}.")
    reasons = defaultdict(list)
    for name, (layer, *_) in groups:
        if layer.reason:
            reasons[layer.reason, layer.remedy].append(name)
    for (reason, remedy), names in reasons.items():
        lines += ["", f"Left alone: {', '.join(names)}", f"  Why: {reason}.", f"  {remedy}"]
    for each in breaks:
        lines += ["", f"Graph break at {each.filename}:{each.line_number}: {each.source}"]
        lines.append("  " + each.reason.strip().partition("\n")[0])
    return "\n".join(lines)
