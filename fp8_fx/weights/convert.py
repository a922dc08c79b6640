"""Act on all the weights of a model."""

from torch import nn

from fp8_fx.catalog import Catalog, is_conv1d, own_matrices
from fp8_fx.problem import FLOATS
from fp8_fx.weights.packing import pack
from fp8_fx.weights.shadow import fits, shadows
from fp8_fx.weights.tensor import FP8Weight


def quantize_in_place(catalog: Catalog) -> None:
    # Only names are listed: a list of the weights would keep every original alive.
    planned = {}
    for place, weight in catalog.linears():
        if isinstance(weight, FP8Weight) or type(weight) is not nn.Parameter:
            continue
        users = catalog.users(weight)
        setting = catalog.decide(weight, users).setting
        if setting and weight.dtype in FLOATS and weight.ndim == 2 and weight.numel():
            if weight.is_meta:
                raise ValueError(f"{place.layer!r} is on the meta device. Load its weights first.")
            planned[users[0]] = setting, users
    weight = None  # type: ignore[assignment]
    for first, (setting, users) in planned.items():
        module = catalog.modules[first.path]
        weight, transposed = getattr(module, first.attribute).detach(), is_conv1d(module)
        packed = pack(weight.T if transposed else weight)
        converted = nn.Parameter(FP8Weight(packed, setting, transposed, weight.dtype), False)
        for place in users:  # A tied embedding is not among them, and keeps the original.
            setattr(catalog.modules[place.path], place.attribute, converted)
            shadows.pop(catalog.modules[place.path], None)


def requantize(model: nn.Module) -> None:
    for module in model.modules():
        matrices = own_matrices(module)
        for (attribute, _), shadow in shadows.get(module, {}).items():
            if attribute in matrices and fits(shadow, matrices[attribute]):
                shadow.update(matrices[attribute], force=True)
