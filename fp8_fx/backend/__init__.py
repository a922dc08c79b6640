"""The entry point of `torch.compile(model, backend="fp8_fx")`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx

from fp8_fx import records, torch_internals
from fp8_fx.backend import lapses
from fp8_fx.backend.compiled import CompiledGraph
from fp8_fx.backend.naming import find_scope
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
    return _bound(graph, example_inputs)


def rewrite_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """A backend that stops short of Inductor, and runs the rewritten graph as it is."""
    options = dataclasses.replace(parse_options(None, None), inductor=None)
    return _bound(CompiledGraph(module, options, options_key()), example_inputs)


def _bound(graph: CompiledGraph, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    # DistributedDataParallel passes fake examples, so its graphs are bound on their first call.
    if not any(map(torch_internals.is_plain, example_inputs)):
        graph.bind(example_inputs, tracing=True)
    return graph.run


def _record_break(ending: tuple[str, Any], backend: Any, arguments: dict[str, Any]) -> None:
    if lapses.is_ours(backend):
        ledger = records.open_ledger(find_scope({}, {}, None).owner, options_key(**arguments))
        ledger.graph_breaks[records.GraphBreak.at(*ending)] = None


def _record_limit(code: CodeType, backend: Any, arguments: dict[str, Any]) -> None:
    if lapses.is_ours(backend):
        lapses.note_recompile_limit(find_scope({}, {}, None), options_key(**arguments), code)


torch_internals.watch_graph_breaks(_record_break)
torch_internals.watch_recompile_limit(_record_limit)

# An installed package is found through its entry point; a bare checkout is not.
if "fp8_fx" not in torch.compiler.list_backends():
    torch_internals.register_backend(compile_graph, name="fp8_fx")
