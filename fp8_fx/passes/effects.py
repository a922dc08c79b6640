"""Side effects in a Dynamo graph, which holds in-place ops and switches of autograd mode.

A call counts as harmless only if it is known to be: from its operator's schema, or from the lists
here. Any other call may write to all of its inputs, and no pass moves work across it.
"""

import inspect
from collections.abc import Collection

from torch import fx

from fp8_fx.compat.graphs import is_plain
from fp8_fx.compat.tensors import tree_leaves, written_arguments
from fp8_fx.passes.nodes import example, name_of, storage_of

# Python operators that write to their left operand.
_AUGMENTED = {
    *("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift", "setitem"),
}
# Calls that only read, and have no ATen operator of the same name to say so.
_READ_ONLY = {
    *("getitem", "truediv", "floordiv", "mod", "pos", "invert", "and_", "or_", "not_", "xor"),
    *("and", "or", "radd", "rmul", "rtruediv", "rpow", "rmatmul", "lshift", "rshift"),
    *("float", "half", "bfloat16", "double", "long", "int", "bool", "type", "cpu", "cuda"),
    *("tensor", "as_tensor", "sym_float", "sym_int", "sym_max", "sym_min", "sym_sum", "sym_not"),
    *("interpolate", "normalize", "multi_head_attention_forward", "grouped_mm", "_get_data_attr"),
    *("to_local", "from_local", "redistribute"),
}
# Python functions in these modules do what the ATen operator of their name does. Elsewhere a name
# proves nothing: `torch.nn.init.normal` writes, and `aten::normal` does not.
_ATEN_WRAPPERS = ("torch", "torch.functional", "torch.nn.functional", "torch._tensor")


def can_move(one: fx.Node, other: fx.Node) -> bool:
    """Whether nothing between two nodes writes, or switches autograd, autocast or streams."""
    return _written_between(one, other) == []


def can_repeat(lookup: fx.Node, later: fx.Node) -> bool:
    """Whether `later` can read the inputs of `lookup` in place of its result.

    Unlike `can_move`, it allows writes to other tensors that the graph has made itself.
    """
    targets = _written_between(lookup, later)
    if targets is None:
        return False
    # Inputs that were apart when the graph was traced may share memory in another call.
    kept = [lookup, *lookup.all_input_nodes, *lookup.graph.find_nodes(op="placeholder")]
    for target in targets:
        overlaps = any(storage_of(target) is storage_of(node) for node in kept)
        if overlaps or not is_plain(example(target)):
            return False
    return True


def _written_between(one: fx.Node, other: fx.Node) -> list[fx.Node] | None:
    """None if a call between the two has unknown effects, or switches a mode."""
    found: list[fx.Node] = []
    node, last = sorted((one, other))
    while node is not last and (node := node.next) is not last:
        if node.op.startswith("call"):
            # Calls that switch a mode return no value.
            targets = None if example(node) is None else _targets(node)
            if targets is None:
                return None
            found += targets
    return found


def written(node: fx.Node) -> list[fx.Node]:
    """The inputs that a node may write to."""
    targets = _targets(node) if node.op.startswith("call") else []
    return node.all_input_nodes if targets is None else targets


def _targets(node: fx.Node) -> list[fx.Node] | None:
    """The inputs that a call writes to, or None if its effects are unknown."""
    name, home = name_of(node), getattr(node.target, "__module__", None) or ""
    if node.target is getattr or home == "math" or home.startswith("fp8_fx."):
        return []
    arguments = dict(node.kwargs)
    if inspect.isfunction(node.target) and name not in _READ_ONLY and home not in _ATEN_WRAPPERS:
        return None
    if inspect.isfunction(node.target):
        arguments |= zip(inspect.signature(node.target).parameters, node.args, strict=False)

    places: Collection[int | str] | None = () if name in _READ_ONLY else written_arguments(name)
    # Only the Python wrappers know these two flags. `max_norm` rescales an embedding's rows.
    if name in _AUGMENTED or arguments.get("inplace"):
        places = {0}
    if places is None or arguments.get("max_norm") is not None:
        return None
    keywords = [arguments.get(place) for place in {*places, "out"} if isinstance(place, str)]
    positions = [place for place in places if isinstance(place, int)]
    if any(place >= len(node.args) for place in positions):  # It was passed by keyword.
        return None
    targets = tree_leaves([keywords, [node.args[place] for place in positions]])
    return [target for target in targets if isinstance(target, fx.Node)]
