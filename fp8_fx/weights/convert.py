"""Act on all the weights of a model."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fp8_fx.compat.sharding import local, sharded_like
from fp8_fx.formats.format import FLOATS, Quantized
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place, is_transposed, own_matrices
from fp8_fx.model.records import Reason
from fp8_fx.warning import warn
from fp8_fx.weights.codes import refuse_codes
from fp8_fx.weights.copies import fits, fp8_copies
from fp8_fx.weights.layers import NVFP4Linear, override_layer
from fp8_fx.weights.packing import misfit, oriented, quantize_weight
from fp8_fx.weights.sharing import shared_scales
from fp8_fx.weights.tensor import FP8Weight

ADDED_BIAS = "_fp8_fx_added_bias"
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# Quantizes a module's [outputs, inputs] matrix, or its stack of them.
WeightQuantizer = Callable[[Place, nn.Module, Tensor, Setting], Quantized]


def is_convertible(weight: Tensor) -> bool:
    """Whether this rank's part of a parameter is ordinary floats, and not empty."""
    shard = local(weight)
    is_plain = type(shard) in (Tensor, nn.Parameter) and isinstance(weight, nn.Parameter)
    return is_plain and shard.dtype in FLOATS and shard.numel() > 0


def obstacle(catalog: Catalog, place: Place, setting: Setting) -> Reason | None:
    """Why `quantize_` cannot convert one of a model's matrices, if it cannot."""
    module, weight = catalog.modules[place.path], catalog.tensor_at(place)
    if isinstance(module, _CONVOLUTIONS):
        remedy = "Only linears are quantized. An nn.Linear can replace a 1×1 convolution."
        return Reason("it is a convolution", remedy)
    if not catalog.is_linear(place):
        why = "it is no linear layer's weight, and no compiled graph has multiplied by it"
        return Reason(why, "Compile its module, which rewrites it or says why not.")
    if weight.dtype not in FLOATS:
        remedy = "Keep it in bfloat16, float16 or float32, without layerwise casting."
        return Reason(f"its weight is stored as {weight.dtype}", remedy)
    if not is_convertible(weight):
        why = "its weight is empty, a buffer, or of a tensor subclass"
        return Reason(why, "Make it an ordinary parameter.")
    shape = oriented(local(weight).shape, is_transposed(module, place.attribute))
    return misfit(setting, shape[-1])


def plan_conversion(catalog: Catalog) -> dict[Place, tuple[Setting, list[Place]]]:
    """What `quantize_` would convert: the setting and all users of each weight, by its first."""
    planned = {}
    for place, weight in catalog.linears():
        users = catalog.users(weight)
        setting = catalog.decide(weight, users).setting
        if setting and not obstacle(catalog, place, setting):
            planned[users[0]] = setting, users
    return planned


def warn_of_leftovers(catalog: Catalog) -> None:
    """After a conversion. What the recipe or a default leaves alone is no surprise."""
    converted, left = 0, Counter[str]()
    distinct = {id(weight): (place, weight) for place, weight in catalog.matrices()}
    for place, weight in distinct.values():
        decision = catalog.decide(weight, catalog.users(weight))
        if isinstance(local(weight), FP8Weight):
            converted += weight.numel()
        elif decision.selected:
            reason = obstacle(catalog, place, decision.setting) if decision.setting else None
            reason = reason or decision.reason
            assert reason is not None
            left[reason.why] += weight.numel()
            if decision.setting and catalog.is_linear(place) and is_convertible(weight):
                warn(f"fp8_fx leaves {place.layer!r} alone: {reason.why}.")
    if left.total() > converted:
        warn(
            f"fp8_fx.quantize_ left {left.total() / (left.total() + converted):.0%} of the "
            f"selected weights unconverted. The commonest reason: {left.most_common(1)[0][0]}. "
            "fp8_fx.report(model) lists them."
        )


def quantize_in_place(catalog: Catalog, quantizer: WeightQuantizer | None = None) -> None:
    # Only names are listed: a list of the weights would keep every original alive.
    planned = plan_conversion(catalog)
    for place in planned:
        if catalog.tensor_at(place).is_meta:
            raise ValueError(f"{place.layer!r} is on the meta device. Load its weights first.")
    settings = {place: setting for place, (setting, _) in planned.items()}
    scales = {} if quantizer else shared_scales(catalog, settings)
    for first, (setting, users) in planned.items():
        module = catalog.modules[first.path]
        weight = local(getattr(module, first.attribute))
        weight = weight.mT if is_transposed(module, first.attribute) else weight
        quantized = (
            quantizer(first, module, weight, setting)
            if quantizer
            else quantize_weight(weight, setting.weight_format, scale=scales.get(first))
        )
        install(catalog, users, quantized, setting, weight.dtype)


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
    if "extra_repr" not in vars(holder):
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
