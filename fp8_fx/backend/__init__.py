"""The entry point of `torch.compile(model, backend="fp8_fx")`.

Importing this hooks into Dynamo, so the rest of the package leaves that to the backend's first use.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from traceback import FrameSummary
from types import CodeType
from typing import Any

from torch import fx

from fp8_fx.backend import bypasses
from fp8_fx.backend.compiled import CompiledGraph
from fp8_fx.backend.naming import running_scope
from fp8_fx.backend.options import parse_options, snapshot
from fp8_fx.compat.dynamo import (
    replace_backend_options,
    watch_checkpoints,
    watch_graph_breaks,
    watch_recompile_limit,
)
from fp8_fx.compat.graphs import is_plain
from fp8_fx.model import records
from fp8_fx.model.records import options_key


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
        replace_backend_options(snapshot(options))
    return _bound(graph, example_inputs)


def rewrite_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """A backend that stops short of Inductor, and runs the rewritten graph as it is."""
    options = dataclasses.replace(parse_options(None, None), inductor=None)
    return _bound(CompiledGraph(module, options, options_key()), example_inputs)


def _bound(graph: CompiledGraph, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    # DistributedDataParallel passes fake examples, so its graphs are bound on their first call.
    if not any(map(is_plain, example_inputs)):
        graph.bind(example_inputs, tracing=True)
    return graph.run


def _record_break(
    ending: tuple[str, FrameSummary], backend: object, arguments: dict[str, Any]
) -> None:
    if bypasses.is_ours(backend):
        owned = records.records_of(running_scope().owner, options_key(**arguments))
        owned.graph_breaks[records.GraphBreak.at(*ending)] = None


def _record_limit(code: CodeType, backend: object, arguments: dict[str, Any]) -> None:
    if bypasses.is_ours(backend):
        bypasses.note_recompile_limit(running_scope(), options_key(**arguments), code)


def _record_checkpoint(cause: str, arguments: dict[str, Any]) -> None:
    strict = bool((arguments.get("options") or {}).get("strict"))
    bypasses.note_checkpoint(running_scope(), options_key(**arguments), cause, strict)


watch_checkpoints(bypasses.is_ours, _record_checkpoint)
watch_graph_breaks(_record_break)
watch_recompile_limit(_record_limit)
