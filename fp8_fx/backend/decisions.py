"""Combine what the graph allows with what the recipe wants, and put the outcome on record."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor, fx, nn

from fp8_fx.backend.naming import Scope
from fp8_fx.compat.graphs import size_hint
from fp8_fx.compat.sharding import local
from fp8_fx.kernels.devices import gpu_of, scheme_on
from fp8_fx.model.catalog import Decision
from fp8_fx.model.records import Layer, Reason
from fp8_fx.ops.usage import usage_of
from fp8_fx.passes import nodes
from fp8_fx.passes.linears import WeightPlan
from fp8_fx.passes.match import Match, Refusal, Survey
from fp8_fx.passes.pipeline import Rewritten
from fp8_fx.weights.packing import allocate, caveat, misfit, oriented
from fp8_fx.weights.tensor import FP8Weight


class Uses:
    """A survey's findings, by the position of the weight among the graph's inputs."""

    def __init__(self, survey: Survey, inputs: Sequence[fx.Node]) -> None:
        position = {node: index for index, node in enumerate(inputs)}
        self.matches: dict[int, list[Match]] = defaultdict(list)
        for match in survey.matches:
            self.matches[position[match.source]].append(match)
        self.refusals = {position[each.source]: each for each in survey.refusals if each.source}
        self.nameless = [each for each in survey.refusals if each.source is None]
        self.positions = sorted({*self.matches, *self.refusals})


def decide(
    uses: Uses, weights: Mapping[int, Tensor], scope: Scope, strict: bool
) -> dict[int, Decision]:
    decisions = {}
    for position, weight in weights.items():
        places = scope.places[position]
        decision, shard = scope.catalog.decide(weight, places), local(weight)
        if isinstance(shard, FP8Weight):  # The original is gone, so no recipe can undo this.
            key = decision.key if decision.setting == shard.setting else "(quantize_)"
            decision = Decision(key, shard.setting)
        elif places[0].path is None and not isinstance(weight, nn.Parameter):
            why = "the weight is not a parameter or a buffer of the compiled model"
            decision = decision._replace(setting=None, reason=Reason(why, "Register it as one."))
        elif decision.setting and not gpu_of(shard.device).gains_from(decision.setting):
            why = f"{gpu_of(shard.device).name} is too old for this scheme to be any faster"
            reason = Reason(
                why, "Use the scheme 'int8'. To save only memory, call fp8_fx.quantize_."
            )
            decision = decision._replace(setting=None, reason=reason)
        if decision.setting and position in uses.refusals:
            reason = uses.refusals[position].reason
            if uses.matches.get(position):
                decision = decision._replace(
                    reason=reason._replace(why=f"in one use, {reason.why}")
                )
            else:
                decision = decision._replace(setting=None, reason=reason)
        for match in uses.matches.get(position, ()):
            inputs = oriented(shard.shape, match.window.transposed)[-1]
            if decision.setting and (fault := misfit(decision.setting, inputs)):
                decision = decision._replace(setting=None, reason=fault)
        if strict and decision.selected and decision.reason:
            raise _strict_error(places[0].layer, decision.reason)
        decisions[position] = decision
    if strict and uses.nameless:
        raise _strict_error(uses.nameless[0].node.name, uses.nameless[0].reason)
    return decisions


def plan(decisions: Mapping[int, Decision], weights: Mapping[int, Tensor]) -> dict[int, WeightPlan]:
    plans, first_with = {}, dict[float, int]()
    for position, decision in decisions.items():
        if decision.setting:
            scale = getattr(local(weights[position]), "input_scale", None)
            shared = None if scale is None else first_with.setdefault(float(scale), position)
            plans[position] = WeightPlan(decision.setting, shared)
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
    for position in weights:
        weight, (key, setting, reason, _) = local(weights[position]), decisions[position]
        matches = uses.matches.get(position, [])
        shape = oriented(weight.shape, bool(matches) and matches[0].window.transposed)
        reason = reason or (caveat(setting, shape[-1], weight.device) if setting else None)
        before = weight.numel() * weight.itemsize
        facts = {
            "shape": shape,
            "device": weight.device,
            "bytes_before": before,
            "bytes_after": before,
            "key": key,
            "reason": reason and reason.why,
            "remedy": reason and reason.remedy,
            "flops": sum(2 * _elements(nodes.example(m.node).shape) * shape[-1] for m in matches)
            if matches
            else _flops(uses.refusals[position].node, shape),
        }
        if setting:
            gpu, converted = gpu_of(weight.device), isinstance(weight, FP8Weight)
            scheme = scheme_on(gpu, setting.scheme)
            facts |= {
                "scheme": scheme,
                "bytes_after": allocate(shape, setting.weight_format, "meta").nbytes,
                "keeps_original": not converted,
                "fused": tuple(dict.fromkeys(fused[position])),
                "kernel": kernel,
                "_usage": usage_of(weight.codes if converted else copies[position]),
            }
        for place in scope.places[position]:
            # A table that is only passed to an opaque op is most likely just looked up there.
            if matches or place.path is None or not scope.catalog.is_embedding(place):
                layers.append(Layer(place.layer, **facts))  # type: ignore[arg-type]
    return layers


def _flops(node: fx.Node, shape: tuple[int, ...]) -> int:
    """At the traced sizes, taking each row of the result to have gone through one matrix."""
    result = nodes.example(node)
    result = result[0] if isinstance(result, tuple | list) and result else result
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
