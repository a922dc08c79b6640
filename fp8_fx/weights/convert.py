"""Act on all the weights of a model."""

from typing import Any

from torch import Tensor, nn

from fp8_fx.catalog import Catalog, is_conv1d, own_matrices
from fp8_fx.problem import FLOATS
from fp8_fx.schemes import Setting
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
        converted = _convert(getattr(module, first.attribute), setting, is_conv1d(module))
        for place in users:  # A tied embedding is not among them, and keeps the original.
            holder = catalog.modules[place.path]
            setattr(holder, place.attribute, converted)
            holder.register_load_state_dict_pre_hook(convert_assigned)
            shadows.pop(holder, None)


def _convert(weight: Tensor, setting: Setting, transposed: bool) -> nn.Parameter:
    packed = pack(weight.T if transposed else weight)
    return nn.Parameter(FP8Weight(packed, setting, transposed, weight.dtype), requires_grad=False)


def convert_assigned(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Keep weights in FP8 under `load_state_dict(assign=True)`. Pickles name this function."""
    if not metadata.get("assign_to_params_buffers"):
        return
    for name, old in module.named_parameters(recurse=False):
        new = state.get(prefix + name)
        is_plain = isinstance(new, Tensor) and not isinstance(new, FP8Weight)
        if isinstance(old, FP8Weight) and is_plain and state[prefix + name].shape == old.shape:
            state[prefix + name] = _convert(state[prefix + name], old.setting, old.transposed)


def requantize(model: nn.Module) -> None:
    for module in model.modules():
        matrices = own_matrices(module)
        for (attribute, _), shadow in shadows.get(module, {}).items():
            if attribute in matrices and fits(shadow, matrices[attribute]):
                shadow.update(matrices[attribute], force=True)
