"""Convert weights one by one, as a host's own loader hands them over."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fp8_fx.formats.schemes import Setting
from fp8_fx.integrations.methods import adapt
from fp8_fx.model.catalog import Catalog, is_transposed
from fp8_fx.weights.convert import assign, quantize_in_place
from fp8_fx.weights.packing import quantize_weight
from fp8_fx.weights.selection import warn_of_leftovers
from fp8_fx.weights.tensor import FP8Weight


def converted(
    model: nn.Module, name: str, value: Tensor, setting: Setting, scale: Tensor | None = None
) -> nn.Parameter:
    """The parameter of that name, made of `value`. `scale` is as in `quantize_weight`."""
    path, _, attribute = name.rpartition(".")
    transposed = is_transposed(model.get_submodule(path), attribute)
    with torch.inference_mode(False):
        matrix = value.mT if transposed else value
        quantized = quantize_weight(matrix, setting.weight_format, scale=scale)
        return nn.Parameter(FP8Weight(quantized, setting, transposed, value.dtype), False)


def finish_loading(model: nn.Module, names: Iterable[str]) -> None:
    """`names` are those of the parameters that may have been converted so far."""
    for name in names:
        path, _, attribute = name.rpartition(".")
        weight = model.get_parameter(name)
        if isinstance(weight, FP8Weight):
            weight.requires_grad_(False)
            assign(model.get_submodule(path), attribute, weight)
    with torch.inference_mode(False):
        quantize_in_place(Catalog({"": model}))  # What is tied, sharded or newly initialized.
    warn_of_leftovers(Catalog({"": model}))
    adapt(model)
