"""A report with measured errors, made without compiling or changing the model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx.accuracy.observer import Observation, Observer
from fp8_fx.accuracy.outputs import Output, decibels, energies, main_output, mean_kl
from fp8_fx.accuracy.running import Batch, aside, twin_of, with_own_code
from fp8_fx.compat.sharding import local
from fp8_fx.model.catalog import Catalog
from fp8_fx.model.records import OutputError, forget
from fp8_fx.reporting.gathering import gather
from fp8_fx.reporting.report import Report
from fp8_fx.weights.tensor import FP8Weight


def explain(model: nn.Module, recipe: Mapping[str, Any] | None, batch: Batch) -> Report:
    from fp8_fx.backend import rewrite_graph

    exact, ratios = _measure_layers(twin_of(model, recipe), batch)
    twin = twin_of(model, recipe)
    rewritten = torch.compile(with_own_code(twin), backend=rewrite_graph, dynamic=False)
    with aside(twin, compiling=True):
        approximate = main_output(batch.run(rewritten))

    report = gather(twin)
    forget(twin)  # It shares its weights with the model, and so would share their bindings.
    for name, layer in report.layers.items():
        if layer.scheme and name in ratios:
            report.layers[name] = dataclasses.replace(layer, snr=ratios[name])
    # A model that is quantized already has no exact output to compare with.
    stored = any(isinstance(local(each), FP8Weight) for each in twin.parameters())
    if exact and approximate and not stored:
        report.output_error = _output_error(exact, approximate, batch)
    return report


def _measure_layers(model: nn.Module, batch: Batch) -> tuple[Output | None, dict[str, float]]:
    """The exact output, and each layer's signal-to-noise ratio when its input is exact."""
    sums: dict[str, Tensor] = {}

    def measure(product: Observation) -> Tensor:
        if len(rows := batch.tokens(product.exact)):
            found = energies(rows, batch.tokens(product.quantized(product.selected.setting)))
            for place in product.selected.users:
                sums[place.layer] = found + sums.get(place.layer, 0)
        return product.exact

    observer = Observer(Catalog({"": model}))
    with aside(model), observer.calling(measure):
        result = batch.run(model)
    return main_output(result), {name: decibels(each) for name, each in sums.items()}


def _output_error(exact: Output, approximate: Output, batch: Batch) -> OutputError | None:
    """None where rounding has changed the output's shape, as by a threshold."""
    if exact.values.shape != approximate.values.shape or not exact.values.numel():
        return None
    pair = batch.tokens(exact.values), batch.tokens(approximate.values)
    return OutputError(decibels(energies(*pair)), mean_kl(*pair) if exact.is_logits else None)
