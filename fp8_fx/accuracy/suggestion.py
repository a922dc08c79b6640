"""Rank layers by what their rounding does to the output.

A layer's error `d` moves the output by `J d`, and so costs `dᵀ Jᵀ F J d / 2` of KL divergence,
where F is the Fisher matrix of the logits. For a random `v` with covariance F, that is the mean
of `(vᵀ J d)² / 2`. So one backward pass from `v` scores every layer. Without logits F is the
identity, and the cost is the output's squared error.
"""

import copy
import glob
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8_fx.accuracy.batches import Batch, read_batches
from fp8_fx.accuracy.budget import Option, choose
from fp8_fx.accuracy.isolation import isolated, replica_of
from fp8_fx.accuracy.observer import Observation, Observer, Selected
from fp8_fx.accuracy.outputs import main_output
from fp8_fx.accuracy.statistics import is_as_stored
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import ATTACHED, Catalog, Place, is_transposed
from fp8_fx.model.siblings import fused_groups
from fp8_fx.warning import warn
from fp8_fx.weights.packing import misfit, oriented
from fp8_fx.weights.selection import obstacle, plan_conversion

_MIXED = ("nvfp4", "rowwise")  # what a budget chooses among, besides None
_Trials = Callable[[Selected], Sequence[Setting]]  # the settings in which to score a weight


class _Ranking(NamedTuple):
    costs: dict[tuple[Place, str | None], float]  # by a weight's first user and a scheme
    readers: dict[int, set[Place]]  # the weights that read each input


def spare_the_worst(model: nn.Module, batches: Iterable[object], keep: int) -> dict[str, Any]:
    if isinstance(keep, bool) or not isinstance(keep, int) or keep < 0:
        raise ValueError(f"keep is the number of layers to leave alone, not {keep!r}.")
    recipe = _configured_recipe(model)
    catalog = Catalog({"": replica_of(model, recipe)})
    costs = _rank(catalog, batches, lambda selected: [selected.setting]).costs
    by_place = {place: cost for (place, _), cost in costs.items()}
    groups = _joined(list(by_place), _fused(list(by_place)))
    groups.sort(key=lambda group: sum(map(by_place.__getitem__, group)), reverse=True)
    for group in groups[:keep]:
        for place in group:
            recipe |= _entries(catalog, place, None)
    return recipe


def fit_budget(model: nn.Module, batches: Iterable[object], bits: float) -> dict[str, Any]:
    if isinstance(bits, bool) or not isinstance(bits, int | float) or not 0 < bits < math.inf:
        raise ValueError(f"bits is the mean size of a weight, such as 6, not {bits!r}.")
    recipe = _configured_recipe(model)
    # The configured recipe says only which layers to leave alone. Any other fits `rowwise`.
    selection = {key: _scheme_of(value) and "rowwise" for key, value in recipe.items()}
    catalog = Catalog({"": replica_of(model, selection)})
    sizes = {place: _sizes(catalog, place) for place in plan_conversion(catalog)}
    counts = {place: catalog.tensor_at(place).numel() for place in sizes}
    if not sizes:
        raise ValueError("The model has no linear layer that can be quantized.")
    least = sum(min(by_scheme.values()) for by_scheme in sizes.values()) / sum(counts.values())
    if bits < least:
        raise ValueError(
            f"bits={bits} cannot be met. With their scales, these layers need at least "
            f"{math.ceil(100 * least) / 100} bits a weight."
        )

    def trials(selected: Selected) -> list[Setting]:
        return [Setting(scheme) for scheme in sizes.get(selected.users[0], ()) if scheme]

    costs, readers = _rank(catalog, batches, trials)
    # A layer that could not be ranked is taken to be as sensitive as the average one.
    rates: dict[str | None, float] = {None: 0}
    for scheme in _MIXED:
        ranked = [place for place in sizes if (place, scheme) in costs]
        total = sum(counts[place] for place in ranked) or 1
        rates[scheme] = sum(costs[place, scheme] for place in ranked) / total

    def option(group: Sequence[Place], scheme: str | None) -> Option:
        error = sum(costs.get((place, scheme), rates[scheme] * counts[place]) for place in group)
        return Option(sum(sizes[place][scheme] for place in group), error)

    # Weights that read the same input share a launch only in one scheme.
    groups = _joined(list(sizes), [*readers.values(), *_fused(list(sizes))])
    menus = [[option(group, scheme) for scheme in sizes[group[0]]] for group in groups]
    chosen = choose(menus, bits * sum(counts.values()))
    for group, index in zip(groups, chosen, strict=True):
        scheme_chosen = list(sizes[group[0]])[index]
        for place in group:
            recipe |= _entries(catalog, place, scheme_chosen)
    return recipe


def _configured_recipe(model: nn.Module) -> dict[str, Any]:
    entries, name = getattr(model, ATTACHED, ({}, ""))
    # The recipe of an enclosing model speaks of other names.
    return {"*": Setting().scheme} | ({} if name else copy.deepcopy(entries))


def _scheme_of(entry: Mapping[str, Any] | str | None) -> str | None:
    return entry.get("scheme", Setting().scheme) if isinstance(entry, Mapping) else entry


def _entries(catalog: Catalog, first: Place, scheme: str | None) -> dict[str, str | None]:
    return {glob.escape(user.layer): scheme for user in catalog.users(catalog.tensor_at(first))}


def _sizes(catalog: Catalog, place: Place) -> dict[str | None, int]:
    """A weight's bits, scales included, in each scheme that can hold it."""
    weight = catalog.tensor_at(place)
    shape = oriented(weight.shape, is_transposed(catalog.modules[place.path], place.attribute))
    sizes: dict[str | None, int] = {None: 8 * weight.numel() * weight.itemsize}
    for setting in map(Setting, _MIXED):
        if not obstacle(catalog, place, setting):
            sizes[setting.scheme] = 8 * setting.weight_format.empty(shape, "meta").nbytes
    return sizes


def _fused(places: Sequence[Place]) -> list[set[Place]]:
    """The siblings that a server joins into one matrix, which has one scheme."""
    by_layer = {place.layer: place for place in places}
    return [{by_layer[layer] for layer in group} for group in fused_groups(by_layer)]


def _joined(places: Sequence[Place], together: Iterable[set[Place]]) -> list[list[Place]]:
    """Divide `places` into the smallest groups that keep each of these sets together."""
    groups = {place: {place} for place in places}
    for siblings in together:
        joined = set[Place]().union(*(groups[place] for place in siblings))
        groups |= dict.fromkeys(joined, joined)
    ordered = defaultdict(list)
    for place in places:
        ordered[id(groups[place])].append(place)
    return list(ordered.values())


def _rank(catalog: Catalog, batches: Iterable[object], trials: _Trials) -> _Ranking:
    model, ranking = catalog.modules[""], _Ranking(defaultdict(float), defaultdict(set))
    observer, generator = Observer(catalog), torch.Generator().manual_seed(0)
    for batch in read_batches(batches, "Ranking layers"):
        with isolated(model, grad=True):
            _score_batch(catalog, observer, batch, generator, trials, ranking)
    if not ranking.costs:
        raise ValueError("No layer that can be quantized has a gradient from the model's output.")
    ranked = {first for first, _ in ranking.costs}
    missed = []
    for place, weight in catalog.linears():
        users = catalog.users(weight)
        if users[0] not in ranked and catalog.decide(weight, users).setting:
            missed.append(repr(place.layer))
    if missed:
        warn(
            "fp8_fx cannot rank layers that are unused, sharded, quantized already or multiplied "
            f"in a form that it does not measure: {', '.join(missed)}."
        )
    return ranking


def _score_batch(
    catalog: Catalog,
    observer: Observer,
    batch: Batch,
    generator: torch.Generator,
    trials: _Trials,
    ranking: _Ranking,
) -> None:
    # One for each token of each product, by which its error is multiplied.
    multipliers: dict[Tensor, tuple[Place, str]] = {}

    def add_error(product: Observation) -> Tensor:
        """Times zero, so that only the gradient sees it: as `vᵀ J d` for each token."""
        result, first = product.exact, product.selected.users[0]
        for setting in trials(product.selected):
            if misfit(setting, product.x.shape[-1]):  # A tied decoder reads other channels.
                continue
            with torch.no_grad():
                error = product.quantized(setting) - product.exact
            multiplier = error.new_zeros((*error.shape[:-1], 1), requires_grad=True)
            multipliers[multiplier] = first, setting.scheme
            if is_as_stored(catalog, product):
                ranking.readers[product.source].add(first)
            result = result + multiplier * error
        return result

    with observer.calling(add_error):
        result = batch.run(catalog.modules[""])
    output = main_output(result)
    if output is None or not output.values.requires_grad or not multipliers:
        return
    rows = batch.tokens(output.values)
    probe = torch.randn(rows.shape, generator=generator).to(rows.device)
    if output.is_logits:
        probabilities = rows.detach().float().softmax(-1)
        probe *= probabilities.sqrt()
        probe -= probabilities * probe.sum(-1, keepdim=True)
    effects = torch.autograd.grad(rows, list(multipliers), probe.to(rows.dtype), allow_unused=True)
    for (first, scheme), effect in zip(multipliers.values(), effects, strict=True):
        if effect is not None:
            ranking.costs[first, scheme] += float(effect.float().square().sum())
            if not math.isfinite(ranking.costs[first, scheme]):
                raise ValueError(f"The effect of {first.layer!r} on the output is not finite.")
