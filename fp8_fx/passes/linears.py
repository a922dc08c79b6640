"""Replace matched products with `fp8_fx.linear`.

y = linear(x, w, b)              ->   y = fp8_fx.linear(x, [w_codes], [w_scale], [b], [None])[0]
y = grouped_mm(x, w, offs=o)     ->   y = fp8_fx.linear(x, [w_codes], ..., ends=o)[0]
y = bmm(x[:, None], w[e])[:, 0]  ->   y = fp8_fx.linear(x, [w_codes], ..., owners=e)[0]
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import fx

from fp8_fx import ops
from fp8_fx.compat.graphs import make_static
from fp8_fx.compat.sharding import local
from fp8_fx.formats.format import scales_of_rows
from fp8_fx.formats.schemes import Setting
from fp8_fx.ops.products import Product
from fp8_fx.passes import nodes
from fp8_fx.passes.calls import NOTE, Note
from fp8_fx.passes.match import Match, survey
from fp8_fx.passes.nodes import example
from fp8_fx.weights.packing import Window, oriented
from fp8_fx.weights.tensor import FP8Weight


class WeightPlan(NamedTuple):
    """All that a rewritten graph assumes about one weight."""

    setting: Setting
    # The position of the first weight with an equal static input scale, so that siblings share it.
    input_scale: int | None = None


class Slot(NamedTuple):
    """An added input: one field of a `Quantized`."""

    position: int  # of the weight among the original inputs
    window: Window | None  # None for an input scale
    field: str


def replace_linears(
    module: fx.GraphModule, plans: Mapping[int, WeightPlan], kernel: str
) -> list[Slot]:
    """Return the inputs that were added, in order, after the old ones."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    positions = {node: position for position, node in enumerate(inputs)}
    added: dict[Slot, fx.Node] = {}

    def input_for(slot: Slot) -> fx.Node:
        if slot not in added:
            with graph.inserting_after(inputs[-1]):
                added[slot] = graph.placeholder(f"{inputs[slot.position].name}_{slot.field}")
            inputs.append(added[slot])
            inputs[-1].target = inputs[-1].name
            make_static(inputs[-1])
        return added[slot]

    def block_scales_for(match: Match, height: int) -> fx.Node:
        position, (transposed, start, stop) = positions[match.source], match.window
        if start % height == 0:
            return input_for(Slot(position, match.window, "block_scales"))
        # No view of the scales starts inside a block, and a copy would go stale.
        outputs = oriented(local(example(match.source)).shape, transposed)[0]
        whole = input_for(Slot(position, Window(transposed, 0, outputs), "block_scales"))
        return nodes.insert(
            match.node, scales_of_rows, whole, height, outputs, start, stop, value=None
        )

    matches = [match for match in survey(module).matches if positions[match.source] in plans]
    replaced: dict[fx.Node, fx.Node] = {}  # One match's result may be the next one's input.
    for match in matches:
        position, node = positions[match.source], match.node
        setting, input_scale = plans[position]
        product = Product._make(replaced.get(part, part) for part in match.product)  # type: ignore[arg-type]
        codes = input_for(Slot(position, match.window, "codes"))
        scale = input_for(Slot(position, match.window, "scale"))
        keywords = _keywords(match, setting, kernel)
        if setting.weight_format.block_size:
            keywords["block_scales"] = [block_scales_for(match, setting.weight_format.block_rows)]
        if input_scale is not None:
            keywords["input_scale"] = input_for(Slot(input_scale, None, "input_scale"))

        x, value = product.x, example(node)
        unit_dimension = 1 if product.flipped else 2
        if product.owners is not None:  # Each token is a matrix of one row or one column.
            x = nodes.insert_method(node, x, "squeeze", unit_dimension)
            value = value.squeeze(unit_dimension)
        call = nodes.insert(
            node,
            ops.linear,
            x,
            [codes],
            [scale],
            [product.bias],
            [_for_gradient(match)],
            value=[value],
            **keywords,
        )
        weight = example(product.operand)
        experts = len(weight) if weight.ndim == 3 else 0
        call.meta[NOTE] = [Note(position, ["bias"] if product.bias else [], experts)]
        result = nodes.insert_item(node, call, 0)
        if product.owners is not None:
            result = nodes.insert_method(node, result, "unsqueeze", unit_dimension)
        leftovers = node.all_input_nodes
        replaced[node] = result
        nodes.replace(node, result)
        for leftover in leftovers:
            nodes.drop_unused(leftover)
    _cancel_squeezes(list(replaced.values()))
    return list(added)


def _keywords(match: Match, setting: Setting, kernel: str) -> dict[str, Any]:
    """Only what differs from the op's defaults, so that the graph stays readable."""
    defaults = dataclasses.asdict(Setting()) | {"kernel": "auto", "ends": None, "owners": None}
    defaults["dtype"] = example(match.product.x).dtype
    wanted = dataclasses.asdict(setting) | match.product._asdict()
    wanted |= {"kernel": kernel, "dtype": example(match.node).dtype}
    return {key: wanted[key] for key, default in defaults.items() if wanted[key] != default}


def _for_gradient(match: Match) -> fx.Node | None:
    """The unquantized weight as [outputs, inputs], if a backward pass may want it."""
    operand = match.product.operand
    if not nodes.needs_grad(match.node) or isinstance(example(operand), FP8Weight):
        return None
    if match.product.flipped:
        return nodes.insert_method(match.node, operand, "transpose", -2, -1)
    return operand


def _cancel_squeezes(results: list[fx.Node]) -> None:
    """So that fusions see the op's own output."""
    for result in results:
        if nodes.name_of(result) != "unsqueeze" or len(result.users) != 1:
            continue
        (user,), source = result.users, result.all_input_nodes[0]
        squeezes = nodes.name_of(user) == "squeeze"
        if squeezes and nodes.same_sizes(example(user).shape, example(source).shape):
            source.meta["example_value"] = example(user)
            nodes.replace(user, source)
            result.graph.erase_node(result)
