"""Fuse an activation, however it is spelled.

y = gelu(fp8_fx.linear(x, ...)[0])   ->   y = fp8_fx.linear(x, ..., activation="gelu")[0]
"""

from typing import Any

import torch
from torch import fx

from fp8_fx import torch_internals
from fp8_fx.passes import calls, nodes
from fp8_fx.reference import ACTIVATIONS

# A formula of these is analytic, so its values at many points identify it.
_SMOOTH = {
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "div", "neg", "pow", "square"),
    *("tanh", "erf", "sigmoid", "gelu", "silu"),
}
_LONGEST_FORMULA = 12


def fuse_activations(graph: fx.Graph) -> None:
    for call in filter(calls.is_bare, calls.calls(graph)):
        links = calls.chain(call)
        found = links and _activation_of(links)
        if found and nodes.needs_grad(found[1][-1]) == nodes.needs_grad(links[-1]):
            activation, formula = found
            # The formula needs no other input, so the call stays where it is.
            formula[-1].replace_all_uses_with(links[-1])
            for node in reversed(formula):
                graph.erase_node(node)
            call.update_kwarg("activation", activation)
            calls.note(call, activation)


def _activation_of(links: list[fx.Node]) -> tuple[str, list[fx.Node]] | None:
    start, consumer = links[-1], calls.sole_consumer(links)
    if consumer is not None and nodes.name_of(consumer) in ("relu", "relu_"):
        return "relu", [consumer]
    if consumer is not None and nodes.name_of(consumer) == "silu" and nodes.is_in_place(consumer):
        return "silu", [consumer]

    with torch_internals.outside_tracing():
        points = torch.linspace(-12, 12, 97, dtype=torch.float64, device="cpu") + 0.01
        values: dict[fx.Node, Any] = {start: points}
        waiting = set(start.users)
        while waiting and len(values) <= _LONGEST_FORMULA:
            node = min(waiting)
            if not _continues(node, start, values):
                return None
            values[node] = _evaluate(node, values)
            waiting.remove(node)
            if not waiting:  # Nothing else uses an earlier value, so the formula may end here.
                for activation, function in ACTIVATIONS.items():
                    # Models round the constants of these formulas to as few as eight digits.
                    if torch.allclose(values[node], function(points), rtol=0, atol=1e-7):
                        return activation, list(values)[1:]
            waiting |= set(node.users)
    return None


def _continues(node: fx.Node, start: fx.Node, values: dict[fx.Node, Any]) -> bool:
    return (
        nodes.name_of(node) in _SMOOTH
        and not nodes.written(node)
        and "rounding_mode" not in node.kwargs
        and all(each in values for each in node.all_input_nodes)
        and nodes.example(node).dtype == nodes.example(start).dtype
    )


def _evaluate(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return node.target(*args, **kwargs)  # type: ignore[operator]
