"""Questions about the nodes of a Dynamo graph, which unlike an ATen graph has side effects."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fp8_fx import torch_internals
from fp8_fx.sharding import local
from fp8_fx.torch_internals import tree_leaves

_AUGMENTED = {
    *("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift", "setitem"),
}
# Where functions of `torch.nn.functional` take `inplace` by position.
_INPLACE_POSITION = {
    **dict.fromkeys(("relu", "relu6", "silu", "selu", "mish", "hardswish", "hardsigmoid"), 1),
    **dict.fromkeys(("elu", "celu", "leaky_relu"), 2),
    **dict.fromkeys(("hardtanh", "threshold", "dropout", "dropout1d", "dropout2d", "dropout3d"), 3),
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), 3),
    "rrelu": 4,
}


def example(node: Any) -> Any:
    """The fake value that Dynamo computed for a node."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def name_of(node: fx.Node) -> str:
    """One name for the function, method, operator and ATen spellings of a PyTorch call."""
    if node.op == "call_method":
        name = str(node.target)
        return name.strip("_") if name.startswith("__") else name
    if node.op != "call_function":
        return ""
    if registered := torch_internals.operator_name(node.target):
        return registered
    home = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return getattr(node.target, "__name__", "") if home in ("torch", "_operator") else ""


def argument(node: fx.Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def is_in_place(node: fx.Node) -> bool:
    """Whether a node writes to its first argument."""
    name = name_of(node)
    if name in _AUGMENTED or (name.endswith("_") and name not in ("and_", "or_", "not_", "is_")):
        return True
    return bool(argument(node, _INPLACE_POSITION.get(name, len(node.args)), "inplace"))


def written(node: fx.Node) -> list[fx.Node]:
    """The inputs that a node may write to."""
    renormalizes = name_of(node) == "embedding" and argument(node, 3, "max_norm") is not None
    opaque = torch_internals.is_higher_order(node.target)
    if (
        renormalizes
        or opaque
        or ("::" in name_of(node) and torch_internals.schema_writes(node.target))
    ):
        return node.all_input_nodes
    targets = [node.kwargs.get("out"), node.args[:1] if is_in_place(node) else None]
    return [each for each in tree_leaves(targets) if isinstance(each, fx.Node)]


def storage_of(node: fx.Node) -> Any:
    """Equal for nodes whose values share memory."""
    value = local(example(node))
    wrapper = isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")
    return value.untyped_storage() if wrapper or torch_internals.is_plain(value) else node


def stretches(graph: fx.Graph) -> dict[fx.Node, int]:
    """Number the runs of nodes with no side effect between them. Work can move within a run."""
    numbers, current = {}, 0
    for node in graph.nodes:
        numbers[node] = current
        # Calls that switch autograd, autocast or streams have no example value.
        if node.op.startswith("call") and (written(node) or example(node) is None):
            current += 1
    return numbers


def same_sizes(first: Any, second: Any) -> bool:
    """Equality that adds no guard on a dynamic size."""
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def same_layout(first: Tensor, second: Tensor) -> bool:
    steps = zip(first.shape, first.stride(), second.stride(), strict=False)
    return same_sizes(first.shape, second.shape) and all(
        statically_known_true(size == 1) or statically_known_true(a == b) for size, a, b in steps
    )


def insert(before: fx.Node, target: Any, *args: Any, value: Any, **kwargs: Any) -> fx.Node:
    """A new call, attributed to the same module and source line as `before`."""
    graph = before.graph
    with graph.inserting_before(before):
        if isinstance(target, str):
            node = graph.call_method(target, args, kwargs)
        else:
            node = graph.call_function(target, args, kwargs)
    kept = ("nn_module_stack", "stack_trace", "custom")
    node.meta = {key: before.meta[key] for key in kept if key in before.meta}
    node.meta["example_value"] = value
    return node


def insert_item(before: fx.Node, source: fx.Node, index: int) -> fx.Node:
    return insert(before, operator.getitem, source, index, value=example(source)[index])


def insert_method(before: fx.Node, source: fx.Node, method: str, *args: Any) -> fx.Node:
    with torch_internals.fake_mode_of([example(source)]):
        value = getattr(example(source), method)(*args)
    return insert(before, method, source, *args, value=value)


def drop_unused(node: fx.Node) -> None:
    """Erase a chain of views or lookups, so that a weight is not even passed to compiled code."""
    while node.op != "placeholder" and not node.users and node.all_input_nodes:
        source = node.all_input_nodes[0]
        node.graph.erase_node(node)
        node = source


def replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def needs_grad(node: fx.Node) -> bool:
    return any(isinstance(v, torch.Tensor) and v.requires_grad for v in tree_leaves(example(node)))
