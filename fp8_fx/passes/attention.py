"""Open up PyTorch's attention and encoder-layer calls, which hide their linears.

y = multi_head_attention_forward(q, k, v, ...)   ->   qkv = linear(q, ...); ...; y = linear(...)
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fp8_fx.ops.attention import SPELLED_OUT, Unsupported
from fp8_fx.passes import nodes
from fp8_fx.passes.recording import Recorder


def open_attention(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if nodes.name_of(node) in SPELLED_OUT:
            recorder = Recorder(node)
            try:
                _spell_out(node, recorder)
            except Unsupported:  # The matcher reports the weights of a call that stays closed.
                recorder.discard()


def _fixed_example(node: fx.Node) -> Any:
    """Under `dynamic=True` even the dropout rate is symbolic. Reading it guards on its value."""
    value = nodes.example(node)
    if isinstance(value, torch.SymFloat):
        return float(value)
    if isinstance(value, torch.SymBool):
        return bool(value)
    return int(value) if isinstance(value, torch.SymInt) else value


def _spell_out(node: fx.Node, recorder: Recorder) -> None:
    expected = nodes.example(node)
    single = isinstance(expected, Tensor)
    unpacked = single or all(user.target is operator.getitem for user in node.users)
    if not unpacked:
        raise Unsupported
    args, kwargs = fx.map_arg((node.args, node.kwargs), _fixed_example)
    with recorder.recording(like=expected if single else expected[0]):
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
