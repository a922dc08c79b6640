"""One Dynamo graph, which may serve many models and many blocks of each.

Weights are inputs of that graph, so nothing about one weight is baked in. Each set of weights
gets a binding, and each combination of settings gets a compiled variant.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fp8_fx.backend import bypasses
from fp8_fx.backend.decisions import Uses, decide, describe, plan
from fp8_fx.backend.naming import Scope, find_scope
from fp8_fx.backend.options import Options
from fp8_fx.compat import inductor
from fp8_fx.compat.graphs import copy_graph, graph_break_of, is_plain, is_static, log_graph, path_of
from fp8_fx.compat.inductor import (
    LateTracing,
    as_static_example,
    cache_tag,
    compile_lock,
    source_hash,
)
from fp8_fx.compat.sharding import is_sharded, local
from fp8_fx.formats.format import as_bytes
from fp8_fx.model import records
from fp8_fx.ops.usage import Usage, usage_of
from fp8_fx.passes import nodes
from fp8_fx.passes.linears import WeightPlan
from fp8_fx.passes.match import survey
from fp8_fx.passes.origins import is_weight
from fp8_fx.passes.pipeline import Rewrite, Rewritten, open_up
from fp8_fx.weights.copies import FP8Copy, fp8_copy_of
from fp8_fx.weights.tensor import FP8Weight
from fp8_fx.weights.watch import Watch, read_only, watches


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda inputs: [inputs[position] for position in positions]


def _unbind(graph: "weakref.ref[CompiledGraph]", key: tuple[int, ...], *_: object) -> None:
    if (alive := graph()) is not None:
        alive.bindings.pop(key, None)


@dataclass
class Variant:
    """The graph, rewritten and compiled for one combination of its weights' settings."""

    rewritten: Rewritten
    record: records.Graph
    compiled: Callable[..., Any]
    # For a variant compiled after Dynamo fixed its guards: whether inputs suit `compiled`.
    suits: Callable[[Sequence[Any]], bool] | None

    def __post_init__(self) -> None:
        self.pick_kept = _picker(self.rewritten.kept)


class _Converted(NamedTuple):
    """A weight that is an `FP8Weight`, as it was when it was bound."""

    position: int
    codes: Tensor
    usage: Usage
    rescalings: int


@dataclass
class Binding:
    """A variant, with the codes and scales of one set of weights."""

    variant: Variant
    quantized: list[Tensor]
    fp8_copies: list[tuple[int, FP8Copy]]
    converted: list[_Converted]
    anchors: list[weakref.ref[Any]]  # The death of any of these retires the binding.
    watches_seen: int = -1
    # Inputs that the compiled code reads although they are watched for writes.
    watched: list[tuple[int, Watch]] = field(default_factory=list)

    def update(self, inputs: Sequence[Any]) -> bool:
        """Requantize what has changed. False if a weight is not the one that was bound."""
        for position, fp8_copy in self.fp8_copies:
            weight = inputs[position]
            if not fp8_copy.is_current(weight):
                if not fp8_copy.follows(weight):
                    return False
                fp8_copy.update(weight)
        for position, codes, usage, rescalings in self.converted:
            if inputs[position].codes is not codes or usage.rescalings != rescalings:
                return False
        return True


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, options: Options, options_key: str) -> None:
        self.options, self.options_key = options, options_key
        self.before = copy_graph(module)
        log_graph("before_passes", self.before)
        self.opened = copy_graph(module)
        open_up(self.opened)
        ending = graph_break_of(module)
        self.graph_break = records.GraphBreak.at(*ending) if ending else None

        inputs = self.opened.graph.find_nodes(op="placeholder")
        found = survey(self.opened)
        self.uses = Uses(found, inputs)
        self.paths = {at: ".".join(path_of(inputs[at])) for at in self.uses.positions}
        self.weights = [at for at, node in enumerate(inputs) if is_weight(node)]
        self.pick_weights = _picker(self.weights)
        self.sharded = any(is_sharded(nodes.example(node)) for node in inputs)
        self.only_read = [
            position
            for position, node in enumerate(inputs)
            if (is_weight(node) or is_static(node))
            and is_plain(local(nodes.example(node)))
            and nodes.storage_of(node) not in found.written
        ]
        self.late = LateTracing([nodes.example(node) for node in inputs])
        self.variants: dict[tuple[tuple[int, WeightPlan], ...], Variant] = {}
        self.bindings: dict[tuple[int, ...], Binding] = {}

    def run(self, *inputs: Any) -> Any:
        binding = self.bindings.get(tuple(map(id, self.pick_weights(inputs))))
        held = [*map(local, inputs)] if self.sharded else inputs
        if binding is None or not binding.update(held):
            binding = self.bind(inputs)
        variant = binding.variant
        if binding.watches_seen != Watch.created:
            self._find_watched_inputs(binding, held)
        function = variant.compiled
        if variant.suits is not None and not variant.suits(inputs):
            function = variant.rewritten.module
        if not binding.watched:
            return function(*variant.pick_kept(inputs), *binding.quantized)
        watched = [(held[position], watch) for position, watch in binding.watched]
        return read_only(watched, lambda: function(*variant.pick_kept(inputs), *binding.quantized))

    def _find_watched_inputs(self, binding: Binding, inputs: Sequence[Any]) -> None:
        """Such as an embedding that is tied to a head, which may be in another graph."""
        seen, kept = Watch.created, set(binding.variant.rewritten.kept)
        watched = []
        for position in self.only_read:
            if position in kept and (watch := watches.get(inputs[position].untyped_storage())):
                watched.append((position, watch))
        binding.watched = watched
        binding.watches_seen = seen

    def bind(self, inputs: Sequence[Any], tracing: bool = False) -> Binding:
        weights = {position: inputs[position] for position in self.uses.positions}
        scope = find_scope(weights, self.paths, self.options.recipe)
        decisions = decide(self.uses, weights, scope, self.options.strict)
        plans = plan(decisions, weights)
        with compile_lock:
            variant = self.variants.get(tuple(plans.items()))
            passes = Rewrite(self.opened, plans, self.options.kernel, self.options.fusions)
            rewritten = variant.rewritten if variant else passes.run()
            quantized, fp8_copies, converted = self._codes_and_scales(
                rewritten, plans, weights, scope
            )
            if variant is None:
                variant = self._compile(rewritten, passes, inputs if tracing else None, quantized)
                self.variants[tuple(plans.items())] = variant

        copies = {at: fp8_copy.quantized.codes for at, fp8_copy in fp8_copies}
        layers = describe(
            self.uses, weights, scope, decisions, rewritten, self.options.kernel, copies
        )
        names = {position: places[0].layer for position, places in scope.places.items()}
        modules = scope.catalog.modules
        records.add(scope.owner, modules, self.options_key, variant.record, names, layers)
        bypasses.note_generate(scope, self.options_key)
        if variant.record.bypass:
            bypasses.note(scope, self.options_key, variant.record.bypass)

        key = tuple(map(id, self.pick_weights(inputs)))
        paths = [place.path for places in scope.places.values() for place in places]
        holders = [modules[path] for path in paths if path in modules]
        unbind = functools.partial(_unbind, weakref.ref(self), key)
        for holder in holders:
            records.unbinders.setdefault(holder, {})[id(self), key] = unbind
        living = [*holders, *(local(inputs[at]).untyped_storage() for at in self.weights)]
        anchors = [weakref.ref(thing, unbind) for thing in living]
        binding = self.bindings[key] = Binding(variant, quantized, fp8_copies, converted, anchors)
        return binding

    def _codes_and_scales(
        self,
        rewritten: Rewritten,
        plans: dict[int, WeightPlan],
        weights: dict[int, Tensor],
        scope: Scope,
    ) -> tuple[list[Tensor], list[tuple[int, FP8Copy]], list[_Converted]]:
        """The inputs that the passes added, and the weights behind them, by their kind."""
        sources: dict[tuple[int, bool, object], FP8Copy | FP8Weight] = {}
        quantized = []
        for position, window, name in rewritten.added:
            weight, place = local(weights[position]), scope.places[position][0]
            transposed = window is not None and window.transposed
            matrix = window.matrix if window else None
            key = position, transposed, matrix
            if isinstance(weight, FP8Weight):
                sources[key] = weight
            elif key not in sources:
                owner, setting = scope.catalog.modules.get(place.path), plans[position].setting
                sources[key] = fp8_copy_of(
                    owner, place.attribute, weight, setting.weight_format, transposed, matrix
                )
            whole = sources[key].quantized
            with torch.inference_mode(False):
                part = whole.channels(window.start, window.stop) if window else whole
                quantized.append(as_bytes(part.tensors[name]))
        fp8_copies, converted = [], []
        for (position, *_), source in sources.items():
            if isinstance(source, FP8Copy):
                fp8_copies.append((position, source))
            else:
                usage = usage_of(source.codes)
                converted.append(_Converted(position, source.codes, usage, usage.rescalings))
        return quantized, fp8_copies, converted

    def _compile(
        self,
        rewritten: Rewritten,
        passes: Rewrite,
        inputs: Sequence[Any] | None,
        quantized: list[Tensor],
    ) -> Variant:
        """`inputs` are Dynamo's examples, which exist only while it is tracing."""
        options = self.options
        record = records.Graph(self.before, rewritten.module, self.graph_break, passes.steps)
        if options.inductor is None:
            return Variant(rewritten, record, rewritten.module.forward, None)
        if inputs is not None:
            compiled = _lower(rewritten, inputs, quantized, options.inductor)
            return Variant(rewritten, record, compiled, None)
        with self.late.context():
            compiled = _lower(rewritten, self.late.examples, quantized, options.inductor)
        return Variant(rewritten, record, compiled, self.late.assumptions())


def _lower(
    rewritten: Rewritten,
    inputs: Sequence[Any],
    quantized: Sequence[Tensor],
    options: dict[str, Any],
) -> Callable[..., Any]:
    """`inputs` are examples of the original graph's inputs, and `quantized` of the added ones."""
    examples = [inputs[position] for position in rewritten.kept]
    examples += map(as_static_example, quantized)
    # Inductor may edit the graph it gets, and the report shows ours.
    module = copy_graph(rewritten.module)
    # Its caches know our ops by name only, but hold what they decomposed into.
    with cache_tag(f"fp8_fx {source_hash()}"):
        return inductor.lower(module, examples, options)
