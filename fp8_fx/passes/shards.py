"""Open up linears on DTensors, so that later passes see a product of local tensors.

y = linear(x, w, b)   ->   y = from_local(linear(to_local(x), to_local(w), to_local(b)))

Where the product is a partial sum, only the first rank adds the bias. With autograd off, a
`from_local` before and a `to_local` after cancel against these, and a row-parallel layer becomes

y = all_reduce(linear(x, to_local(w))) + to_local(b)
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fp8_fx.compat.graphs import fake_mode_of
from fp8_fx.compat.sharding import collectives, is_sharded
from fp8_fx.passes import nodes
from fp8_fx.passes.forms import product_at
from fp8_fx.passes.nodes import example, name_of


class Layout(NamedTuple):
    """Placements along one dimension of the mesh, or tuples of them for all."""

    x: Any
    x_grad: Any
    weight_grad: Any
    bias: Any
    bias_grad: Any
    output: Any


def open_shards(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if name_of(node) == "linear" and is_sharded(example(node)):
            layout = _layout_of(node)
            if layout is not None:  # The matcher reports a call that stays closed.
                _localize(node, layout)


def _layout_of(node: fx.Node) -> Layout | None:
    from torch.distributed.tensor import Partial, Replicate, Shard

    product = product_at(node)
    x, weight, bias = map(example, (product.x, product.operand, product.bias))
    operands = [operand for operand in (x, weight, bias) if operand is not None]
    if not all(map(is_sharded, operands)) or weight.ndim != 2 or not product.plain:
        return None
    whole, part, last = Replicate(), Partial(), Shard(x.ndim - 1)
    # For each dimension of the mesh: how the weight is held, the input given, the output wanted.
    layouts = []
    for held, given, wanted in zip(
        weight.placements, x.placements, example(node).placements, strict=True
    ):
        if held == Shard(0):  # column-parallel
            layout = Layout(
                x=whole, x_grad=part, weight_grad=held, bias=held, bias_grad=held, output=last
            )
        elif held == Shard(1):  # row-parallel
            layout = Layout(
                x=last, x_grad=last, weight_grad=held, bias=whole, bias_grad=part, output=part
            )
        elif held == whole and type(given) is Shard and given != last:  # Ranks share out tokens.
            layout = Layout(
                x=given, x_grad=given, weight_grad=part, bias=whole, bias_grad=part, output=given
            )
        elif held == whole:
            layout = Layout(*[whole] * 6)
        else:
            return None
        if wanted.is_partial() and wanted != layout.output:
            return None
        layouts.append(layout)
    return Layout(*zip(*layouts, strict=True))


def _localize(node: fx.Node, layout: Layout) -> None:
    x, weight, _, bias, *_ = product_at(node)
    result, mesh = example(node), example(weight).device_mesh
    tracked = nodes.needs_grad(node)
    summed = [at for at, placement in enumerate(layout.output) if placement.is_partial()]
    local_x = None if tracked else _source_of(x, layout.x)
    local_x = local_x or _to_local(node, x, layout.x, layout.x_grad)
    local_weight = _to_local(node, weight, example(weight).placements, layout.weight_grad)
    bias = bias and _to_local(node, bias, layout.bias, layout.bias_grad)

    def product(bias: fx.Node | None) -> fx.Node:
        shape = (*example(local_x).shape[:-1], len(example(local_weight)))
        value = example(local_x).new_empty(shape, dtype=result.dtype).requires_grad_(tracked)
        return nodes.insert(node, F.linear, local_x, local_weight, bias, value=value)

    last = None if tracked else _end_of(node, layout.output)
    if last is not None:
        y = product(None if summed else bias)
        for at in summed:
            reduce, wait = collectives()
            y = _call(node, reduce, y, "sum", mesh.get_group(at).group_name)
            y = _call(node, wait, y)
        if summed and bias:
            if example(bias).dtype != result.dtype:  # under autocast
                bias = nodes.insert_method(node, bias, "to", result.dtype)
            y = _call(node, operator.add, y, bias)
        last.replace_all_uses_with(y)
        nodes.drop_unused(last)
        return

    if bias and any(mesh.get_local_rank(at) for at in summed):
        # Not None: every rank must have a gradient to take part in its sum.
        bias = _call(node, operator.mul, bias, 0)
    wrap, width, placements = type(result).from_local, result.shape[-1], result.placements

    def from_local(y: Tensor, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], width)
        stride = torch.empty(shape, device="meta").stride()
        whole = wrap(y, mesh, layout.output, shape=shape, stride=stride)
        return whole if placements == layout.output else whole.redistribute(placements=placements)

    nodes.replace(node, nodes.insert(node, from_local, product(bias), x, value=result))


def _call(before: fx.Node, target: Callable[..., Any], *args: Any) -> fx.Node:
    examples: Any = fx.map_arg(args, example)
    with fake_mode_of(examples[:1]):
        return nodes.insert(before, target, *args, value=target(*examples))


def _to_local(
    before: fx.Node, source: fx.Node, placements: Sequence[Any], grad_placements: Sequence[Any]
) -> fx.Node:
    def to_local(tensor: Any) -> Tensor:  # A closure, because a graph's code cannot spell these.
        if tensor.placements != placements:
            tensor = tensor.redistribute(placements=placements)
        return tensor.to_local(grad_placements=grad_placements)

    return _call(before, to_local, source)


def _source_of(x: fx.Node, placements: Sequence[Any]) -> fx.Node | None:
    """The plain tensor that `x` merely wraps."""
    dtype = example(x).dtype
    while name_of(x) in ("redistribute", "from_local") and example(x).placements == placements:
        x = x.all_input_nodes[0]
        if not is_sharded(example(x)):
            return x if example(x).dtype == dtype else None
    return None


def _end_of(node: fx.Node, placements: Sequence[Any]) -> fx.Node | None:
    """The `to_local` that is the only use of `node`, with at most an all-reduce between."""
    from torch.distributed.tensor import Replicate

    wanted = tuple(Replicate() if placement.is_partial() else placement for placement in placements)
    dtype = example(node).dtype
    while len(node.users) == 1 and example(node).dtype == dtype:
        (user,) = node.users
        if name_of(user) == "to_local" and example(node).placements == wanted:
            return user
        if name_of(user) != "redistribute":
            break
        node = user
    return None
