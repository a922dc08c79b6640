"""Open up PyTorch's attention and encoder-layer calls, which hide their linears.

y = multi_head_attention_forward(q, k, v, ...)   ->   qkv = linear(q, ...); ...; y = linear(...)
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from fp8_fx.compat.graphs import fake_mode_of
from fp8_fx.compat.tensors import tree_leaves, tree_map_only
from fp8_fx.ops.attention import SPELLED_OUT, Unsupported
from fp8_fx.passes import nodes


class _Recorder(TorchFunctionMode):
    """Runs calls on example values, and adds each to the graph ahead of `anchor`."""

    def __init__(self, anchor: fx.Node) -> None:
        self.anchor = anchor
        self.nodes = {id(nodes.example(node)): node for node in anchor.all_input_nodes}
        self.added: list[fx.Node] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        parts = tree_leaves(result)
        if not any(isinstance(part, Tensor) for part in parts) or id(result) in self.nodes:
            return result
        args, kwargs = tree_map_only(
            Tensor, lambda value: self.nodes[id(value)], (args, kwargs or {})
        )
        is_method = getattr(Tensor, func.__name__, None) is func
        target = func.__name__ if is_method else func
        node = self._keep(nodes.insert(self.anchor, target, *args, value=result, **kwargs))
        if not isinstance(result, Tensor):
            for index in range(len(parts)):
                self._keep(nodes.insert_item(self.anchor, node, index))
        return result

    def _keep(self, node: fx.Node) -> fx.Node:
        self.added.append(node)
        self.nodes[id(nodes.example(node))] = node
        return node


def open_attention(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if nodes.name_of(node) in SPELLED_OUT:
            recorder = _Recorder(node)
            try:
                _spell_out(node, recorder)
            except Unsupported:  # The matcher reports the weights of a call that stays closed.
                for added in reversed(recorder.added):
                    graph.erase_node(added)


def _fixed_example(node: fx.Node) -> Any:
    """Under `dynamic=True` even the dropout rate is symbolic. Reading it guards on its value."""
    value = nodes.example(node)
    if isinstance(value, torch.SymFloat):
        return float(value)
    if isinstance(value, torch.SymBool):
        return bool(value)
    return int(value) if isinstance(value, torch.SymInt) else value


def _spell_out(node: fx.Node, recorder: _Recorder) -> None:
    inputs = [
        value for value in map(nodes.example, node.all_input_nodes) if isinstance(value, Tensor)
    ]
    expected = nodes.example(node)
    single = isinstance(expected, Tensor)
    unpacked = single or all(user.target is operator.getitem for user in node.users)
    if not unpacked:
        raise Unsupported
    first = expected if single else expected[0]
    # The graph may have switched autocast or autograd by the time it gets here.
    casts = any(x.dtype != first.dtype for x in inputs if x.is_floating_point())
    casts = casts and first.dtype.itemsize == 2
    args, kwargs = fx.map_arg((node.args, node.kwargs), _fixed_example)
    with (
        fake_mode_of(inputs),
        torch.autocast(first.device.type, first.dtype if casts else None, casts, False),
        torch.set_grad_enabled(first.requires_grad),
        recorder,
    ):
        results = SPELLED_OUT[nodes.name_of(node)](*args, **kwargs)

    pairs = {node: results} if single else {user: results[user.args[1]] for user in node.users}
    for old, result in pairs.items():
        if old.users and (result is None or result.dtype != nodes.example(old).dtype):
            raise Unsupported
    for old, result in pairs.items():
        if result is not None:
            old.replace_all_uses_with(recorder.nodes[id(result)])
        node.graph.erase_node(old)
    if not single:
        node.graph.erase_node(node)
