"""Fuse an activation, however it is spelled.

y = gelu(fp8_fx.linear(x, ...)[0])   ->   y = fp8_fx.linear(x, ..., activation="gelu")[0]

A backward pass needs the activation's input, so nothing is fused where a gradient flows.
"""

from torch import fx

from fp8_fx.passes import calls, effects, formulas, nodes

_LONGEST_FORMULA = 12


def fuse_activations(graph: fx.Graph) -> None:
    for call in filter(calls.is_bare, calls.calls(graph)):
        links = calls.chain(call)
        if not links or nodes.needs_grad(links[-1]) or not (found := _activation_of(links)):
            continue
        activation, steps = found
        if effects.can_move(call, steps[-1]):
            # The formula needs no other input, so the call stays where it is.
            steps[-1].replace_all_uses_with(links[-1])
            for node in reversed(steps):
                graph.erase_node(node)
            call.update_kwarg("activation", activation)
            calls.note(call, activation)


def _activation_of(links: list[fx.Node]) -> tuple[str, list[fx.Node]] | None:
    """The activation that is the only use of the chain's value, and the nodes that compute it."""
    start, consumer = links[-1], calls.sole_consumer(links)
    name = "" if consumer is None else nodes.name_of(consumer).removesuffix("_")
    if consumer is not None and name in ("relu", "silu") and "out" not in consumer.kwargs:
        return name, [consumer]

    known = {start: formulas.INPUT}
    waiting = set(start.users)
    while waiting and len(known) <= _LONGEST_FORMULA:
        node = min(waiting)
        formula = None if effects.written(node) else formulas.formula_of(node, known)
        if formula is None or nodes.example(node).dtype != nodes.example(start).dtype:
            return None
        known[node] = formula
        waiting.remove(node)
        # The formula may end here only if nothing else uses one of its earlier values.
        if not waiting and (activation := formulas.activation_like(formula)):
            return activation, list(known)[1:]
        waiting |= set(node.users)
    return None
