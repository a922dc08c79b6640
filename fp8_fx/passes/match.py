"""Find every product with a weight, and say of each whether it can be rewritten or why not."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import fx

from fp8_fx.compat.graphs import is_plain
from fp8_fx.compat.higher_order import is_higher_order
from fp8_fx.compat.sharding import local
from fp8_fx.compat.tensors import tree_leaves
from fp8_fx.formats.format import E4M3, FLOATS
from fp8_fx.model.records import Reason
from fp8_fx.ops.attention import SPELLED_OUT
from fp8_fx.ops.products import FORMS, Product
from fp8_fx.passes import effects, nodes
from fp8_fx.passes.forms import AS_LINEAR, product_at, read_product
from fp8_fx.passes.nodes import example, name_of
from fp8_fx.passes.origins import Origins, Role, find_origins, role_of
from fp8_fx.passes.regions import Region, region_at
from fp8_fx.passes.views import casts_between, window_of
from fp8_fx.weights.packing import Window
from fp8_fx.weights.tensor import FP8Weight

_OTHER_PRODUCTS = {
    *("baddbmm", "addbmm", "addmm_", "mv", "addmv", "einsum", "tensordot", "inner"),
    *("bilinear", "rmatmul", "linalg_matmul", "_scaled_mm"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", *SPELLED_OUT),
}
_WRITTEN = Reason("the graph may write to this weight", "Update it outside the compiled code.")


@dataclass
class Match:
    node: fx.Node
    product: Product
    source: fx.Node  # the placeholder that the operand is a view of
    window: Window


class Refusal(NamedTuple):
    node: fx.Node
    source: fx.Node | None  # None where no parameter or buffer is involved
    reason: Reason


class Body(NamedTuple):
    module: fx.GraphModule
    roles: tuple[Role, ...]  # of its inputs


@dataclass
class Survey:
    """What was found in a graph and in its bodies. Each source is an input of the graph itself."""

    matches: list[Match] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    written: set[object] = field(default_factory=set)  # storages
    regions: dict[Region, list[Body]] = field(default_factory=dict)


def survey(module: fx.GraphModule, roles: Sequence[Role] | None = None) -> Survey:
    """A body needs `roles`."""
    graph, found = module.graph, Survey()
    origins = find_origins(graph, roles)
    survey_body = functools.cache(survey)  # Many calls may share a body.
    for node in graph.nodes:
        if region := region_at(node):
            found.regions[region] = [_body(region, body, origins) for body in region.bodies]
            written = [
                operand
                for body in found.regions[region]
                for operand in _written_by(region, body.module, survey_body(*body))
            ]
        else:
            written = effects.written(node)
        found.written.update(map(nodes.storage_of, written))
    for node in graph.nodes:
        if region := region_at(node):
            for body in found.regions[region]:
                _lift(region, body.module, survey_body(*body), origins, found)
        _inspect(node, origins, found)
    return found


def _inspect(node: fx.Node, origins: Origins, found: Survey) -> None:
    name, operands = name_of(node), node.all_input_nodes
    if name in FORMS:
        outcome = _match(node, origins, found.written)
        if isinstance(outcome, Match):
            found.matches.append(outcome)
            return
        product = product_at(node)
        is_weight_first = not origins.get(product.operand)
        operands = [product.x, product.operand] if is_weight_first else [product.operand]
    elif name in _OTHER_PRODUCTS:
        outcome = Reason(f"it is used by `{name}`, in a form that is not rewritten", AS_LINEAR)
    elif region := region_at(node):
        operands = _changing_operands(region)
        why = f"`{_op_name(node)}` carries or slices it, so each step has another weight"
        outcome = Reason(why, "Let the body read a layer from outside, or use a Python loop.")
    elif is_higher_order(node.target):
        why = f"it is passed to the higher-order op `{_op_name(node)}`, whose body is not rewritten"
        outcome = Reason(why, "Call the layer outside that op.")
    elif "::" in name and not name.startswith(("_c10d", "fp8_fx::")):
        outcome = Reason(f"it is passed to the custom op `{name}`", AS_LINEAR)
    else:
        return
    sources = dict.fromkeys(source for operand in operands for source in origins.get(operand, ()))
    found.refusals += [Refusal(node, source, outcome) for source in sources]
    if name == "linear" and not sources:
        found.refusals.append(Refusal(node, None, outcome))


def _op_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _changing_operands(region: Region) -> list[fx.Node]:
    """What a loop carries or slices."""
    before = tree_leaves(region.call.args[: region.passing.operands])
    return [operand for operand in before if isinstance(operand, fx.Node)]


def _body(region: Region, module: fx.GraphModule, origins: Origins) -> Body:
    roles = [role_of(operand, origins) for operand in region.operands]
    changing = len(module.graph.find_nodes(op="placeholder")) - len(roles)
    return Body(module, (*[Role.ACTIVATION] * changing, *roles))


def _written_by(region: Region, body: fx.GraphModule, inner: Survey) -> list[fx.Node]:
    passed = dict(zip(region.inputs_of(body), region.operands, strict=True))
    written = []
    for node in body.graph.find_nodes(op="placeholder"):
        if nodes.storage_of(node) in inner.written:
            written += [passed[node]] if node in passed else _changing_operands(region)
    return [operand for operand in written if isinstance(operand, fx.Node)]


def _lift(
    region: Region, body: fx.GraphModule, inner: Survey, origins: Origins, found: Survey
) -> None:
    """Add what was found in a body, in terms of the graph that calls it."""
    passed = dict(zip(region.inputs_of(body), region.operands, strict=True))
    refusals = list(inner.refusals)
    for match in inner.matches:
        operand = passed[match.source]
        if operand.op != "placeholder":
            why = f"a view or a result of it is made outside `{_op_name(region.call)}`"
            reason = Reason(why, "Pass the parameter itself, and take the view inside.")
            refusals.append(Refusal(match.node, match.source, reason))
        elif nodes.storage_of(operand) in found.written:
            refusals.append(Refusal(match.node, match.source, _WRITTEN))
        else:
            found.matches.append(replace(match, source=operand))
    for refusal in refusals:
        sources = [None] if refusal.source is None else origins[passed[refusal.source]]
        found.refusals += [refusal._replace(source=source) for source in sources]


def _match(node: fx.Node, origins: Origins, written: set[object]) -> Match | Reason:
    product = read_product(node, origins)
    if isinstance(product, Reason):
        return product
    x, operand, bias, owners = product.x, product.operand, product.bias, product.owners
    source = origins[operand][0]
    weight = local(example(source))
    values = [example(part) for part in (x, bias, node) if part is not None]
    if not all(map(is_plain, values)) or not (is_plain(weight) or isinstance(weight, FP8Weight)):
        why = "an operand is sparse, nested, vmapped, oddly sharded or of a tensor subclass"
        return Reason(why, "Use ordinary dense tensors.")
    takes_codes = isinstance(weight, FP8Weight) and example(x).dtype == E4M3.dtype
    must_be_floats = values[1:] if takes_codes else values
    for value in (weight, *must_be_floats):
        if value.dtype not in FLOATS:
            return Reason(f"it works in {value.dtype}", "Use bfloat16, float16 or float32.")
    if weight.device.type not in ("cpu", "cuda"):
        return Reason(f"the weight is on {weight.device}", "Load it on a CPU or a GPU.")
    window = window_of(operand, source, product.flipped)
    if isinstance(window, Reason):
        return window
    copies = casts_between(operand, source) or []
    if any(nodes.storage_of(values) in written for values in (source, *copies)):
        return _WRITTEN
    if bias is not None and not nodes.same_sizes(example(bias).shape, [window.stop - window.start]):
        return Reason("the addend is not a bias vector", "Add it after the product.")
    picked = [part for part in node.all_input_nodes if part is not x]
    if owners is not None and any(nodes.storage_of(part) in written for part in (owners, *picked)):
        why = "the graph writes to the picked experts or to their numbers"
        return Reason(why, "Use them as they are.")
    return Match(node, product, source, window)
