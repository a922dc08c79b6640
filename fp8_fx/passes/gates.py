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
        others = [factor for factor in product.all_input_nodes if factor is not links[-1]]
        if len(links) > 1 or not others or product.kwargs or nodes.needs_grad(product):
            continue
        up_output = others[0]
        up = _bare_call_behind(up_output)
        if (
            up is not None
            and list(up_output.users) == [product]
            and calls.settings(up) == calls.settings(gate)
            and nodes.same_sizes(example(up_output).shape, example(links[0]).shape)
            and effects.can_move(min(gate, up), product)
        ):
            calls.absorb(gate, links, product)
            calls.join_weights(gate, up)
            gate.update_kwarg("gated", True)
            calls.note(gate, "gate")
            graph.erase_node(up_output)
            graph.erase_node(up)


def _bare_call_behind(output: fx.Node) -> fx.Node | None:
    if not output.all_input_nodes:
        return None
    call = output.all_input_nodes[0]
    return call if calls.NOTE in call.meta and calls.is_bare(call) else None
