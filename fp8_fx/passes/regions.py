"""Calls of higher-order ops in a graph, and the nested graphs that are their bodies."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import fx

from fp8_fx.compat.higher_order import Passing, passing_of


class Region(NamedTuple):
    call: fx.Node
    passing: Passing

    @property
    def bodies(self) -> list[fx.GraphModule]:
        owner = self.call.graph.owning_module
        return [getattr(owner, self.call.args[at].target) for at in self.passing.bodies]  # type: ignore[union-attr, arg-type]

    @property
    def operands(self) -> list[fx.Node]:
        """Those that each body gets unchanged. A few may be constants."""
        return self.passing.operands_in(self.call.args)

    def inputs_of(self, body: fx.GraphModule) -> list[fx.Node]:
        """The body's placeholder for each of `operands`."""
        inputs = body.graph.find_nodes(op="placeholder")
        return inputs[len(inputs) - len(self.operands) :]

    def replace(
        self, bodies: Sequence[fx.GraphModule], operands: Sequence[fx.Node], suffix: str
    ) -> None:
        """`suffix` tells these bodies from others that were made of the same ones."""
        graph, args = self.call.graph, list(self.call.args)
        replaced = []
        for at, body in zip(self.passing.bodies, bodies, strict=True):
            old = args[at]
            assert isinstance(old, fx.Node)
            replaced.append(old)
            setattr(graph.owning_module, name := f"{old.target}{suffix}", body)
            with graph.inserting_before(self.call):
                args[at] = graph.get_attr(name)
        if self.passing.name is not None:
            args[self.passing.name] = f"{args[self.passing.name]}{suffix}"
        self.call.args = self.passing.with_operands(args, operands)
        for old in replaced:
            if not old.users:
                graph.erase_node(old)


def drop_unused_bodies(module: fx.GraphModule) -> None:
    used = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule) and name not in used:
            delattr(module, name)


def region_at(node: fx.Node) -> Region | None:
    passing = passing_of(node.target)
    # A loop that writes to its operands lists their positions, which a rewrite would shift.
    if passing is None or node.kwargs.get("mutated_arg_indices"):
        return None
    return Region(node, passing)


def regions_in(graph: fx.Graph) -> Iterator[Region]:
    return filter(None, map(region_at, graph.nodes))


def all_graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The module and each body in it, at any depth, and each only once."""
    found = {id(module): module}
    for region in regions_in(module.graph):
        for body in region.bodies:
            if id(body) not in found:
                found |= {id(inner): inner for inner in all_graphs(body)}
    return list(found.values())
