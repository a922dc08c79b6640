"""Find every product with a weight, and say of each whether it can be rewritten or why not."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from fp8_fx import torch_internals
from fp8_fx.attention import SPELLED_OUT
from fp8_fx.passes import nodes
from fp8_fx.passes.nodes import argument, example, name_of
from fp8_fx.problem import FLOATS
from fp8_fx.records import Reason
from fp8_fx.weights.packing import Window, find_window
from fp8_fx.weights.tensor import FP8Weight

# The position and keyword of the input, the weight and the bias.
_FORMS = {
    "linear": ((0, "input"), (1, "weight"), (2, "bias")),
    "addmm": ((1, "mat1"), (2, "mat2"), (0, "input")),
    "mm": ((0, "input"), (1, "mat2"), None),
    "matmul": ((0, "input"), (1, "other"), None),
}
_BIASED = {name for name, form in _FORMS.items() if form[2]}
_OTHER_PRODUCTS = {
    *("bmm", "baddbmm", "addbmm", "addmm_", "mv", "addmv", "einsum", "tensordot", "inner"),
    *("bilinear", "rmatmul", "linalg_matmul", "grouped_mm", "_grouped_mm", "_scaled_mm"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", *SPELLED_OUT),
}
_AS_LINEAR = "Write it as F.linear(x, weight, bias)."


@dataclass
class Match:
    node: fx.Node
    x: fx.Node
    operand: fx.Node  # the weight as the call sees it
    flipped: bool  # The operand is [inputs, outputs].
    bias: fx.Node | None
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
    written: set[Any] = field(default_factory=set)  # storages


def survey(module: fx.GraphModule) -> Survey:
    found = Survey()
    graph = module.graph
    found.written = {nodes.storage_of(each) for node in graph.nodes for each in nodes.written(node)}
    origins = _origins(graph)
    for node in graph.nodes:
        name = name_of(node)
        operands = node.all_input_nodes
        if name in _FORMS:
            outcome = _match(node, origins, found.written)
            if isinstance(outcome, Match):
                found.matches.append(outcome)
                continue
            operands = [argument(node, *place) for place in _FORMS[name][:2]]
            operands = operands[1:] if origins.get(operands[1]) else operands
        elif name in _OTHER_PRODUCTS:
            outcome = Reason(f"it is used by `{name}`, in a form that is not rewritten", _AS_LINEAR)
        elif torch_internals.is_higher_order(node.target):
            why = f"it is used inside the higher-order op `{node.target.__name__}`"
            remedy = "Call the layer outside that op; for inference, turn checkpointing off."
            outcome = Reason(why, remedy)
        elif "::" in name and not name.startswith("_c10d"):
            outcome = Reason(f"it is passed to the custom op `{name}`", _AS_LINEAR)
        else:
            continue
        sources: list[Any] = [source for each in operands for source in origins.get(each, ())]
        if name == "linear" and not sources:
            sources = [None]
        found.refusals += [Refusal(node, source, outcome) for source in dict.fromkeys(sources)]
    return found


def is_weight(node: fx.Node) -> bool:
    """Parameters, and buffers that are matrices: larger static inputs are KV caches."""
    value = example(node)
    if node.op != "placeholder" or not isinstance(value, Tensor):
        return False
    if isinstance(value, torch.nn.Parameter):
        return value.ndim >= 2
    return torch_internals.is_static(node) and value.ndim == 2


def _origins(graph: fx.Graph) -> dict[fx.Node, tuple[fx.Node, ...]]:
    """For each value that depends on no activation, the weights that it comes from."""
    origins: dict[fx.Node, tuple[fx.Node, ...]] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            if is_weight(node):
                origins[node] = (node,)
            elif torch_internals.is_static(node) or not isinstance(example(node), Tensor):
                origins[node] = ()
        elif not any(isinstance(v, Tensor) for v in torch_internals.tree_leaves(example(node))):
            origins[node] = ()
        elif _passes_on(node) and node.args[0] in origins:
            origins[node] = origins[node.args[0]]
        elif all(each in origins for each in node.all_input_nodes):
            sources = (source for each in node.all_input_nodes for source in origins[each])
            origins[node] = () if name_of(node) == "linear" else tuple(dict.fromkeys(sources))
    return origins


def _passes_on(node: fx.Node) -> bool:
    """Whether other arguments only lend a dtype, or pick an expert out of a stack."""
    name = name_of(node)
    stacked = name == "getitem" and getattr(example(node.args[0]), "ndim", 0) > 2
    return stacked or name in ("to", "type_as")


def _match(node: fx.Node, origins: dict[fx.Node, Any], written: set[Any]) -> Match | Reason:
    name = name_of(node)
    arguments: list[Any] = [place and argument(node, *place) for place in _FORMS[name]]
    x, operand, bias = arguments
    sources = origins.get(operand, ())
    if not sources and name != "linear":
        return Reason("the weight is the left operand of the product", _AS_LINEAR)
    if not sources and getattr(example(operand), "ndim", 2) == 2:
        why = "the weight is an input or an activation, not a parameter or buffer"
        return Reason(why, "Register it as a parameter or a buffer.")
    if name != "linear" and origins.get(x):
        return Reason("the product is of two weights", "Compute it once, outside the model.")
    if example(operand).ndim != 2 or example(sources[0]).ndim != 2:
        return Reason("the weight is not one matrix, as with stacked experts", _AS_LINEAR)

    source, weight = sources[0], example(sources[0])
    values = [example(each) for each in (x, bias, node) if each is not None]
    if not all(map(torch_internals.is_plain, values)) or not (
        torch_internals.is_plain(weight) or isinstance(weight, FP8Weight)
    ):
        why = "an operand is sparse, nested, vmapped or a tensor subclass such as DTensor"
        return Reason(why, "Use ordinary dense tensors.")
    for value in (weight, *values):
        if value.dtype not in FLOATS:
            return Reason(f"it works in {value.dtype}", "Use bfloat16, float16 or float32.")
    if weight.device.type not in ("cpu", "cuda"):
        return Reason(f"the weight is on {weight.device}", "Load it on a CPU or a GPU.")
    flipped = name != "linear"
    window = _window(operand, source, flipped)
    if isinstance(window, Reason):
        return window
    if nodes.storage_of(source) in written:
        return Reason("the graph may write to this weight", "Update it outside the compiled code.")
    if bias is not None and not nodes.same_sizes(example(bias).shape, [window.stop - window.start]):
        return Reason("the addend is not a bias vector", "Add it after the product.")
    extras = [node.kwargs.get(keyword) for keyword in ("alpha", "beta", "out", "out_dtype")]
    if any(each not in (1, None) for each in extras) or node.args[2 + (name in _BIASED) :]:
        return Reason("the call has `alpha`, `beta`, `out` or `out_dtype`", _AS_LINEAR)
    return Match(node, x, operand, flipped, bias, source, window)


def _window(operand: fx.Node, source: fx.Node, flipped: bool) -> Window | Reason:
    view, weight = example(operand), example(source)
    if nodes.storage_of(operand) is not nodes.storage_of(source) or view.dtype != weight.dtype:
        remedy = "Store the result as a parameter, for example with remove_parametrizations."
        return Reason("the weight is computed in the graph", remedy)
    offset = view.storage_offset() - weight.storage_offset()
    numbers = [*view.shape, *view.stride(), *weight.shape, *weight.stride(), offset]
    if not all(map(is_concrete_int, numbers)):
        return Reason("the weight's shape is dynamic", "Keep it static.")
    if not view.numel():
        return Reason("the weight is empty", "Nothing is needed.")
    order = slice(None, None, -1 if flipped else 1)
    stored, steps, shape, stride = (
        [int(each) for each in sizes]
        for sizes in (weight.shape, weight.stride(), view.shape[order], view.stride()[order])
    )
    window = find_window(stored, steps, int(offset), shape, stride)
    if window is None or (isinstance(weight, FP8Weight) and window.transposed != weight.transposed):
        why = "only part of each output channel is used, or in another order"
        return Reason(why, "Give that part a parameter of its own.")
    return window
