"""Find every product with a weight, and say of each whether it can be rewritten or why not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from fp8_fx.compat.graphs import is_higher_order, is_plain, is_static
from fp8_fx.compat.sharding import local
from fp8_fx.compat.tensors import tree_leaves
from fp8_fx.formats.format import E4M3, FLOATS
from fp8_fx.model.records import Reason
from fp8_fx.ops.attention import SPELLED_OUT
from fp8_fx.ops.products import FORMS, Product
from fp8_fx.passes import effects, nodes
from fp8_fx.passes.forms import AS_LINEAR, Origins, product_at, read_product
from fp8_fx.passes.nodes import example, name_of
from fp8_fx.weights.packing import Window, find_window, oriented
from fp8_fx.weights.tensor import FP8Weight

_OTHER_PRODUCTS = {
    *("baddbmm", "addbmm", "addmm_", "mv", "addmv", "einsum", "tensordot", "inner"),
    *("bilinear", "rmatmul", "linalg_matmul", "_scaled_mm"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", *SPELLED_OUT),
}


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


@dataclass
class Survey:
    matches: list[Match] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    written: set[object] = field(default_factory=set)  # storages


def survey(module: fx.GraphModule) -> Survey:
    found = Survey()
    graph = module.graph
    found.written = {
        nodes.storage_of(target) for node in graph.nodes for target in effects.written(node)
    }
    origins = _origins(graph)
    for node in graph.nodes:
        name = name_of(node)
        operands = node.all_input_nodes
        if name in FORMS:
            outcome = _match(node, origins, found.written)
            if isinstance(outcome, Match):
                found.matches.append(outcome)
                continue
            product = product_at(node)
            is_weight_first = not origins.get(product.operand)
            operands = [product.x, product.operand] if is_weight_first else [product.operand]
        elif name in _OTHER_PRODUCTS:
            outcome = Reason(f"it is used by `{name}`, in a form that is not rewritten", AS_LINEAR)
        elif is_higher_order(node.target):
            why = f"it is used inside the higher-order op `{node.target.__name__}`"
            remedy = "Call the layer outside that op; for inference, turn checkpointing off."
            outcome = Reason(why, remedy)
        elif "::" in name and not name.startswith(("_c10d", "fp8_fx::")):
            outcome = Reason(f"it is passed to the custom op `{name}`", AS_LINEAR)
        else:
            continue
        sources = dict.fromkeys(
            source for operand in operands for source in origins.get(operand, ())
        )
        found.refusals += [Refusal(node, source, outcome) for source in sources]
        if name == "linear" and not sources:
            found.refusals.append(Refusal(node, None, outcome))
    return found


def is_weight(node: fx.Node) -> bool:
    """Parameters, and buffers that are matrices: larger static inputs are KV caches."""
    value = example(node)
    if node.op != "placeholder" or not isinstance(value, Tensor):
        return False
    if isinstance(value, torch.nn.Parameter):
        return value.ndim >= 2
    return is_static(node) and value.ndim == 2


def _origins(graph: fx.Graph) -> Origins:
    origins: dict[fx.Node, tuple[fx.Node, ...]] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            if is_weight(node):
                origins[node] = (node,)
            elif is_static(node) or not isinstance(example(node), Tensor):
                origins[node] = ()
        elif not any(isinstance(value, Tensor) for value in tree_leaves(example(node))):
            origins[node] = ()
        elif _passes_on(node) and node.args[0] in origins:
            origins[node] = origins[node.args[0]]
        elif all(operand in origins for operand in node.all_input_nodes):
            sources = (source for operand in node.all_input_nodes for source in origins[operand])
            origins[node] = () if name_of(node) == "linear" else tuple(dict.fromkeys(sources))
    return origins


def _passes_on(node: fx.Node) -> bool:
    """Whether other arguments only lend a dtype, or pick an expert out of a stack."""
    name = name_of(node)
    stacked = name == "getitem" and getattr(example(node.args[0]), "ndim", 0) > 2
    return stacked or name in ("to", "type_as")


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
    window = _window(operand, source, product.flipped)
    if isinstance(window, Reason):
        return window
    if nodes.storage_of(source) in written:
        return Reason("the graph may write to this weight", "Update it outside the compiled code.")
    if bias is not None and not nodes.same_sizes(example(bias).shape, [window.stop - window.start]):
        return Reason("the addend is not a bias vector", "Add it after the product.")
    picked = [part for part in node.all_input_nodes if part is not x]
    if owners is not None and any(nodes.storage_of(part) in written for part in (owners, *picked)):
        why = "the graph writes to the picked experts or to their numbers"
        return Reason(why, "Use them as they are.")
    return Match(node, product, source, window)


def _window(operand: fx.Node, source: fx.Node, flipped: bool) -> Window | Reason:
    view, weight = example(operand), local(example(source))
    reinterpreted = view.dtype != weight.dtype or view.is_neg() or weight.is_neg()
    if nodes.storage_of(operand) is not nodes.storage_of(source) or reinterpreted:
        remedy = "Store the result as a parameter, for example with remove_parametrizations."
        return Reason("the weight is computed in the graph", remedy)
    offset = view.storage_offset() - weight.storage_offset()
    numbers = [*view.shape, *view.stride(), *weight.shape, *weight.stride(), offset]
    if not all(map(is_concrete_int, numbers)):
        return Reason("the weight's shape is dynamic", "Keep it static.")
    if not view.numel():
        return Reason("the weight is empty", "Nothing is needed.")
    window = find_window(
        stored_shape=_integers(weight.shape),
        stored_stride=_integers(weight.stride()),
        offset=int(offset),
        shape=oriented(_integers(view.shape), flipped),
        stride=oriented(_integers(view.stride()), flipped),
    )
    if window is None or (isinstance(weight, FP8Weight) and window.transposed != weight.transposed):
        why = "only part of each output channel is used, or in another order"
        return Reason(why, "Give that part a parameter of its own.")
    return window


def _integers(sizes: Sequence[int | torch.SymInt]) -> list[int]:
    return [int(size) for size in sizes]
