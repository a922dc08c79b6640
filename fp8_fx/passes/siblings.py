"""Let linears that read the same input share one quantization and one launch.

q = fp8_fx.linear(x, [wq])[0]; k = fp8_fx.linear(x, [wk])[0]
  ->   q, k = fp8_fx.linear(x, [wq, wk])

The kernel takes each weight and each output where it lies, so nothing is concatenated or copied.
"""

from collections import defaultdict

from torch import fx

from fp8_fx.kernels.problem import MAX_SIBLINGS
from fp8_fx.passes import calls, effects, nodes


def fuse_siblings(graph: fx.Graph) -> None:
    families = defaultdict(list)
    for call in filter(calls.is_bare, calls.calls(graph)):
        families[calls.settings(call)].append(call)
    for first, *others in families.values():
        for call in others:
            joins = len(first.meta[calls.NOTE]) < MAX_SIBLINGS and effects.can_move(first, call)
            if not joins or not all(_hoist(operand, first) for operand in call.all_input_nodes):
                first = call
                continue
            (output,) = call.users
            output.args = (first, len(first.meta[calls.NOTE]))
            first.meta["example_value"] = [*nodes.example(first), *nodes.example(call)]
            calls.join_weights(first, call)
            graph.erase_node(call)
    for call in calls.calls(graph):
        if len(call.users) > 1:
            calls.note(call, "siblings")


def _hoist(node: fx.Node, anchor: fx.Node) -> bool:
    """Make `node` available at `anchor`. Views may move up to get there."""
    if node < anchor:
        return True
    sources = node.all_input_nodes
    is_view = len(sources) == 1 and nodes.storage_of(node) is nodes.storage_of(sources[0])
    if is_view and _hoist(sources[0], anchor):
        anchor.prepend(node)
        return True
    return False
