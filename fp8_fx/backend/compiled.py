"""One Dynamo graph, which may serve many models and many blocks of each.

Weights are inputs of that graph, so nothing about one weight is baked in. Each set of weights
gets a binding, and each combination of settings gets a compiled variant.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from fp8_fx import records, torch_internals
from fp8_fx.backend import lapses, lowering
from fp8_fx.backend.naming import Scope, find_scope
from fp8_fx.backend.options import Options
from fp8_fx.backend.verdicts import Uses, decide, describe, plan
from fp8_fx.passes import nodes
from fp8_fx.passes.attention import open_attention
from fp8_fx.passes.linears import Plan
from fp8_fx.passes.match import is_weight, survey
from fp8_fx.passes.pipeline import Rewritten, replay, rewrite
from fp8_fx.passes.shards import open_shards
from fp8_fx.problem import E4M3
from fp8_fx.sharding import is_sharded, local
from fp8_fx.weights.shadow import Shadow, shadow_of
from fp8_fx.weights.tensor import FP8Weight
from fp8_fx.weights.watch import Watch, read_only, watches

_graphs: "weakref.WeakSet[CompiledGraph]" = weakref.WeakSet()


def forget(model: nn.Module) -> None:
    """Drop a model's records, and make every graph look up names and recipes on its next call."""
    for graph in list(_graphs):
        graph.bindings.clear()
    for module in model.modules():
        records.ledgers.pop(module, None)


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda inputs: [inputs[position] for position in positions]


@dataclass
class Variant:
    rewritten: Rewritten
    record: records.Graph
    compiled: Callable[..., Any]
    # For a variant compiled after Dynamo fixed its guards: whether inputs suit `compiled`.
    suits: Callable[[Sequence[Any]], bool] | None

    def __post_init__(self) -> None:
        self.pick_kept = _picker(self.rewritten.kept)


@dataclass
class Binding:
    variant: Variant
    packed: list[Tensor]
    shadows: list[tuple[int, Shadow]]
    stored: list[tuple[int, Tensor]]  # the codes of weights that are FP8 already
    anchors: list[Any]  # weak references whose death retires this binding
    rescalings: int
    watches_seen: int = -1
    read: list[tuple[int, Watch]] = field(default_factory=list)

    def update(self, inputs: Sequence[Any]) -> bool:
        """Requantize what has changed. False if a weight is not the one that was bound."""
        for position, shadow in self.shadows:
            weight = inputs[position]
            if not shadow.is_current(weight):
                if not shadow.follows(weight):
                    return False
                shadow.update(weight)
        for position, codes in self.stored:
            if inputs[position].codes is not codes:
                return False
        return self.rescalings == FP8Weight.rescalings


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, options: Options, options_key: str) -> None:
        self.options, self.options_key = options, options_key
        self.before = torch_internals.copy_graph(module)
        self.opened = torch_internals.copy_graph(module)
        open_attention(self.opened.graph)
        open_shards(self.opened.graph)
        ending = torch_internals.graph_break(module)
        self.graph_break = records.GraphBreak.at(*ending) if ending else None

        inputs = self.opened.graph.find_nodes(op="placeholder")
        found = survey(self.opened)
        self.uses = Uses(found, inputs)
        self.sources = {at: torch_internals.source_of(inputs[at]) for at in self.uses.positions}
        self.weights = [at for at, node in enumerate(inputs) if is_weight(node)]
        self.pick_weights = _picker(self.weights)
        self.sharded = any(is_sharded(nodes.example(node)) for node in inputs)
        self.only_read = [
            position
            for position, node in enumerate(inputs)
            if (is_weight(node) or torch_internals.is_static(node))
            and torch_internals.is_plain(local(nodes.example(node)))
            and nodes.storage_of(node) not in found.written
        ]
        self.late = torch_internals.LateTracing([nodes.example(node) for node in inputs])
        self.variants: dict[tuple[tuple[int, Plan], ...], Variant] = {}
        self.bindings: dict[tuple[int, ...], Binding] = {}
        _graphs.add(self)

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
        if not binding.read:
            return function(*variant.pick_kept(inputs), *binding.packed)
        watched = [(held[position], watch) for position, watch in binding.read]
        return read_only(watched, lambda: function(*variant.pick_kept(inputs), *binding.packed))

    def _find_watched_inputs(self, binding: Binding, inputs: Sequence[Any]) -> None:
        """Such as an embedding that is tied to a head, which may be in another graph."""
        seen, kept = Watch.created, set(binding.variant.rewritten.kept)
        found = [
            (at, watches.get(inputs[at].untyped_storage())) for at in self.only_read if at in kept
        ]
        binding.read = [(position, watch) for position, watch in found if watch]
        binding.watches_seen = seen

    def bind(self, inputs: Sequence[Any], tracing: bool = False) -> Binding:
        weights = {position: inputs[position] for position in self.uses.positions}
        scope = find_scope(weights, self.sources, self.options.recipe)
        decisions = decide(self.uses, weights, scope, self.options.strict)
        rescalings, plans = FP8Weight.rescalings, plan(decisions, weights)
        with torch_internals.compile_lock:
            variant = self.variants.get(tuple(plans.items()))
            rewritten = variant.rewritten if variant else None
            if rewritten is None:
                rewritten = rewrite(self.opened, plans, self.options.kernel, self.options.fusions)
            packed, shadows, stored = self._pack(rewritten, plans, weights, scope)
            if variant is None:
                variant = self._compile(rewritten, plans, inputs if tracing else None, packed)
                self.variants[tuple(plans.items())] = variant

        copies = {at: shadow.packed.codes for at, shadow in shadows}
        layers = describe(
            self.uses, weights, scope, decisions, rewritten, self.options.kernel, copies
        )
        names = {position: places[0].layer for position, places in scope.places.items()}
        modules = scope.catalog.modules
        records.add(scope.owner, modules, self.options_key, variant.record, names, layers)
        lapses.note_generate(scope, self.options_key)
        if variant.record.lapse:
            lapses.note(scope, self.options_key, variant.record.lapse)

        key = tuple(map(id, self.pick_weights(inputs)))
        owners = [modules.get(p.path) for each in scope.places.values() for p in each]
        living = [
            *(each for each in owners if each is not None),
            *(local(inputs[at]).untyped_storage() for at in self.weights),
        ]
        bindings = self.bindings
        anchors = [weakref.ref(each, lambda _: bindings.pop(key, None)) for each in living]
        binding = bindings[key] = Binding(variant, packed, shadows, stored, anchors, rescalings)
        return binding

    def _pack(
        self, rewritten: Rewritten, plans: dict[int, Plan], weights: dict[int, Tensor], scope: Scope
    ) -> tuple[list[Tensor], list[tuple[int, Shadow]], list[tuple[int, Tensor]]]:
        sources: dict[tuple[int, bool], Shadow | FP8Weight] = {}
        packed = []
        for position, window, name in rewritten.added:
            weight, place = local(weights[position]), scope.places[position][0]
            key = position, window is not None and window.transposed
            if isinstance(weight, FP8Weight):
                sources[key] = weight
            elif key not in sources:
                owner, setting = scope.catalog.modules.get(place.path), plans[position].setting
                sources[key] = shadow_of(owner, place.attribute, weight, setting, key[1])
            whole = sources[key].packed
            with torch.inference_mode(False):
                part = getattr(whole.channels(*window[1:]) if window else whole, name)
                packed.append(part.view(torch.uint8) if part.dtype == E4M3 else part)
        shadows = [(at, each) for (at, _), each in sources.items() if isinstance(each, Shadow)]
        stored = [(at, w.codes) for (at, _), w in sources.items() if isinstance(w, FP8Weight)]
        return packed, shadows, stored

    def _compile(
        self, rewritten: Rewritten, plans: dict[int, Plan], inputs: Sequence[Any] | None,
        packed: list[Tensor],
    ) -> Variant:  # fmt: skip
        """`inputs` are Dynamo's examples, which exist only while it is tracing."""
        options = self.options
        passes = functools.partial(replay, self.opened, plans, options.kernel, options.fusions)
        record = records.Graph(self.before, rewritten.module, self.graph_break, passes)
        if options.inductor is None:
            return Variant(rewritten, record, rewritten.module.forward, None)
        if inputs is not None:
            compiled = lowering.lower(rewritten, inputs, packed, options.inductor)
            return Variant(rewritten, record, compiled, None)
        with self.late.context():
            compiled = lowering.lower(rewritten, self.late.examples, packed, options.inductor)
        return Variant(rewritten, record, compiled, self.late.assumptions())
