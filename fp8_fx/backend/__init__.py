"""The entry point of `torch.compile(model, backend="fp8_fx")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fp8_fx import torch_internals
from fp8_fx.backend.compiled import CompiledGraph
from fp8_fx.backend.options import parse_options, snapshot
from fp8_fx.records import options_key


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    name: str | None = None,  # a label for profiles, which newer torch versions pass
) -> Callable[..., Any]:
    graph = CompiledGraph(module, parse_options(options, mode), options_key(options, mode))
    if options:
        torch_internals.replace_backend_options(snapshot(options))
    # DistributedDataParallel passes fake examples, so its graphs are bound on their first call.
    if not any(map(torch_internals.is_plain, example_inputs)):
        graph.bind(example_inputs, tracing=True)
    return graph.run


# An installed package is found through its entry point; a bare checkout is not.
if "fp8_fx" not in torch.compiler.list_backends():
    torch_internals.register_backend(compile_graph, name="fp8_fx")
