"""The public functions."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from fp8_fx.accuracy import explanation, suggestion
from fp8_fx.accuracy.calibration import calibrated
from fp8_fx.accuracy.running import Batch
from fp8_fx.compat.dynamo import register_backend
from fp8_fx.integrations.containers import denoisers, is_pipeline
from fp8_fx.integrations.methods import adapt
from fp8_fx.model import catalog
from fp8_fx.model.records import forget
from fp8_fx.reporting.gathering import gather
from fp8_fx.reporting.report import Report
from fp8_fx.weights.codes import guard
from fp8_fx.weights.convert import WeightQuantizer, quantize_in_place, requantize, warn_of_leftovers

Model = TypeVar("Model", bound=nn.Module)


def configure(model: Model, recipe: Mapping[str, Any] | None = None) -> Model:
    """Attach a recipe and full names, so that any part compiled later follows them."""
    catalog.attach(model, recipe)
    guard(model)
    forget(model)
    return model


def quantize_(
    model: Model,
    recipe: Mapping[str, Any] | None = None,
    calibration: Iterable[Any] | None = None,
    *,
    method: Literal["gptq"] | None = None,
) -> Model:
    """Convert the linears' weights to FP8 in place, and free the originals.

    Without a recipe, it follows the one from `configure`, or else the default. `calibration` is
    batches of typical inputs, to which it fits the scales and the biases. `method="gptq"` fits the
    codes too, and adds no bias to a layer that has none.
    """
    if method not in (None, "gptq"):
        raise ValueError(f"method is 'gptq', or None for the default, not {method!r}.")
    if method is not None and calibration is None:
        raise ValueError("method='gptq' needs typical inputs. Pass calibration=batches.")
    if not isinstance(model, nn.Module):
        if calibration is not None:
            raise TypeError("Calibration takes a pipeline's denoiser, and that module's inputs.")
        for denoiser in denoisers(model):
            quantize_(denoiser, recipe)
        return model
    if calibration is None:
        _convert(model, recipe, None)
    else:
        with calibrated(model, recipe, calibration, gptq=method == "gptq") as quantizer:
            _convert(model, recipe, quantizer)
    warn_of_leftovers(catalog.Catalog({"": model}))
    return model


def _convert(
    model: nn.Module, recipe: Mapping[str, Any] | None, quantizer: WeightQuantizer | None
) -> None:
    if recipe is not None:
        catalog.attach(model, recipe)
    forget(model)
    with torch.inference_mode(False):  # Inference tensors could not be saved for backward.
        quantize_in_place(catalog.Catalog({"": model}), quantizer)
    adapt(model)


def refresh(model: nn.Module) -> None:
    """Requantize in place, after a write that PyTorch cannot see or before a graph's replay."""
    requantize(model)


def report(compiled: Any) -> Report:
    """What runs in FP8 in a converted or compiled model, or a compiled function, and what not."""
    if is_pipeline(compiled):
        compiled, *others = denoisers(compiled)
        if others:
            raise TypeError("This pipeline has several denoisers. Pass one of them.")
    return gather(compiled)


def explain(model: nn.Module, recipe: Mapping[str, Any] | None = None) -> Callable[..., Report]:
    """Call the result with the model's inputs, for a report with measured errors.

    It works on a copy in eval mode, and changes neither the model nor any compiled code.
    """
    return lambda *args, **kwargs: explanation.explain(model, recipe, Batch(args, kwargs))


def suggest_recipe(
    model: nn.Module, batches: Iterable[Any], keep: int | None = None, *, bits: float | None = None
) -> dict[str, Any]:
    """A recipe that leaves alone the `keep` layers, three by default, whose rounding harms most.

    With `bits`, it instead gives each layer `nvfp4`, `rowwise` or None, within that mean size of a
    weight. A batch is a tensor, a tuple of arguments or a dict of keyword arguments.
    """
    if bits is None:
        return suggestion.spare_the_worst(model, batches, 3 if keep is None else keep)
    if keep is not None:
        raise ValueError("Pass keep or bits, not both: bits decides which layers to leave alone.")
    return suggestion.fit_budget(model, batches, bits)


def _compile_graph(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    from fp8_fx.backend import compile_graph

    return compile_graph(*args, **kwargs)


# An installed package is found through its entry point; a bare checkout is not.
if "fp8_fx" not in torch.compiler.list_backends():
    register_backend(_compile_graph, name="fp8_fx")
