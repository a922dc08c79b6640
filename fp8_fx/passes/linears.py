"""Replace matched products with `fp8_fx.linear`.

y = linear(x, w, b)              ->   y = fp8_fx.linear(x, [w_codes], [w_scale], [b], [None])[0]
y = grouped_mm(x, w, offs=o)     ->   y = fp8_fx.linear(x, [w_codes], ..., ends=o)[0]
y = bmm(x[:, None], w[e])[:, 0]  ->   y = fp8_fx.linear(x, [w_codes], ..., owners=e)[0]

In the body of a higher-order op, codes and scales arrive as operands in place of the weight:

y = cond(p, f, g, (x, w))        ->   y = cond(p, f, g, (x, w_codes, w_scale))
"""

import dataclasses
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from fp8_fx import ops
from fp8_fx.compat.graphs import copy_graph, make_static
from fp8_fx.compat.sharding import local
from fp8_fx.formats.format import scales_of_rows
from fp8_fx.formats.schemes import Setting
from fp8_fx.ops.products import Product
from fp8_fx.passes import nodes
from fp8_fx.passes.calls import NOTE, OUTER_POSITIONS, Note
from fp8_fx.passes.match import Body, Match, Survey, survey
from fp8_fx.passes.nodes import example
from fp8_fx.passes.regions import Region, drop_unused_bodies
from fp8_fx.weights.packing import Window


class WeightPlan(NamedTuple):
    """All that a rewritten graph assumes about one weight."""

    setting: Setting
    # The position of the first weight with an equal static input scale, so that siblings share it.
    input_scale: int | None = None
    is_converted: bool = False  # It has no values for a gradient to use.


class Slot(NamedTuple):
    """An added input: one field of a `Quantized`."""

    position: int  # of the weight among the original inputs
    window: Window | None  # None for an input scale
    field: str


class Inputs(NamedTuple):
    """The inputs of a rewritten graph."""

    kept: list[int]  # the positions of the original ones that it takes first
    added: list[Slot]  # and then these


def replace_linears(module: fx.GraphModule, plans: Mapping[int, WeightPlan], kernel: str) -> Inputs:
    """A weight that nothing reads any more is no longer an input."""
    editor = _Editor(module, plans, kernel, bodies={})
    editor.replace_all(survey(module))
    return _settle_inputs([editor])


class _RewrittenBodies(NamedTuple):
    modules: list[fx.GraphModule]
    inputs: Inputs
    suffix: str


class _Editor:
    """Rewrites one graph. Its bodies get editors of their own, once for each distinct plan."""

    def __init__(
        self,
        module: fx.GraphModule,
        plans: Mapping[int, WeightPlan],
        kernel: str,
        bodies: dict[Hashable, _RewrittenBodies],
        is_body: bool = False,
    ) -> None:
        self.module, self.plans, self.kernel, self.bodies = module, plans, kernel, bodies
        self.is_body = is_body
        self.inputs: list[fx.Node] = module.graph.find_nodes(op="placeholder")
        self.positions = {node: position for position, node in enumerate(self.inputs)}
        self.added: dict[Slot, fx.Node] = {}

    def input_for(self, slot: Slot) -> fx.Node:
        if slot not in self.added:
            graph, last = self.module.graph, next(reversed(self.added.values()), self.inputs[-1])
            with graph.inserting_after(last):
                node = graph.placeholder(f"{self.inputs[slot.position].name}_{slot.field}")
            node.target = node.name
            make_static(node)
            self.added[slot] = node
        return self.added[slot]

    def replace_all(self, found: Survey) -> None:
        replaced: dict[fx.Node, fx.Node] = {}  # One match's result may be the next one's input.
        for match in found.matches:
            is_here = match.node.graph is self.module.graph
            if is_here and self.positions[match.source] in self.plans:
                product = Product._make(replaced.get(part, part) for part in match.product)  # type: ignore[arg-type]
                replaced[match.node] = self._replace(dataclasses.replace(match, product=product))
        _cancel_squeezes(list(replaced.values()))
        for region, bodies in found.regions.items():
            self._replace_in_region(region, bodies)
        drop_unused_bodies(self.module)

    def _replace(self, match: Match) -> fx.Node:
        position, node, product = self.positions[match.source], match.node, match.product
        setting, input_scale, is_converted = self.plans[position]
        codes, scale = self._rows(match, "codes"), self._rows(match, "scale")
        keywords = _keywords(match, setting, self.kernel)
        if setting.weight_format.block_size:
            keywords["block_scales"] = [self._block_scales(match, setting.weight_format.block_rows)]
        if input_scale is not None:
            keywords["input_scale"] = self.input_for(Slot(input_scale, None, "input_scale"))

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
            [None if is_converted else _for_gradient(match)],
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
        nodes.replace(node, result)
        for leftover in leftovers:
            nodes.drop_unused(leftover)
        return result

    def _rows(self, match: Match, field: str) -> fx.Node:
        """A body slices the whole itself, because its operands must not share memory."""
        position, window, whole = self.positions[match.source], match.window, _whole(match)
        if window == whole or not self.is_body:
            return self.input_for(Slot(position, window, field))
        tensor = self.input_for(Slot(position, whole, field))
        rows = slice(window.start, window.stop)
        return nodes.insert(match.node, operator.getitem, tensor, rows, value=None)

    def _block_scales(self, match: Match, height: int) -> fx.Node:
        position, window, whole = self.positions[match.source], match.window, _whole(match)
        if window == whole or (window.start % height == 0 and not self.is_body):
            return self.input_for(Slot(position, window, "block_scales"))
        # No view of the scales starts inside a block, and a copy would go stale.
        scales = self.input_for(Slot(position, whole, "block_scales"))
        rows = whole.stop, window.start, window.stop
        return nodes.insert(match.node, scales_of_rows, scales, height, *rows, value=None)

    def _replace_in_region(self, region: Region, bodies: Sequence[Body]) -> None:
        operands = region.operands
        first = len(bodies[0].roles) - len(operands)  # A loop's own inputs come before these.
        # From the position of each planned weight in the bodies to its position here.
        outer = {
            first + index: self.positions[operand]
            for index, operand in enumerate(operands)
            if isinstance(operand, fx.Node) and self.positions.get(operand) in self.plans
        }
        if not outer:
            return
        rewritten = self._rewritten(bodies, _plans_inside(self.plans, outer))
        passed = [operands[at - first] for at in rewritten.inputs.kept[first:]]
        for slot in rewritten.inputs.added:
            position = outer[slot.position]
            shared_scale = self.plans[position].input_scale
            if slot.field == "input_scale" and shared_scale is not None:
                position = shared_scale
            passed.append(self.input_for(slot._replace(position=position)))
        region.replace(rewritten.modules, passed, rewritten.suffix)
        region.call.meta[OUTER_POSITIONS] = outer

    def _rewritten(self, bodies: Sequence[Body], plans: dict[int, WeightPlan]) -> _RewrittenBodies:
        key = *bodies, *plans.items()
        if key not in self.bodies:
            editors = []
            for module, roles in bodies:
                editors.append(_Editor(copy_graph(module), plans, self.kernel, self.bodies, True))
                editors[-1].replace_all(survey(editors[-1].module, roles))
            modules, suffix = [editor.module for editor in editors], f"_fp8_{len(self.bodies)}"
            self.bodies[key] = _RewrittenBodies(modules, _settle_inputs(editors), suffix)
        return self.bodies[key]


def _whole(match: Match) -> Window:
    outputs = match.window.stored_shape(local(example(match.source)).shape)[-2]
    return match.window._replace(start=0, stop=int(outputs))


def _plans_inside(plans: Mapping[int, WeightPlan], outer: dict[int, int]) -> dict[int, WeightPlan]:
    """They speak only of the body's own positions, so blocks with equal recipes get equal ones."""
    inner = {}
    first_with_scale: dict[int, int] = {}
    for position, outside in outer.items():
        plan = plans[outside]
        if plan.input_scale is not None:
            plan = plan._replace(
                input_scale=first_with_scale.setdefault(plan.input_scale, position)
            )
        inner[position] = plan
    return inner


def _settle_inputs(editors: Sequence[_Editor]) -> Inputs:
    """Give the bodies of one op the same inputs, and drop the weights that none of them reads."""
    added = list(dict.fromkeys(slot for editor in editors for slot in editor.added))
    unread = {
        position
        for position in editors[0].plans
        if not any(editor.inputs[position].users for editor in editors)
    }
    for editor in editors:
        last = editor.inputs[-1] if added else None
        for node in [editor.input_for(slot) for slot in added]:  # into the common order
            assert last is not None
            if last.next is not node:
                last.append(node)
            last = node
        for position in unread:
            editor.module.graph.erase_node(editor.inputs[position])
    return Inputs([at for at in range(len(editors[0].inputs)) if at not in unread], added)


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
    if not nodes.needs_grad(match.node):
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
