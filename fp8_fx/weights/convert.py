"""Act on all the weights of a model."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from fp8_fx.compat.hosts import unwrap_decompressed
from fp8_fx.compat.modules import has_load_hook
from fp8_fx.compat.sharding import local, sharded_like
from fp8_fx.formats.format import Quantized
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place, is_transposed, join, listed, own_matrices
from fp8_fx.warning import warn
from fp8_fx.weights.codes import refuse_codes
from fp8_fx.weights.copies import fits, fp8_copies
from fp8_fx.weights.layers import NVFP4Linear, override_layer
from fp8_fx.weights.packing import quantize_weight
from fp8_fx.weights.selection import is_convertible, plan_changes, plan_conversion
from fp8_fx.weights.sharing import shared_scales, values_of
from fp8_fx.weights.tensor import FP8Weight

ADDED_BIAS = "_fp8_fx_added_bias"
# Quantizes a module's [outputs, inputs] matrix, or its stack of them.
WeightQuantizer = Callable[[Place, nn.Module, Tensor, Setting], Quantized]
_Plan = Mapping[Place, tuple[Setting | None, list[Place]]]


def quantize_in_place(catalog: Catalog, quantizer: WeightQuantizer | None = None) -> None:
    # Only names are listed: a list of the weights would keep every original alive.
    planned = {**plan_conversion(catalog), **plan_changes(catalog)}
    for place in planned:
        if catalog.tensor_at(place).is_meta:
            raise ValueError(f"{place.layer!r} is on the meta device. Load its weights first.")
    kept = {} if quantizer else _with_codes_kept(catalog, planned)
    rounded = {
        place: setting for place, (setting, _) in planned.items() if setting and place not in kept
    }
    _warn_of_changes(catalog, planned, rounded)
    scales = {} if quantizer else shared_scales(catalog, rounded)
    for first, (setting, users) in planned.items():
        module, dtype = catalog.modules[first.path], catalog.tensor_at(first).dtype
        if setting is None:
            restore(catalog, users)
            continue
        if first in kept:
            install(catalog, users, kept.pop(first), setting, dtype)
            continue
        weight = values_of(catalog.tensor_at(first))
        weight = weight.mT if is_transposed(module, first.attribute) else weight
        quantized = (
            quantizer(first, module, weight, setting)
            if quantizer
            else quantize_weight(weight, setting.weight_format, scale=scales.get(first))
        )
        install(catalog, users, quantized, setting, dtype)


def _with_codes_kept(catalog: Catalog, planned: _Plan) -> dict[Place, Quantized]:
    """The converted weights whose codes suit their new settings as they are."""
    kept = {}
    for place, (setting, _) in planned.items():
        held = local(catalog.tensor_at(place))
        if not (setting and isinstance(held, FP8Weight)):
            continue
        old, format = held.quantized, setting.weight_format
        if format.can_hold(old.format) and (old.format.per_tensor or not format.per_tensor):
            input_scale = old.input_scale if setting.scheme == held.setting.scheme else None
            kept[place] = old._replace(format=format, input_scale=input_scale)
    return kept


def _warn_of_changes(catalog: Catalog, planned: _Plan, rounded: Collection[Place]) -> None:
    converted = [
        place for place in planned if isinstance(local(catalog.tensor_at(place)), FP8Weight)
    ]
    if again := [place.layer for place in converted if place in rounded]:
        warn(
            f"fp8_fx rounds these a second time, so their errors add up: {listed(again)}. "
            "For less error, quantize the original weights."
        )
    if restored := [place.layer for place in converted if planned[place][0] is None]:
        warn(f"fp8_fx dequantizes these, which keep their rounded values: {listed(restored)}.")


def restore_changed(catalog: Catalog) -> None:
    """Give ordinary parameters to the layers that `quantize_` would convert again."""
    for _, users in plan_changes(catalog).values():
        restore(catalog, users)


def restore(catalog: Catalog, users: Sequence[Place], requires_grad: bool = False) -> None:
    """The reverse of `install`."""
    old = catalog.tensor_at(users[0])
    weight = nn.Parameter(sharded_like(old, values_of(old)), requires_grad)
    for place in users:
        module = catalog.modules[place.path]
        setattr(module, place.attribute, weight)
        if type(module) is NVFP4Linear:
            module.__class__ = nn.Linear  # type: ignore[assignment]


def adopt_converted(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A hook of `load_state_dict`. Pickles name this function.

    A state from a release with other defaults may have a converted weight for a layer that today's
    spare. It becomes converted here too, or it would lose its static scale and its added bias.
    """
    catalog = Catalog({"": model})
    for place, weight in list(catalog.linears()):
        stored = state.get(prefix + join(place.path, place.attribute))
        is_offered = isinstance(stored, FP8Weight) and stored.shape == weight.shape
        if is_offered and is_convertible(weight) and catalog.holds(weight):
            users = catalog.users(weight)
            if catalog.decide(weight, users).key is None:
                assert isinstance(stored, FP8Weight)
                quantized = stored.to(weight.device, copy=True).quantized  # type: ignore[attr-defined]
                install(catalog, users, quantized, stored.setting, weight.dtype)


def install(
    catalog: Catalog,
    users: Sequence[Place],
    quantized: Quantized,
    setting: Setting,
    dtype: torch.dtype,
) -> None:
    """Make `quantized` the weight of `users`. A tied embedding is not among them, and is kept.

    Of a sharded weight, `quantized` is this rank's part.
    """
    first = catalog.modules[users[0].path]
    shard = FP8Weight(quantized, setting, is_transposed(first, users[0].attribute), dtype)
    weight = nn.Parameter(sharded_like(getattr(first, users[0].attribute), shard), False)
    for place in users:
        assign(catalog.modules[place.path], place.attribute, weight)


def assign(holder: nn.Module, attribute: str, weight: nn.Parameter) -> None:
    """Give a module a converted weight, and what it needs to load, move and print as converted."""
    unwrap_decompressed(holder)
    if not has_load_hook(holder, convert_assigned):
        holder.register_load_state_dict_pre_hook(convert_assigned)
    override_layer(holder)
    setattr(holder, attribute, weight)
    fp8_copies.pop(holder, None)
    if local(weight).setting.weight_format.takes_packed_input and type(holder) is nn.Linear:
        holder.__class__ = NVFP4Linear


def convert_assigned(
    module: nn.Module,
    state: dict[str, Tensor],
    prefix: str,
    metadata: dict[str, object],
    *_: object,
) -> None:
    """Keep weights quantized under `load_state_dict(assign=True)`. Pickles name this function."""
    refuse_codes(module, state, prefix)
    calibrated = prefix + "bias" in state and isinstance(state.get(prefix + "weight"), FP8Weight)
    if calibrated and isinstance(module, nn.Linear) and module.bias is None:
        add_bias(module, _no_bias(module.weight))
    if not metadata.get("assign_to_params_buffers"):
        return
    for name, parameter in module.named_parameters(recurse=False):
        old, new = local(parameter), state.get(prefix + name)
        if not (isinstance(old, FP8Weight) and isinstance(new, Tensor)):
            continue
        values = local(new)
        if not isinstance(values, FP8Weight) and values.shape == old.shape:
            weight = sharded_like(new, _quantized_like(old, values))
            state[prefix + name] = nn.Parameter(weight, requires_grad=False)


def _quantized_like(old: FP8Weight, values: Tensor) -> FP8Weight:
    quantized = quantize_weight(values.mT if old.transposed else values, old.setting.weight_format)
    if old.input_scale is not None:
        quantized = quantized._replace(input_scale=old.input_scale.to(values.device))
    return FP8Weight(quantized, old.setting, old.transposed, values.dtype)


def add_bias(module: nn.Module, values: Tensor) -> None:
    """Give a linear that has none the bias that corrects its weight's rounding."""
    module.bias = nn.Parameter(values, requires_grad=False)
    setattr(module, ADDED_BIAS, True)
    module.register_load_state_dict_pre_hook(clear_added_bias)


def clear_added_bias(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A weight that is loaded without a bias must not keep the old weight's correction.

    Pickles name this function.
    """
    if (weight := state.get(prefix + "weight")) is not None:
        state.setdefault(prefix + "bias", _no_bias(weight))


def _no_bias(weight: Tensor) -> Tensor:
    return torch.zeros(len(weight), dtype=weight.dtype, device=weight.device)


def requantize(model: nn.Module) -> None:
    for module in model.modules():
        matrices = {name: local(matrix) for name, matrix in own_matrices(module).items()}
        for key, fp8_copy in fp8_copies.get(module, {}).items():
            matrix = matrices.get(str(key.attribute))
            if matrix is not None and fits(fp8_copy, matrix):
                fp8_copy.update(matrix, force=True)
