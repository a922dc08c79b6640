"""A graph as lines of code that a person can read."""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, fx

from fp8_fx.compat.graphs import is_static
from fp8_fx.passes import calls, nodes
from fp8_fx.passes.regions import region_at
from fp8_fx.reporting.names import Names, inside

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
    bodies: tuple[str, ...]  # the titles of the bodies that it lies in, from the outermost on
    has_bodies: bool

    @property
    def variable(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def is_ours(self) -> bool:
        return self.function.startswith("fp8_fx.")

    @property
    def identity(self) -> tuple[str, str]:
        """Passes edit our calls and higher-order ops. Other nodes they only keep or remove."""
        return self.name, self.arguments if self.is_ours or self.has_bodies else ""


def listing(graph: fx.Graph, names: Names) -> list[Line]:
    """Each body of a higher-order op follows the op's own line."""
    return _lines(graph, names, _Nesting())


class _Nesting(NamedTuple):
    """Where a graph lies in the outermost one."""

    bodies: tuple[str, ...] = ()  # a title for each body around it
    prefix: str = ""  # makes its nodes' names unique
    operands: Mapping[fx.Node, fx.Node] = {}  # the outermost graph's inputs, by its own
    op: str | None = None  # the name of the line that calls it
    module: str | None = None  # in which that call runs


def _lines(graph: fx.Graph, names: Names, nesting: _Nesting) -> list[Line]:
    lines = []
    results: dict[fx.Node, list[str]] = {}  # the lines that give each higher-order op's result
    for node in graph.nodes:
        if not node.op.startswith("call"):
            continue
        line = _line(node, names, nesting, results)
        lines.append(line)
        region = region_at(node)
        for index, body in enumerate(region.bodies if region else ()):
            assert region is not None
            passed = zip(region.inputs_of(body), region.operands, strict=True)
            title = line.function + (f", body {index + 1}" if region.passing.bodies[1:] else "")
            inner = _Nesting(
                bodies=(*nesting.bodies, f"{line.name}: {title}"),
                prefix=f"{line.name}/{index}/",
                operands={
                    own: nesting.operands.get(outer, outer)
                    for own, outer in passed
                    if isinstance(outer, fx.Node) and outer.op == "placeholder"
                },
                op=line.name,
                module=_common_module(line.modules),
            )
            lines += _lines(body.graph, names, inner)
            returned = body.graph.output_node().all_input_nodes
            results.setdefault(node, []).extend(
                inner.prefix + result.name for result in returned if result.op != "placeholder"
            )
    return lines


def _common_module(modules: Sequence[str]) -> str:
    common = modules[0]
    while not all(inside(name, common) for name in modules):
        common = common.rpartition(".")[0]
    return common


def _line(
    node: fx.Node, names: Names, nesting: _Nesting, results: Mapping[fx.Node, list[str]]
) -> Line:
    function = nodes.name_of(node) or getattr(node.target, "__name__", str(node.target))
    sources = [nesting.operands.get(source, source) for source in node.all_input_nodes]
    layers = [layer for layer in map(names.layer, sources) if layer is not None]
    module = names.module(node)
    # A body that several blocks share remembers only the first.
    if nesting.module is not None and not inside(module, nesting.module):
        module = nesting.module
    modules = tuple(dict.fromkeys(layers)) or (module,)
    is_op = region_at(node) is not None
    parent = _common_module(modules) if is_op else modules[0].rpartition(".")[0]

    inputs = []
    for source in node.all_input_nodes:
        if _is_activation(nesting.operands.get(source, source)):
            comes_through_op = source.op == "placeholder" and nesting.op
            inputs += results.get(source) or [comes_through_op or nesting.prefix + source.name]

    def show(value: object) -> str:
        if isinstance(value, fx.Node):
            return names.value(nesting.operands.get(value, value)).removeprefix(f"{parent}.")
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
        name=nesting.prefix + node.name,
        function=function.replace(_OURS, "fp8_fx."),
        arguments=", ".join(arguments),
        modules=modules,
        inputs=tuple(inputs),
        details=tuple(dict.fromkeys(fusion for note in notes for fusion in note.fused)),
        is_tensor=_is_activation(node),
        unpacks=node.target is operator.getitem and _OURS in nodes.name_of(sources[0]),
        bodies=nesting.bodies,
        has_bodies=is_op,
    )


def _is_activation(node: fx.Node) -> bool:
    value = nodes.example(node)
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, Tensor) for part in parts) and not is_static(node)
