"""Fuse a gated pair, so that neither half is ever written to memory.

y = fp8_fx.linear(x, [gate], activation="silu")[0] * fp8_fx.linear(x, [up])[0]
  ->   y = fp8_fx.linear(x, [gate, up], activation="silu", gated=True)[0]
"""

from torch import fx

from fp8_fx.passes import calls, effects, nodes
from fp8_fx.passes.nodes import example


def fuse_gates(graph: fx.Graph) -> None:
    for gate in [call for call in calls.calls(graph) if "activation" in call.kwargs]:
        links = calls.chain(gate)
        product = calls.sole_consumer(links)
        if product is None or nodes.name_of(product) not in ("mul", "imul", "mul_"):
            continue
        others = [each for each in product.all_input_nodes if each is not links[-1]]
        up = others[0].all_input_nodes[0] if others and others[0].all_input_nodes else None
        if (
            up is not None
            and calls.NOTE in up.meta
            and calls.is_bare(up)
            and not product.kwargs
            and len(links) == 1
            and list(others[0].users) == [product]
            and calls.settings(up) == calls.settings(gate)
            and nodes.same_sizes(example(others[0]).shape, example(links[0]).shape)
            and not nodes.needs_grad(product)
            and effects.can_move(min(gate, up), product)
        ):
            calls.absorb(gate, links, product)
            calls.join_weights(gate, up)
            gate.update_kwarg("gated", True)
            calls.note(gate, "gate")
            graph.erase_node(others[0])
            graph.erase_node(up)
