"""Boxes and edges for a graph. Graphviz places them, and is given only numbers."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from fp8_fx.reporting.listing import Line
from fp8_fx.reporting.table import is_index

_INCH = 72
_CHARACTER, _ROW, _PADDING, _MARGIN = 6.7, 14, 8, 4  # pixels, for the page's 11-pixel monospace
_FRAME = 6  # pixels between a body's boxes and its frame
_ONE_ROW, _LONGEST = 20, 34  # characters


class Box(NamedTuple):
    kind: str  # "input", "kept" or "changed"
    rows: list[str]
    tooltip: str
    bodies: tuple[str, ...] = ()  # those that it lies in

    @property
    def size(self) -> tuple[float, float]:
        widest = max(map(len, self.rows))
        return round(widest * _CHARACTER) + 2 * _PADDING, len(self.rows) * _ROW + _PADDING


class Frame(NamedTuple):
    """What is drawn around the body of a higher-order op."""

    title: str
    x: float
    y: float
    width: float
    height: float


class Picture(NamedTuple):
    width: float
    height: float
    boxes: list[tuple[Box, float, float]]  # with their centres
    edges: list[str]  # SVG paths
    frames: list[Frame]


def draw(lines: Sequence[Line], changed: Collection[tuple[str, str]]) -> Picture | None:
    """None if the layout library is not installed."""
    try:
        import pygraphviz
    except ImportError:
        return None
    boxes, edges = _boxes(lines, changed)
    graph = pygraphviz.AGraph(directed=True, ranksep=0.2, nodesep=0.18)
    for index, box in enumerate(boxes):
        width, height = (pixels / _INCH for pixels in box.size)
        graph.add_node(index, shape="box", label="", fixedsize=True, width=width, height=height)
    _add_clusters(graph, boxes)
    graph.add_edges_from(edges, arrowhead="none")
    records = [line.split() for line in graph.draw(format="plain", prog="dot").splitlines()]
    width, height = (float(inches) * _INCH for inches in records[0][2:4])

    def point(x: bytes, y: bytes) -> tuple[float, float]:
        return round(float(x) * _INCH + _MARGIN, 1), round(height - float(y) * _INCH + _MARGIN, 1)

    placed, paths = [], []
    for kind, *fields in records:
        if kind == b"node":
            placed.append((boxes[int(fields[0])], *point(*fields[1:3])))
        elif kind == b"edge":
            numbers = fields[3 : 3 + 2 * int(fields[2])]
            start, *rest = (f"{x},{y}" for x, y in map(point, numbers[::2], numbers[1::2]))
            paths.append(f"M{start}C{' '.join(rest)}")
    return Picture(
        round(width) + 2 * _MARGIN, round(height) + 2 * _MARGIN, placed, paths, _frames(placed)
    )


def _add_clusters(graph: Any, boxes: Sequence[Box]) -> None:
    """Graphviz keeps the boxes of each body together, with a margin that others stay out of."""
    clusters: dict[tuple[str, ...], Any] = {(): graph}
    for index, box in enumerate(boxes):
        for depth in range(1, len(box.bodies) + 1):
            path = box.bodies[:depth]
            if path not in clusters:
                name = f"cluster{len(clusters)}"
                clusters[path] = clusters[path[:-1]].add_subgraph(name=name, margin=_FRAME + 2)
            clusters[path].add_node(index)


def _frames(placed: Sequence[tuple[Box, float, float]]) -> list[Frame]:
    corners: dict[tuple[str, ...], list[tuple[float, float]]] = {}
    for box, x, y in placed:
        for depth in range(1, len(box.bodies) + 1):
            room = _FRAME * (len(box.bodies) - depth + 1)  # An outer frame goes around inner ones.
            across, down = (size / 2 + room for size in box.size)
            around = [(x - across, y - down), (x + across, y + down)]
            corners.setdefault(box.bodies[:depth], []).extend(around)
    frames = []
    for path, points in corners.items():
        xs, ys = zip(*points, strict=True)
        sizes = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
        frames.append(Frame(path[-1], *(round(size, 1) for size in sizes)))
    return frames


def _boxes(
    lines: Sequence[Line], changed: Collection[tuple[str, str]]
) -> tuple[list[Box], list[tuple[int, int]]]:
    """A box for each changed line, and one for each run of unchanged lines in a module."""
    boxes: list[Box] = []
    box_of: dict[str, int] = {}
    edges: dict[tuple[int, int], None] = {}
    unpacked = {line.name: line.inputs[0] for line in lines if line.unpacks}
    drawn = [line for line in lines if line.is_tensor and line.name not in unpacked]

    def run_of(line: Line) -> tuple[object, ...]:
        stands_alone = line.identity in changed or line.is_ours or line.has_bodies
        return line.name if stands_alone else "", line.modules, line.bodies

    for _, members in itertools.groupby(drawn, run_of):
        run, index = list(members), len(boxes)
        boxes.append(_box(run, run[0].identity in changed))
        for line in run:
            box_of[line.name] = index
            for source in (unpacked.get(name, name) for name in line.inputs):
                if source not in box_of:
                    box_of[source] = len(boxes)
                    boxes.append(Box("input", [_short(source)], source))
                edges[box_of[source], index] = None
    return boxes, [(tail, head) for tail, head in edges if tail != head]


def _box(run: list[Line], changed: bool) -> Box:
    first = run[0]
    title = first.function if len(run) == 1 else f"{len(run)} operations"
    places = [] if first.has_bodies else [_leaf(name) for name in first.modules]
    rows = [title, *filter(None, places), *filter(None, [" + ".join(first.details)])]
    if len(" · ".join(rows)) <= _ONE_ROW:
        rows = [" · ".join(rows)]
    tooltip = "\n".join([*first.modules, ", ".join(line.function for line in run)]).strip()
    kind = "changed" if changed else "kept"
    return Box(kind, [_short(row) for row in rows], tooltip, first.bodies)


def _leaf(name: str) -> str:
    """The end of a name, which for a numbered module includes its container."""
    parts = name.split(".")
    return ".".join(parts[-2 if is_index(parts[-1]) else -1 :])


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST else f"…{text[1 - _LONGEST :]}"
