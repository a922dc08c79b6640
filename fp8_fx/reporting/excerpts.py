"""Choose which parts of a graph to show, and pair their lines before and after."""

import difflib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fp8_fx.model.records import Graph
from fp8_fx.reporting.listing import Line, listing
from fp8_fx.reporting.names import Names, inside
from fp8_fx.reporting.table import is_index

# These bound the size of a page and the time to lay it out, whatever the model.
_WHOLE = 60  # A longer graph shows one block of each kind.
_MOST_KINDS = 4
_MOST_LINES = 400
_CONTEXT = 2


class Hunk(NamedTuple):
    before: list[Line]
    after: list[Line]
    changed: bool
    skipped: int = 0  # unchanged lines that are not shown


class Excerpt(NamedTuple):
    module: str
    similar: int  # other blocks of its kind, which are not shown
    before: list[Line]
    after: list[Line]
    changed: set[tuple[str, str]]  # the identities of the lines that are on one side only
    cut: int  # lines beyond the limit

    def hunks(self) -> Iterator[Hunk]:
        left, right = ([line.identity for line in side] for side in (self.before, self.after))
        matcher = difflib.SequenceMatcher(None, left, right, autojunk=False)
        for kind, start, stop, new_start, new_stop in matcher.get_opcodes():
            old, new = self.before[start:stop], self.after[new_start:new_stop]
            if kind != "equal" or len(old) <= 2 * _CONTEXT + 1:
                yield Hunk(old, new, kind != "equal")
            else:
                yield Hunk(old[:_CONTEXT], new[:_CONTEXT], False)
                yield Hunk([], [], False, len(old) - 2 * _CONTEXT)
                yield Hunk(old[-_CONTEXT:], new[-_CONTEXT:], False)


class Comparison(NamedTuple):
    operations: tuple[int, int]  # in the whole graph, before and after
    excerpts: list[Excerpt]
    omitted: int  # kinds of block that changed, and are not shown


def compare(graph: Graph, module: str, step: str | None) -> Comparison:
    before, after = _sides(graph, step)
    operations = _count(before), _count(after)
    changed = {line.identity for line in before} ^ {line.identity for line in after}
    before, after = _within(before, module), _within(after, module)
    touched = [line.modules[0] for line in before + after if line.identity in changed]

    blocks = [_block_of(name, module) for name in touched]
    whole = len(before) <= _WHOLE or all(kind == block for kind, block in blocks)
    if blocks and whole:
        blocks = [(module, module)]
    kinds: dict[str, dict[str, None]] = {}  # the blocks of each container, in order
    for kind, block in blocks:
        kinds.setdefault(kind, {})[block] = None
    excerpts = []
    for block, *similar in itertools.islice(kinds.values(), _MOST_KINDS):
        old, new = _within(before, block), _within(after, block)
        cut = max(len(old) - _MOST_LINES, 0)
        new = _up_to(new, old[_MOST_LINES:])[: 2 * _MOST_LINES]
        excerpts.append(Excerpt(block, len(similar), old[:_MOST_LINES], new, changed, cut))
    return Comparison(operations, excerpts, len(kinds) - len(excerpts))


def _count(lines: list[Line]) -> int:
    return sum(not line.unpacks for line in lines)


def _sides(graph: Graph, step: str | None) -> tuple[list[Line], list[Line]]:
    names = Names(graph)
    before = listing(graph.before.graph, names)
    if step is None:
        return before, listing(graph.after.graph, names)
    for name, result in graph.replay():
        after = listing(result.graph, names)
        if name == step:
            return before, after
        before = after
    return before, before  # The pass is switched off.


def _within(lines: list[Line], module: str) -> list[Line]:
    """A fused call belongs to each of its layers, and brings the lines that unpack it."""
    kept: dict[str, Line] = {}
    for line in lines:
        if line.unpacks:
            belongs = line.inputs[0] in kept
        else:
            belongs = any(inside(name, module) for name in line.modules)
        if belongs:
            kept[line.name] = line
    return list(kept.values())


def _up_to(lines: list[Line], dropped: list[Line]) -> list[Line]:
    """The lines ahead of the first that has the name or the layer of a dropped one."""
    names = {line.name for line in dropped}
    layers = {line.modules[0] for line in dropped}
    for position, line in enumerate(lines):
        if line.name in names or (line.is_ours and line.modules[0] in layers):
            return lines[:position]
    return lines


def _block_of(name: str, module: str) -> tuple[str, str]:
    """The container of the outermost numbered block below `module`, and that block."""
    parts = name.split(".")
    for at in range(module.count(".") + bool(module), len(parts)):
        if is_index(parts[at]):
            return ".".join([*parts[:at], "*"]), ".".join(parts[: at + 1])
    return name, name
