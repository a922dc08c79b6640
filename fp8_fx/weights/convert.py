"""Act on all the weights of a model."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx.catalog import Catalog, Place, is_transposed, own_matrices
from fp8_fx.problem import FLOATS, Packed
from fp8_fx.schemes import SCHEMES, Setting
from fp8_fx.sharding import local, sharded_like
from fp8_fx.weights.layers import NVFP4Linear
from fp8_fx.weights.packing import misfit, oriented, pack
from fp8_fx.weights.shadow import fits, shadows
from fp8_fx.weights.tensor import FP8Weight

ADDED_BIAS = "_fp8_fx_added_bias"
# Quantizes a module's [outputs, inputs] matrix, or its stack of them.
Packer = Callable[[Place, nn.Module, Tensor, Setting], Packed]


def is_convertible(weight: Tensor) -> bool:
    """Whether this rank's part of a parameter is ordinary floats, and not empty."""
    shard = local(weight)
    is_plain = type(shard) in (Tensor, nn.Parameter) and isinstance(weight, nn.Parameter)
    return is_plain and shard.dtype in FLOATS and shard.numel() > 0


def quantize_in_place(catalog: Catalog, packer: Packer | None = None) -> None:
    # Only names are listed: a list of the weights would keep every original alive.
    planned = {}
    for place, weight in catalog.linears():
        if not is_convertible(weight):
            continue
        users = catalog.users(weight)
        setting, weight = catalog.decide(weight, users).setting, local(weight)
        if setting:
            if weight.is_meta:
                raise ValueError(f"{place.layer!r} is on the meta device. Load its weights first.")
            shape = oriented(weight.shape, is_transposed(catalog.modules[place.path]))
            if reason := misfit(setting, shape[-1]):
                warnings.warn(f"fp8_fx leaves {place.layer!r} alone: {reason.why}.", stacklevel=3)
            else:
                planned[users[0]] = setting, users
    weight = None  # type: ignore[assignment]
    for first, (setting, users) in planned.items():
        module = catalog.modules[first.path]
        weight = local(getattr(module, first.attribute))
        weight = weight.mT if is_transposed(module) else weight
        packed = packer(first, module, weight, setting) if packer else pack(weight, setting)
        install(catalog, users, packed, setting, weight.dtype)


def install(
    catalog: Catalog, users: Sequence[Place], packed: Packed, setting: Setting, dtype: torch.dtype
) -> None:
    """Make `packed` the weight of `users`. A tied embedding is not among them, and is kept.

    Of a sharded weight, `packed` is this rank's part.
    """
    first = catalog.modules[users[0].path]
    shard = FP8Weight(packed, setting, is_transposed(first), dtype)
    weight = nn.Parameter(sharded_like(getattr(first, users[0].attribute), shard), False)
    for place in users:
        holder = catalog.modules[place.path]
        if not any(isinstance(local(each), FP8Weight) for each in own_matrices(holder).values()):
            holder.register_load_state_dict_pre_hook(convert_assigned)
        setattr(holder, place.attribute, weight)
        shadows.pop(holder, None)
        if SCHEMES[setting.scheme].bits == 4 and type(holder) is nn.Linear:
            holder.__class__ = NVFP4Linear


def convert_assigned(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Keep weights in FP8 under `load_state_dict(assign=True)`. Pickles name this function."""
    calibrated = prefix + "bias" in state and isinstance(state.get(prefix + "weight"), FP8Weight)
    if calibrated and isinstance(module, nn.Linear) and module.bias is None:
        add_bias(module, _no_bias(module.weight))
    if not metadata.get("assign_to_params_buffers"):
        return
    for name, old in module.named_parameters(recurse=False):
        new: Any = state.get(prefix + name)
        old, shard = local(old), local(new)
        is_plain = isinstance(shard, Tensor) and not isinstance(shard, FP8Weight)
        if isinstance(old, FP8Weight) and is_plain and shard.shape == old.shape:
            packed = pack(shard.mT if old.transposed else shard, old.setting)
            if old.input_scale is not None:
                packed = packed._replace(input_scale=old.input_scale.to(new.device))
            weight = FP8Weight(packed, old.setting, old.transposed, new.dtype)
            state[prefix + name] = nn.Parameter(sharded_like(new, weight), requires_grad=False)


def add_bias(module: nn.Module, values: Tensor) -> None:
    """Give a linear that has none the bias that corrects its weight's rounding."""
    module.bias = nn.Parameter(values, requires_grad=False)
    setattr(module, ADDED_BIAS, True)
    module.register_load_state_dict_pre_hook(clear_added_bias)


def clear_added_bias(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A weight that is loaded without a bias must not keep the old weight's correction.

    Pickles name this function.
    """
    if (weight := state.get(prefix + "weight")) is not None:
        state.setdefault(prefix + "bias", _no_bias(weight))


def _no_bias(weight: Tensor) -> Tensor:
    return torch.zeros(len(weight), dtype=weight.dtype, device=weight.device)


def requantize(model: nn.Module) -> None:
    for module in model.modules():
        matrices = {name: local(each) for name, each in own_matrices(module).items()}
        for (attribute, *_), shadow in shadows.get(module, {}).items():
            if attribute in matrices and fits(shadow, matrices[attribute]):
                shadow.update(matrices[attribute], force=True)
