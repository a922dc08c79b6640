"""Where to draw each layer's signal-to-noise ratio."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fp8_fx.model.records import Layer
from fp8_fx.reporting.table import is_index

WIDTH, HEIGHT = 860, 150
_COLOURS = 8
_LABEL_WIDTH = 32


class Dot(NamedTuple):
    layer: Layer
    x: float
    y: float
    colour: int | None


class Chart(NamedTuple):
    dots: list[Dot]
    ticks: list[tuple[int, float]]  # dB, and its height
    blocks: list[tuple[str, float]]  # a block's number, and where it starts
    legend: list[str]  # the kind of layer behind each colour
    radius: float


def _kind(layer: Layer) -> str:
    """The name within the last numbered block, such as `mlp.up_proj`."""
    parts = layer.name.split(".")
    indices = [at for at, part in enumerate(parts) if is_index(part)]
    return ".".join(parts[indices[-1] + 1 :]) if indices else layer.name


def chart(layers: Sequence[Layer]) -> Chart | None:
    ratios = [
        (layer, layer.snr) for layer in layers if layer.snr is not None and math.isfinite(layer.snr)
    ]
    if not ratios:
        return None
    lowest, highest = min(snr for _, snr in ratios), max(snr for _, snr in ratios)
    step = 5 * (1 + int(highest - lowest) // 30)
    bottom, top = step * math.floor(lowest / step), step * (math.floor(highest / step) + 1)

    def height(snr: float) -> float:
        return round(HEIGHT * (top - snr) / (top - bottom), 1)

    counts = Counter(filter(None, (_kind(layer) for layer, _ in ratios)))
    colours = {kind: index for index, (kind, _) in enumerate(counts.most_common(_COLOURS))}
    pitch = WIDTH / len(ratios)
    dots = [
        Dot(layer, round((index + 0.5) * pitch, 1), height(snr), colours.get(_kind(layer)))
        for index, (layer, snr) in enumerate(ratios)
    ]
    ticks = [(decibels, height(decibels)) for decibels in range(bottom, top + 1, step)]
    radius = round(min(max(pitch, 1.5), 4), 1)
    return Chart(dots, ticks, _blocks(dots, pitch), list(colours), radius)


def _blocks(dots: list[Dot], pitch: float) -> list[tuple[str, float]]:
    def number(dot: Dot) -> str:
        return next(filter(is_index, dot.layer.name.split(".")), "")

    starts: list[tuple[str, float]] = []
    for label, members in itertools.groupby(dots, number):
        x = round(next(members).x - pitch / 2, 1)
        if label and (not starts or x - starts[-1][1] >= _LABEL_WIDTH):
            starts.append((label, x))
    return starts
