"""compressed-tensors, which llm-compressor writes, and so do we."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fp8_fx.checkpoint.json_fields import Json, choice, typed
from fp8_fx.checkpoint.quant_config import (
    BAR_GROUP,
    OURS,
    Encoding,
    PackedIntegers,
    QuantConfig,
    block_shape,
    check_version,
    encoding_or_refusal,
)
from fp8_fx.formats.format import E4M3, Format
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.model.recipe import parse_setting

QUANT_METHOD = "compressed-tensors"
PACK_QUANTIZED = "pack-quantized"
_FOLDED = ("weight_input", "weight_output")
_DEFAULTS = {"num_bits": 8, "type": "int", "strategy": "tensor"}  # of a tensor's arguments


def read(config: Json) -> QuantConfig:
    if ours := typed(config, OURS, dict):
        check_version(ours)
    else:
        _refuse_online_transforms(typed(config, "transform_config", dict))
    choice(typed(config, "sparsity_config", dict), "format", ["dense"], "dense")
    targets: dict[str, Encoding | str] = {}
    for name, group in typed(config, "config_groups", dict).items():
        if not isinstance(group, Mapping) or "targets" not in group:
            raise ValueError(f"{name!r} in 'config_groups' must have 'targets' and 'weights'.")
        if not group.get("weights") or (ours and name == BAR_GROUP):
            continue
        group = {**group, "format": group.get("format") or config.get("format")}
        encoding = encoding_or_refusal(group_encoding, group)
        if ours and isinstance(encoding, Encoding):
            encoding = replace(encoding, setting=_saved_setting(ours, name))
        targets |= dict.fromkeys(typed(group, "targets", list, of=str), encoding)
    return QuantConfig(
        dict(sorted(targets.items())),  # compressed-tensors tries patterns in this order.
        typed(config, "ignore", list, of=str),
        ours=bool(ours),
        oriented=bool(ours),
        kv_cache_scheme=typed(config, "kv_cache_scheme", dict) or None,
    )


def _refuse_online_transforms(transforms: Json) -> None:
    """One that is folded into the weights leaves nothing to do at run time."""
    for name, scheme in typed(transforms, "config_groups", dict, of=dict).items():
        for use in typed(scheme, "apply", list, of=dict):
            if use.get("location") not in _FOLDED:
                raise ValueError(
                    f"{name!r} in 'transform_config' has the 'location' {use.get('location')!r}. "
                    f"fp8_fx reads only transforms that are folded into the weights: {_FOLDED}."
                )


def _saved_setting(ours: Json, group: str) -> Setting:
    fields = typed(typed(ours, "settings", dict), group, dict)
    setting = parse_setting(group, fields) if fields else None
    if setting is None:
        raise ValueError(f"'settings' under {OURS!r} lacks {group!r}.")
    return setting


def group_encoding(group: Json) -> Encoding:
    """Read one of the `config_groups`."""
    weights, inputs = typed(group, "weights", dict), typed(group, "input_activations", dict)
    choice(group, "output_activations", [None])
    if group.get("format") == PACK_QUANTIZED:
        return _packed_encoding(weights)
    encoding = _weight_encoding(weights)
    choice(weights, "symmetric", [True], True)
    if not inputs:
        return encoding.weight_only()
    with_inputs = encoding_or_refusal(functools.partial(_with_inputs, encoding), inputs)
    if isinstance(with_inputs, str):
        return replace(encoding, input_refusal=with_inputs)
    return with_inputs


def _packed_encoding(weights: Json) -> Encoding:
    """Its inputs stay unquantized unless a recipe says otherwise."""
    choice(weights, "type", ["int"], "int")
    strategy = choice(weights, "strategy", ["channel", "group", "tensor"], "tensor")
    group_size = typed(weights, "group_size", int) if strategy == "group" else None
    if group_size is not None and group_size < 1:
        raise ValueError(f"The 'strategy' 'group' needs a 'group_size', not {group_size}.")
    bits = choice(weights, "num_bits", range(1, 9), 8)
    packed = PackedIntegers(bits, group_size, choice(weights, "symmetric", [True, False], True))
    setting, per_row = Setting("int8_weight_only"), strategy != "tensor"
    return Encoding(setting, scale=("weight_scale",), per_row=per_row, packed=packed)


def _with_inputs(encoding: Encoding, inputs: Json) -> Encoding:
    choice(inputs, "symmetric", [True], True)
    setting = _setting_for_inputs(inputs, encoding.format)
    kinds = [True, False, "local"] if setting.has_tensor_scale else [True]
    if choice(inputs, "dynamic", kinds, False) is not True:
        name = "input_global_scale" if encoding.inverted else "input_scale"
        encoding = replace(encoding, input_scale=(name,))
    return replace(encoding, setting=setting)


def _known_settings() -> list[Setting]:
    settings = [Setting(name) for name, scheme in SCHEMES.items() if scheme.inputs]
    rotating = [setting for setting in settings if setting.weight_format.rotates]
    return settings + [replace(setting, rotate=False) for setting in rotating]


def _weight_encoding(weights: Json) -> Encoding:
    fitting = _known_settings()
    for key in ("num_bits", "type", "strategy", "group_size"):  # Each narrows down the formats.
        values = {setting: tensor_arguments(setting.weight_format).get(key) for setting in fitting}
        if any(values.values()):
            value = choice(weights, key, dict.fromkeys(values.values()), _DEFAULTS.get(key))
            fitting = [setting for setting in fitting if values[setting] == value]
    setting, format = fitting[0], fitting[0].weight_format
    scale = ("weight_scale",)
    if format.has_global_scale:
        return Encoding(setting, scale=("weight_global_scale",), block_scales=scale, inverted=True)
    if format.block_rows > 1:
        shape = block_shape(weights, "block_structure")
        return Encoding(setting, block_scales=scale, block_shape=shape)
    if format.block_size:
        return Encoding(setting, block_scales=scale, block_shape=(1, format.block_size))
    return Encoding(setting, scale=scale, per_row=not format.per_tensor)


def _setting_for_inputs(inputs: Json, format: Format) -> Setting:
    """The input's scales pick the scheme: rowwise and tensorwise take each other's weights."""
    by_strategy = {
        tensor_arguments(setting.weight_format, is_input=True)["strategy"]: setting
        for setting in _known_settings()
        if setting.weight_format.can_hold(format)
    }
    setting = by_strategy[choice(inputs, "strategy", by_strategy, "tensor")]
    expected = tensor_arguments(format, is_input=True)
    for key in ("num_bits", "type", "group_size"):
        if key in expected:
            choice(inputs, key, [expected[key]], _DEFAULTS.get(key))
    return setting


def tensor_arguments(format: Format, is_input: bool = False) -> dict[str, Any]:
    """A format in the words of compressed-tensors."""
    bits = 8 // format.code.packing
    arguments = {"num_bits": bits, "type": _type_of(format), "symmetric": True}
    if not format.block_scale:
        by_row = "token" if is_input else "channel"
        return arguments | {"strategy": "tensor" if format.per_tensor else by_row}
    if format.block_rows > 1 and not is_input:
        shape = [format.block_rows, format.block_size]
        return arguments | {"strategy": "block", "block_structure": shape}
    arguments["strategy"] = "tensor_group" if format.per_tensor else "group"
    arguments["group_size"] = format.block_size
    if format.is_microscaled:
        arguments["scale_dtype"] = str(format.block_scale.dtype)
    return arguments


def _type_of(format: Format) -> str:
    """Other readers know only "int" and "float", so they refuse the rest and cannot misread it."""
    code = format.code
    if code.is_float8 and code != E4M3:  # To them, "float" of eight bits means e4m3.
        return code.name
    kind = "int" if code.is_integer else "float"
    return f"rotated_{kind}" if format.rotates else kind
