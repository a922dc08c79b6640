"""A graph as lines of code that a person can read."""

import operator
from typing import NamedTuple

from torch import Tensor, fx

from fp8_fx.compat.graphs import is_static
from fp8_fx.passes import calls, nodes
from fp8_fx.reporting.names import Names

_OURS = "fp8_fx::"
_LONGEST_CONSTANT = 40


class Line(NamedTuple):
    name: str
    function: str
    arguments: str
    modules: tuple[str, ...]  # the layers whose weights it takes, or else the module it runs in
    inputs: tuple[str, ...]  # the lines or activations that it reads
    details: tuple[str, ...]  # what a quantized call does besides the product
    is_tensor: bool
    unpacks: bool  # It only takes one output of a call of ours.

    @property
    def is_ours(self) -> bool:
        return self.function.startswith("fp8_fx.")

    @property
    def identity(self) -> tuple[str, str]:
        """Passes edit our calls. They only keep or remove other nodes, and rename their inputs."""
        return self.name, self.arguments if self.is_ours else ""


def listing(graph: fx.Graph, names: Names) -> list[Line]:
    return [_line(node, names) for node in graph.nodes if node.op.startswith("call")]


def _line(node: fx.Node, names: Names) -> Line:
    function = nodes.name_of(node) or getattr(node.target, "__name__", str(node.target))
    sources = node.all_input_nodes
    layers = [layer for layer in map(names.layer, sources) if layer is not None]
    modules = tuple(dict.fromkeys(layers)) or (names.module(node),)
    parent = modules[0].rpartition(".")[0]

    def show(value: object) -> str:
        if isinstance(value, fx.Node):
            return names.value(value).removeprefix(f"{parent}.")
        if isinstance(value, list | tuple):
            brackets = "[{}]" if isinstance(value, list) else "({})"
            return brackets.format(", ".join(map(show, value)))
        if isinstance(value, slice):
            bounds = [value.start, value.stop, *([] if value.step is None else [value.step])]
            return ":".join("" if bound is None else show(bound) for bound in bounds)
        text = "..." if value is ... else repr(value)
        return text if len(text) <= _LONGEST_CONSTANT else f"{text[:_LONGEST_CONSTANT]}…"

    arguments = [show(value) for value in node.args]
    arguments += [f"{keyword}={show(value)}" for keyword, value in node.kwargs.items()]
    notes = node.meta.get(calls.NOTE, ())
    return Line(
        name=node.name,
        function=function.replace(_OURS, "fp8_fx."),
        arguments=", ".join(arguments),
        modules=modules,
        inputs=tuple(source.name for source in sources if _is_activation(source)),
        details=tuple(dict.fromkeys(fusion for note in notes for fusion in note.fused)),
        is_tensor=_is_activation(node),
        unpacks=node.target is operator.getitem and _OURS in nodes.name_of(sources[0]),
    )


def _is_activation(node: fx.Node) -> bool:
    value = nodes.example(node)
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, Tensor) for part in parts) and not is_static(node)
