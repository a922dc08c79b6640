"""A report with measured errors, made without compiling or changing the model."""

import dataclasses

import torch
from torch import Tensor, nn

from fp8_fx.accuracy.batches import Batch
from fp8_fx.accuracy.isolation import isolated, replica_of, with_own_code
from fp8_fx.accuracy.observer import Observation, Observer
from fp8_fx.accuracy.outputs import Output, decibels, energies, main_output, mean_kl
from fp8_fx.compat.sharding import local
from fp8_fx.model.catalog import Catalog
from fp8_fx.model.recipe import RecipeLike
from fp8_fx.model.records import OutputError, forget
from fp8_fx.reporting.gathering import gather
from fp8_fx.reporting.report import Report
from fp8_fx.weights.tensor import FP8Weight


def explain(model: nn.Module, recipe: RecipeLike, batch: Batch) -> Report:
    from fp8_fx.backend import rewrite_graph

    exact, ratios = _measure_layers(replica_of(model, recipe), batch)
    replica = replica_of(model, recipe)
    rewritten = torch.compile(with_own_code(replica), backend=rewrite_graph, dynamic=False)
    with isolated(replica, compiling=True):
        approximate = main_output(batch.run(rewritten))

    report = gather(replica)
    forget(replica)  # It shares its weights with the model, and so would share their bindings.
    for name, layer in report.layers.items():
        if layer.scheme and name in ratios:
            report.layers[name] = dataclasses.replace(layer, snr=ratios[name])
    # A model that is quantized already has no exact output to compare with.
    is_converted = any(isinstance(local(weight), FP8Weight) for weight in replica.parameters())
    if exact and approximate and not is_converted:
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
    with isolated(model), observer.calling(measure):
        result = batch.run(model)
    return main_output(result), {name: decibels(total) for name, total in sums.items()}


def _output_error(exact: Output, approximate: Output, batch: Batch) -> OutputError | None:
    """None where rounding has changed the output's shape, as by a threshold."""
    if exact.values.shape != approximate.values.shape or not exact.values.numel():
        return None
    pair = batch.tokens(exact.values), batch.tokens(approximate.values)
    return OutputError(decibels(energies(*pair)), mean_kl(*pair) if exact.is_logits else None)
