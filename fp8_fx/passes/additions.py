"""Fuse the addition of a bias vector or of a residual.

y = fp8_fx.linear(x, ..., [None])[0] + b   ->   y = fp8_fx.linear(x, ..., [b])[0]
y = r + fp8_fx.linear(x, ...)[0]           ->   y = fp8_fx.linear(x, ..., residual=r)[0]
y = fp8_fx.linear(x, ..., ends=o)[0] + b[e]  ->  y = fp8_fx.linear(x, ..., [b], ends=o, owners=e)[0]
"""

from collections.abc import Iterator

from torch import fx

from fp8_fx.compat.graphs import is_static
from fp8_fx.passes import calls, effects, nodes
from fp8_fx.passes.forms import picks_rows
from fp8_fx.passes.nodes import example


def _additions(graph: fx.Graph) -> Iterator[tuple[fx.Node, list[fx.Node], fx.Node, fx.Node]]:
    for call in calls.calls(graph):
        links = calls.chain(call)
        add = calls.sole_consumer(links)
        other = calls.addend(links, add)
        if add is not None and other is not None and effects.can_move(call, add):
            yield call, links, add, other


def fuse_biases(graph: fx.Graph) -> None:
    for call, links, add, bias in _additions(graph):
        if calls.experts_of(call):
            continue
        value = example(bias)
        width = example(add).shape[-1]
        is_vector = nodes.same_sizes(value.shape, [*[1] * (value.ndim - 1), width])
        # With one token, an activation shaped [1, 1, N] is better served as a residual.
        if not is_vector or calls.arguments(call).biases != [None] or _is_activation(bias):
            continue
        if value.ndim > 1:
            bias = nodes.insert_method(add, bias, "flatten")
        calls.absorb(call, links, add)
        calls.update(call, biases=[bias])
        calls.note(call, "bias")
    _fuse_expert_biases(graph)


def _fuse_expert_biases(graph: fx.Graph) -> None:
    for call, links, add, picked in _additions(graph):
        if not (call.kwargs.keys() & {"ends", "owners"} and picks_rows(picked)):
            continue
        table, owners = picked.all_input_nodes
        shape = (calls.experts_of(call), example(add).shape[-1])
        if (
            calls.arguments(call).biases == [None]
            and call.kwargs.get("owners", owners) is owners
            and effects.can_repeat(picked, add)
            and nodes.same_sizes(example(table).shape, shape)
            and nodes.same_sizes(example(picked).shape, example(add).shape)
        ):
            calls.absorb(call, links, add)
            calls.update(call, biases=[table])
            call.update_kwarg("owners", owners)
            calls.note(call, "bias")
            nodes.drop_unused(picked)


def _is_activation(node: fx.Node) -> bool:
    if example(node).ndim == 1:
        return False
    while node.op != "placeholder" and node.all_input_nodes:
        source = node.all_input_nodes[0]
        if nodes.storage_of(source) is not nodes.storage_of(node):
            return True
        node = source
    return not is_static(node)


def fuse_residuals(graph: fx.Graph) -> None:
    for call, links, add, residual in _additions(graph):
        if nodes.same_sizes(example(residual).shape, example(add).shape):
            calls.absorb(call, links, add)
            call.update_kwarg("residual", residual)
            calls.note(call, "residual")
