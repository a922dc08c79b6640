"""Which values of a graph are weights, or are made of weights alone."""

import enum
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx

from fp8_fx.compat.graphs import is_static
from fp8_fx.compat.tensors import tree_leaves
from fp8_fx.passes.nodes import example, name_of

# For each value that depends on no activation, the weights that it comes from.
Origins = Mapping[fx.Node, tuple[fx.Node, ...]]


class Role(enum.Enum):
    """What an input of a graph is. A body's inputs do not show that, so its caller says it."""

    WEIGHT = enum.auto()
    CONSTANT = enum.auto()
    ACTIVATION = enum.auto()


def is_weight(node: fx.Node) -> bool:
    """Parameters, and buffers that are matrices: larger static inputs are KV caches."""
    value = example(node)
    if node.op != "placeholder" or not isinstance(value, Tensor):
        return False
    if isinstance(value, torch.nn.Parameter):
        return value.ndim >= 2
    return is_static(node) and value.ndim == 2


def role_of(operand: object, origins: Origins) -> Role:
    if not isinstance(operand, fx.Node):
        return Role.CONSTANT
    if operand not in origins:
        return Role.ACTIVATION
    return Role.WEIGHT if origins[operand] else Role.CONSTANT


def _own_role(node: fx.Node) -> Role:
    if is_weight(node):
        return Role.WEIGHT
    is_constant = is_static(node) or not isinstance(example(node), Tensor)
    return Role.CONSTANT if is_constant else Role.ACTIVATION


def find_origins(graph: fx.Graph, roles: Sequence[Role] | None = None) -> Origins:
    """`roles` has one for each input."""
    inputs = graph.find_nodes(op="placeholder")
    origins: dict[fx.Node, tuple[fx.Node, ...]] = {}
    for node, role in zip(inputs, map(_own_role, inputs) if roles is None else roles, strict=True):
        if role is not Role.ACTIVATION:
            origins[node] = (node,) if role is Role.WEIGHT else ()
    for node in graph.nodes:
        if node.op == "placeholder":
            continue
        if not any(isinstance(value, Tensor) for value in tree_leaves(example(node))):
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
