"""Write nodes as ordinary PyTorch code: it runs on example values, and each call is recorded."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from fp8_fx.compat.graphs import fake_mode_of
from fp8_fx.compat.tensors import tree_leaves, tree_map_only
from fp8_fx.passes import nodes


class Recorder(TorchFunctionMode):
    """Runs calls on example values, and adds each to the graph ahead of `anchor`."""

    def __init__(self, anchor: fx.Node, more_inputs: Iterable[fx.Node] = ()) -> None:
        """The calls may read the anchor's inputs, and `more_inputs`."""
        self.anchor = anchor
        self.nodes = {
            id(nodes.example(node)): node for node in (*anchor.all_input_nodes, *more_inputs)
        }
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

    @contextlib.contextmanager
    def recording(self, like: Tensor) -> Iterator[None]:
        """In the modes that gave the result `like`: the graph may switch autocast or autograd."""
        values = map(nodes.example, self.anchor.all_input_nodes)
        inputs = [value for value in values if isinstance(value, Tensor)]
        casts = any(x.dtype != like.dtype for x in inputs if x.is_floating_point())
        casts = casts and like.dtype.itemsize == 2
        with (
            fake_mode_of(inputs),
            torch.autocast(like.device.type, like.dtype if casts else None, casts, False),
            torch.set_grad_enabled(like.requires_grad),
            self,
        ):
            yield

    def discard(self) -> None:
        for node in reversed(self.added):
            self.anchor.graph.erase_node(node)

    def _keep(self, node: fx.Node) -> fx.Node:
        self.added.append(node)
        self.nodes[id(nodes.example(node))] = node
        return node
