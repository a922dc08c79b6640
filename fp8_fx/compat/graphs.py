"""Reading and copying Dynamo's graphs."""

import logging
import re
from collections.abc import Sequence
from traceback import FrameSummary
from typing import Any

import torch
from torch import fx
from torch._dynamo.source import SyntheticLocalSource
from torch._guards import detect_fake_mode, tracing
from torch._logging import trace_structured
from torch._subclasses.fake_tensor import FakeTensor

from fp8_fx.compat import relying_on_torch

_PART = re.compile(r"""\['(.*?)'\]|\["(.*?)"\]|\[(\d+)\]|\[slice\(.*?\)\]|\.([^.\[]+)""")
_CONTAINERS = ("", "_modules", "_parameters", "_buffers")
_log = logging.getLogger("fp8_fx.passes")


def is_plain(example: object) -> bool:
    """Whether an example value stands for an ordinary dense tensor."""
    return (
        isinstance(example, FakeTensor)
        and example.layout == torch.strided
        and not example.is_nested
        and not torch._C._functorch.is_functorch_wrapped_tensor(example)
    )


def size_hint(size: int | torch.SymInt) -> int:
    """A size's value in the call that was traced. Adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def is_static(placeholder: fx.Node) -> bool:
    """Parameters and buffers: inputs that CUDA graphs read in place."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def make_static(placeholder: fx.Node) -> None:
    placeholder._dynamo_source = SyntheticLocalSource(placeholder.name)  # type: ignore[attr-defined]
    placeholder.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}


@relying_on_torch(to="name a graph's inputs")
def path_of(placeholder: fx.Node) -> tuple[str, ...]:
    """The attributes and keys by which the traced frame reaches an input."""
    source = placeholder._dynamo_source  # type: ignore[attr-defined]
    return (split_path(source.name) if source else ()) or (placeholder.name,)


def split_path(path: str) -> tuple[str, ...]:
    """`L['self']._modules['fc'].0` becomes self, fc, 0."""
    path = re.sub(r"\.\w+\.__self__", "", path)  # the way through a module's own method
    return tuple(part for part in map("".join, _PART.findall(path)) if part not in _CONTAINERS)


def copy_graph(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that keeps its static inputs and holds no real tensor, also in nested graphs."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        copy.meta.pop("grapharg", None)
        if hasattr(node, "_dynamo_source"):
            copy._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    result = fx.GraphModule(module, graph)
    result.meta.update(module.meta)
    if hasattr(module, "_param_name_to_source"):
        result._param_name_to_source = module._param_name_to_source
    for name, child in result.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(result, name, copy_graph(child))
    return result


def log_graph(name: str, module: fx.GraphModule) -> None:
    """For `TORCH_TRACE` and for `TORCH_LOGS=+fp8_fx.passes`. It is free if both are off."""

    def code() -> str:
        return module.print_readable(print_output=False, include_stride=True, include_device=True)

    artifact = {"name": f"fp8_fx_{name}", "encoding": "string"}
    trace_structured("artifact", metadata_fn=lambda: artifact, payload_fn=code)
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("%s\n%s", name, code())


def graph_break_of(graph: object) -> tuple[str, FrameSummary] | None:
    """The reason and the innermost user frame, if a graph break ended this graph."""
    ending = getattr(graph, "compile_subgraph_reason", None)
    if ending and ending.graph_break and ending.user_stack:
        return ending.reason, ending.user_stack[-1]
    return None


def fake_mode_of(examples: Sequence[object]) -> Any:
    """The mode that Dynamo traced with, which is not the one it leaves for the backend."""
    with tracing(None):
        return detect_fake_mode(examples)
