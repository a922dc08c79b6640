"""Rank layers by what their rounding does to the output.

A layer's error `d` moves the output by `J d`, and so costs `dᵀ Jᵀ F J d / 2` of KL divergence,
where F is the Fisher matrix of the logits. For a random `v` with covariance F, that is the mean
of `(vᵀ J d)² / 2`. So one backward pass from `v` scores every layer. Without logits F is the
identity, and the cost is the output's squared error.
"""

import copy
import glob
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx.accuracy.observer import Observation, Observer, Selected
from fp8_fx.accuracy.outputs import main_output
from fp8_fx.accuracy.running import Batch, aside, each_batch, twin_of
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import ATTACHED, Catalog


def suggest_recipe(model: nn.Module, batches: Iterable[Any], keep: int) -> dict[str, Any]:
    if isinstance(keep, bool) or not isinstance(keep, int) or keep < 0:
        raise ValueError(f"keep is the number of layers to leave alone, not {keep!r}.")
    entries, name = getattr(model, ATTACHED, ({}, ""))
    # The recipe of an enclosing model speaks of other names.
    recipe = {"*": Setting().scheme} | ({} if name else copy.deepcopy(entries))
    scores = _scores(twin_of(model, recipe), batches)
    for worst in sorted(scores, key=scores.__getitem__, reverse=True)[:keep]:
        recipe |= {glob.escape(place.layer): None for place in worst.users}
    return recipe


def _scores(model: nn.Module, batches: Iterable[Any]) -> dict[Selected, float]:
    scores: dict[Selected, float] = defaultdict(float)
    catalog = Catalog({"": model})
    observer, generator = Observer(catalog), torch.Generator().manual_seed(0)
    for batch in each_batch(batches, "Ranking layers"):
        with aside(model, grad=True):
            for selected, score in _score_batch(model, observer, batch, generator):
                if not math.isfinite(score):
                    name = selected.users[0].layer
                    raise ValueError(f"The effect of {name!r} on the output is not finite.")
                scores[selected] += score
    if not scores:
        raise ValueError("No layer that can be quantized has a gradient from the model's output.")
    ranked = {place for selected in scores for place in selected.users}
    missed = [
        repr(place.layer)
        for place, weight in catalog.linears()
        if place not in ranked and catalog.decide(weight, catalog.users(weight)).setting
    ]
    if missed:
        warnings.warn(
            "fp8_fx cannot rank layers that are unused, sharded, quantized already or multiplied "
            f"in a form that it does not measure: {', '.join(missed)}.",
            stacklevel=4,
        )
    return scores


def _score_batch(
    model: nn.Module, observer: Observer, batch: Batch, generator: torch.Generator
) -> list[tuple[Selected, float]]:
    dials: dict[Tensor, Selected] = {}

    def add_error(product: Observation) -> Tensor:
        """Times zero, so that only the gradient sees it: as `vᵀ J d` for each token."""
        with torch.no_grad():
            error = product.quantized() - product.exact
        dial = error.new_zeros((*error.shape[:-1], 1), requires_grad=True)
        dials[dial] = product.selected
        return product.exact + dial * error

    with observer.calling(add_error):
        result = batch.run(model)
    output = main_output(result)
    if output is None or not output.values.requires_grad or not dials:
        return []
    rows = batch.tokens(output.values)
    probe = torch.randn(rows.shape, generator=generator).to(rows.device)
    if output.is_logits:
        probabilities = rows.detach().float().softmax(-1)
        probe *= probabilities.sqrt()
        probe -= probabilities * probe.sum(-1, keepdim=True)
    effects = torch.autograd.grad(rows, list(dials), probe.to(rows.dtype), allow_unused=True)
    return [
        (selected, float(effect.float().square().sum()))
        for selected, effect in zip(dials.values(), effects, strict=True)
        if effect is not None
    ]
