"""The public functions."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from fp8_fx import catalog, records
from fp8_fx.backend.compiled import forget_bindings
from fp8_fx.reporting.report import Report, gather
from fp8_fx.weights.convert import quantize_in_place, requantize

Model = TypeVar("Model", bound=nn.Module)


def configure(model: Model, recipe: Mapping[str, Any] | None = None) -> Model:
    """Attach a recipe and full names, so that any part compiled later follows them."""
    catalog.attach(model, recipe)
    _forget(model)
    return model


def quantize_(model: Model, recipe: Mapping[str, Any] | None = None) -> Model:
    """Convert the linears' weights to FP8 in place, and free the originals.

    Without a recipe, it follows the one from `configure`, or else the default.
    """
    if recipe is not None:
        catalog.attach(model, recipe)
    _forget(model)
    quantize_in_place(catalog.Catalog({"": model}))
    return model


def refresh(model: nn.Module) -> None:
    """Requantize in place, after a write that PyTorch cannot see or before a graph's replay."""
    requantize(model)


def report(compiled: Any) -> Report:
    """What has been rewritten so far in a compiled module or function, and what has not."""
    return gather(compiled)


def _forget(model: nn.Module) -> None:
    forget_bindings()
    for module in model.modules():
        records.ledgers.pop(module, None)
