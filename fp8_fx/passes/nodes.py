"""Reading and editing the nodes of a Dynamo graph."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fp8_fx.compat.graphs import fake_mode_of, is_plain
from fp8_fx.compat.sharding import local
from fp8_fx.compat.tensors import operator_name, tree_leaves


def example(node: object) -> Any:
    """The fake value that Dynamo computed for a node."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def name_of(node: fx.Node) -> str:
    """One name for the function, method, operator and ATen spellings of a PyTorch call."""
    if node.op == "call_method":
        name = str(node.target)
        return name.strip("_") if name.startswith("__") else name
    if node.op != "call_function":
        return ""
    if registered := operator_name(node.target):
        return registered
    home = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    name = getattr(node.target, "__name__", "") if home in ("torch", "_operator") else ""
    # Some torch versions wrap DTensor's methods in functions such as `prim_to_local`.
    return name.replace(" ", "_").removeprefix("prim_")


def argument(node: fx.Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def storage_of(node: fx.Node) -> object:
    """Equal for nodes whose values share memory."""
    value = local(example(node))
    wrapper = isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")
    return value.untyped_storage() if wrapper or is_plain(value) else node


def same_sizes(first: Sequence[int], second: Sequence[int]) -> bool:
    """Equality that adds no guard on a dynamic size."""
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def same_layout(first: Tensor, second: Tensor) -> bool:
    steps = zip(first.shape, first.stride(), second.stride(), strict=False)
    return same_sizes(first.shape, second.shape) and all(
        statically_known_true(size == 1) or statically_known_true(a == b) for size, a, b in steps
    )


def insert(
    before: fx.Node, target: str | Callable[..., Any], *args: Any, value: Any, **kwargs: Any
) -> fx.Node:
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
    with fake_mode_of([example(source)]):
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
    return any(
        isinstance(value, Tensor) and value.requires_grad for value in tree_leaves(example(node))
    )
