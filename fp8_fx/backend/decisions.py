"""Combine what the graph allows with what the recipe wants, and put the outcome on record."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor, fx, nn

from fp8_fx.backend.naming import Scope
from fp8_fx.compat.graphs import size_hint
from fp8_fx.compat.sharding import local
from fp8_fx.kernels.devices import gpu_of, scheme_on
from fp8_fx.model.catalog import OUTSIDE, Decision, Place
from fp8_fx.model.records import Layer, Reason
from fp8_fx.ops.usage import usage_of
from fp8_fx.passes import nodes
from fp8_fx.passes.linears import WeightPlan
from fp8_fx.passes.match import Match, Refusal, Survey
from fp8_fx.passes.pipeline import Rewritten
from fp8_fx.weights.packing import allocate, caveat, misfit
from fp8_fx.weights.tensor import FP8Weight


class Uses:
    """A survey's findings, by the position of the weight among the graph's inputs."""

    def __init__(self, survey: Survey, inputs: Sequence[fx.Node]) -> None:
        position = {node: index for index, node in enumerate(inputs)}
        self.matches: dict[int, list[Match]] = defaultdict(list)
        for match in survey.matches:
            self.matches[position[match.source]].append(match)
        self.refusals: dict[int, Refusal] = {}
        self.nameless: list[Refusal] = []  # of linears whose weight is no parameter or buffer
        for refusal in survey.refusals:
            if refusal.source is None:
                self.nameless.append(refusal)
            else:
                self.refusals[position[refusal.source]] = refusal
        self.positions = sorted({*self.matches, *self.refusals})


def decide(
    uses: Uses, weights: Mapping[int, Tensor], scope: Scope, strict: bool
) -> dict[int, Decision]:
    decisions = {}
    for position, weight in weights.items():
        places = scope.places[position]
        decision = _decide_for_weight(weight, places, scope)
        decision = _limited_by_graph(decision, local(weight), position, uses)
        if strict and decision.selected and decision.reason:
            raise _strict_error(places[0].layer, decision.reason)
        decisions[position] = decision
    if strict and uses.nameless:
        raise _strict_error(uses.nameless[0].node.name, uses.nameless[0].reason)
    return decisions


def _decide_for_weight(weight: Tensor, places: Sequence[Place], scope: Scope) -> Decision:
    decision, shard = scope.catalog.decide(weight, places), local(weight)
    if isinstance(shard, FP8Weight):  # The original is gone, so no recipe can undo this.
        key = decision.key if decision.setting == shard.setting else "(quantize_)"
        return Decision(key, shard.setting)
    if places[0].path == OUTSIDE and not isinstance(weight, nn.Parameter):
        why = "the weight is not a parameter or a buffer of the compiled model"
        return _refused(decision, Reason(why, "Register it as one."))
    gpu = gpu_of(shard.device)
    if decision.setting and not gpu.gains_from(decision.setting):
        why = f"{gpu.name} is too old for this scheme to be any faster"
        remedy = "Use the scheme 'int8'. To save only memory, call fp8_fx.quantize_."
        return _refused(decision, Reason(why, remedy))
    return decision


def _limited_by_graph(decision: Decision, shard: Tensor, position: int, uses: Uses) -> Decision:
    setting, matches = decision.setting, uses.matches.get(position, [])
    if setting is None:
        return decision
    if position in uses.refusals:
        reason = uses.refusals[position].reason
        if not matches:
            return _refused(decision, reason)
        decision = decision._replace(reason=Reason(f"in one use, {reason.why}", reason.remedy))
    for match in matches:
        inputs = match.window.stored_shape(shard.shape)[-1]
        if fault := misfit(setting, inputs):
            return _refused(decision, fault)
    return decision


def _refused(decision: Decision, reason: Reason) -> Decision:
    return decision._replace(setting=None, reason=reason)


def plan(decisions: Mapping[int, Decision], weights: Mapping[int, Tensor]) -> dict[int, WeightPlan]:
    plans = {}
    first_with_scale: dict[tuple[float, ...], int] = {}
    for position, decision in decisions.items():
        if decision.setting:
            weight = local(weights[position])
            scale = getattr(weight, "input_scale", None)
            first = None
            if scale is not None:
                first = first_with_scale.setdefault(tuple(scale.tolist()), position)
            plans[position] = WeightPlan(decision.setting, first, isinstance(weight, FP8Weight))
    return plans


def _strict_error(name: str, reason: Reason) -> RuntimeError:
    return RuntimeError(
        f"fp8_fx cannot rewrite {name!r}, and strict is on: {reason.why}. {reason.remedy} "
        "A recipe entry of None accepts it as it is."
    )


def describe(
    uses: Uses,
    weights: Mapping[int, Tensor],
    scope: Scope,
    decisions: Mapping[int, Decision],
    rewritten: Rewritten,
    kernel: str,
    copies: Mapping[int, Tensor],
) -> list[Layer]:
    """`copies` has the codes of the weights that keep their originals."""
    fused: dict[int, list[str]] = defaultdict(list)
    for note in rewritten.notes:
        fused[note.position] += note.fused
    layers = [_nameless(refusal) for refusal in uses.nameless]
    for position, decision in decisions.items():
        weight, matches = local(weights[position]), uses.matches.get(position, [])
        layer = _as_unquantized(weight, decision, position, uses)
        if setting := decision.setting:
            is_converted = isinstance(weight, FP8Weight)
            layer = dataclasses.replace(
                layer,
                scheme=scheme_on(gpu_of(weight.device), setting.scheme),
                bytes_after=allocate(layer.shape, setting.weight_format, "meta").nbytes,
                keeps_original=not is_converted,
                fused=tuple(dict.fromkeys(fused[position])),
                kernel=kernel,
                _usage=usage_of(weight.codes if is_converted else copies[position]),
            )
        for place in scope.places[position]:
            # A table that is only passed to an opaque op is most likely just looked up there.
            if matches or place.path == OUTSIDE or not scope.catalog.is_embedding(place):
                layers.append(dataclasses.replace(layer, name=place.layer))
    return layers


def _as_unquantized(weight: Tensor, decision: Decision, position: int, uses: Uses) -> Layer:
    """A weight's record, still without a name or a scheme."""
    matches = uses.matches.get(position, [])
    shape = matches[0].window.stored_shape(weight.shape) if matches else tuple(weight.shape)
    if matches:
        outputs = sum(_elements(nodes.example(match.node).shape) for match in matches)
        flops = 2 * outputs * shape[-1]
    else:
        flops = _flops(uses.refusals[position].node, shape)
    reason = decision.reason
    if reason is None and decision.setting:
        reason = caveat(decision.setting, shape[-1], weight.device)
    why, remedy = reason or (None, None)
    size = weight.numel() * weight.itemsize
    return Layer(
        "",
        shape,
        weight.device,
        size,
        size,
        key=decision.key,
        reason=why,
        remedy=remedy,
        flops=flops,
    )


def _flops(node: fx.Node, shape: tuple[int, ...]) -> int:
    """At the traced sizes, taking each row of the result to have gone through one matrix."""
    result = nodes.example(node)
    if isinstance(result, tuple | list) and result:
        result = result[0]
    if not isinstance(result, Tensor) or result.is_nested:
        return 0
    return 2 * _elements([*result.shape[:-1], *shape[-2:]])


def _elements(shape: Sequence[int]) -> int:
    return math.prod(map(size_hint, shape))


def _nameless(refusal: Refusal) -> Layer:
    weight = nodes.example(nodes.argument(refusal.node, 1, "weight"))
    shape = tuple(map(size_hint, weight.shape))
    why, remedy = refusal.reason
    work = _flops(refusal.node, shape)
    name = f"<{refusal.node.name}>"
    return Layer(name, shape, weight.device, 0, 0, reason=why, remedy=remedy, flops=work)
