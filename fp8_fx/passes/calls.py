"""Calls of `fp8_fx.linear` in a graph, and the steps that fusions share."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_fx import ops
from fp8_fx.compat.graphs import fake_mode_of, is_plain
from fp8_fx.compat.tensors import tree_leaves
from fp8_fx.formats.format import FLOATS
from fp8_fx.formats.schemes import Setting
from fp8_fx.passes import effects, nodes
from fp8_fx.passes.nodes import argument, example, name_of
from fp8_fx.passes.regions import regions_in

NOTE = "fp8_fx"
# On a higher-order op: for each weight's position in its bodies, that in the graph around it.
OUTER_POSITIONS = "fp8_fx_positions"


@dataclass
class Note:
    """Kept in a call's metadata, one for each of its weights."""

    position: int  # of the weight among the original graph's inputs
    fused: list[str] = field(default_factory=list)
    experts: int = 0  # how many matrices a stacked weight has


class Arguments(NamedTuple):
    """The positional arguments of `fp8_fx.linear`. Each list has an item for each weight."""

    x: fx.Node
    codes: list[fx.Node]
    scales: list[fx.Node]
    biases: list[fx.Node | None]
    weights: list[fx.Node | None]  # the unquantized ones, for the gradient


def arguments(call: fx.Node) -> Arguments:
    return Arguments._make(call.args)


def update(call: fx.Node, **changes: Any) -> None:
    call.args = tuple(arguments(call)._replace(**changes))


def calls(graph: fx.Graph) -> list[fx.Node]:
    found = graph.find_nodes(op="call_function", target=ops.linear)
    return [call for call in found if NOTE in call.meta]


def notes_in(module: fx.GraphModule) -> list[Note]:
    """Of the calls in a graph and in its bodies, with the positions of the graph's own inputs."""
    notes = [note for call in calls(module.graph) for note in call.meta[NOTE]]
    for region in regions_in(module.graph):
        if outer := region.call.meta.get(OUTER_POSITIONS):
            inner = [note for body in region.bodies for note in notes_in(body)]
            notes += [replace(note, position=outer[note.position]) for note in inner]
    return notes


def experts_of(call: fx.Node) -> int:
    """Zero for a call whose weights are single matrices."""
    return call.meta[NOTE][0].experts


def scheme_of(call: fx.Node) -> str:
    return str(call.kwargs.get("scheme", Setting().scheme))


def note(call: fx.Node, *fusions: str) -> None:
    for weight_note in call.meta[NOTE]:
        weight_note.fused += fusions


def is_bare(call: fx.Node) -> bool:
    """One weight, and no epilogue beyond the bias."""
    return len(call.meta[NOTE]) == 1 and not {"activation", "residual"} & set(call.kwargs)


def chain(call: fx.Node) -> list[fx.Node]:
    """A call's only output, followed by the nodes that merely regroup its tokens."""
    return regroupings(*call.users) if len(call.users) == 1 else []


def regroupings(start: fx.Node) -> list[fx.Node]:
    links = [start]
    while len(links[-1].users) == 1:
        (user,) = links[-1].users
        if not _regroups(user, links[-1]):
            break
        links.append(user)
    return links


def _regroups(node: fx.Node, source: fx.Node) -> bool:
    name, value = name_of(node), example(node)
    if not (node.args and node.args[0] is source and is_plain(value)):
        return False
    if name == "dropout":  # `torch.dropout` calls its flag `train`.
        training = argument(node, 2, "training", node.kwargs.get("train", True))
        return training is False or argument(node, 1, "p") == 0
    return (
        name in ("view", "reshape", "contiguous")
        and value.dtype == example(source).dtype
        and nodes.same_sizes(value.shape[-1:], example(source).shape[-1:])
    )


def sole_consumer(links: list[fx.Node]) -> fx.Node | None:
    """The one node that sees the value at the end of a chain.

    After `y.add_(b)` Dynamo goes on using `y`, so later users see the sum and do not count.
    """
    if not links or not links[-1].users:
        return None
    first = min(links[-1].users)
    return first if len(links[-1].users) == 1 or links[-1] in effects.written(first) else None


def addend(links: list[fx.Node], add: fx.Node | None) -> fx.Node | None:
    """The other operand, if `add` plainly adds a tensor to the end of the chain."""
    if add is None or name_of(add) not in ("add", "iadd", "add_", "radd"):
        return None
    if len(add.args) != 2 or any(pair != ("alpha", 1) for pair in add.kwargs.items()):
        return None
    other = add.args[1] if add.args[0] is links[-1] else add.args[0]
    if not isinstance(other, fx.Node) or other is links[-1] or other in effects.written(add):
        return None
    if not (is_plain(example(other)) and is_plain(example(add))):
        return None
    total = example(add)
    usable = total.dtype in FLOATS and example(other).dtype in FLOATS
    return other if usable and nodes.same_layout(example(links[-1]), total) else None


def absorb(call: fx.Node, links: list[fx.Node], consumer: fx.Node) -> None:
    """Move a call and its chain to where `consumer` is, and let them stand for it."""
    for node in (call, *links):
        consumer.prepend(node)
    result = example(consumer)
    if result.dtype != example(links[-1]).dtype:
        call.update_kwarg("dtype", result.dtype)
    for link in links[:-1]:  # Later passes ask each of them whether a gradient flows.
        old = example(link)
        if (old.dtype, old.requires_grad) != (result.dtype, result.requires_grad):
            with fake_mode_of([old]):
                link.meta["example_value"] = torch.empty_like(
                    old, dtype=result.dtype, requires_grad=result.requires_grad
                )
    links[-1].meta["example_value"] = result
    nodes.replace(consumer, links[-1])


def join_weights(call: fx.Node, other: fx.Node) -> None:
    """Append the weights of `other` to those of `call`."""
    ours, theirs = arguments(call), arguments(other)
    update(
        call,
        codes=[*ours.codes, *theirs.codes],
        scales=[*ours.scales, *theirs.scales],
        biases=[*ours.biases, *theirs.biases],
        weights=[*ours.weights, *theirs.weights],
    )
    if "block_scales" in call.kwargs:
        both = tree_leaves([call.kwargs["block_scales"], other.kwargs["block_scales"]])
        call.update_kwarg("block_scales", both)
    call.meta[NOTE] = [*call.meta[NOTE], *other.meta[NOTE]]


def settings(call: fx.Node) -> tuple[object, ...]:
    """Equal for calls that one launch can serve."""
    keywords = sorted(call.kwargs.keys() - {"activation", "block_scales"})
    shared = [(keyword, call.kwargs[keyword]) for keyword in keywords]
    return arguments(call).x, experts_of(call), *shared
