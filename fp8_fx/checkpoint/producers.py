"""What each producer's config says about the tensors beside it."""

import fnmatch
import functools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fp8_fx.checkpoint import files
from fp8_fx.formats.blockwise import BLOCKWISE_WEIGHT
from fp8_fx.formats.format import Format
from fp8_fx.formats.int8 import PLAIN_INT8, ROTATED_INT8
from fp8_fx.formats.nvfp4 import NVFP4
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.model.recipe import Recipe

FORMAT_VERSION = 1
# The key of our additions, both in a quantization config and in a safetensors header.
OURS = "fp8_fx"
BLOCK = BLOCKWISE_WEIGHT.block_size
Config = Mapping[str, Any]


@dataclass(frozen=True)
class Encoding:
    """How a layer is stored. Each scale is given by the names that it may have in the layer."""

    setting: Setting
    scale: tuple[str, ...] = ()
    block_scales: tuple[str, ...] = ()
    input_scale: tuple[str, ...] = ()
    per_row: bool = False  # `scale` has a value for each output, not one for the matrix.
    block_shape: tuple[int, int] = (1, NVFP4.block_size)
    inverted: bool = False  # `scale` and `input_scale` are stored as their reciprocals.

    @property
    def format(self) -> Format:
        return self.setting.weight_format


@dataclass(frozen=True)
class QuantConfig:
    # Targets are written as compressed-tensors does: a name, a class name or "re:" and a prefix.
    targets: Mapping[str, Encoding]
    ignored: Sequence[str] = ()
    ours: bool = False
    # Whether the file says which way the codes of an [inputs, outputs] weight lie: outputs first.
    oriented: bool = False
    # Brings entries to the names and shapes that `targets` describe.
    adapt: Callable[[Mapping[str, files.Entry]], Mapping[str, files.Entry]] = dict
    # What inverted scales were before rounding, by tensor name.
    exact: Mapping[str, list[float]] = field(default_factory=dict)

    def encoding(self, names: Sequence[str]) -> Encoding | None:
        """For a layer that goes by `names`: its paths, then its classes."""
        target = _best_match(names, self.targets)
        return None if target is None else self.targets[target]

    def quantizes(self, names: Sequence[str]) -> bool:
        return bool(self.encoding(names)) and _best_match(names, self.ignored) is None


def _best_match(names: Sequence[str], targets: Collection[str]) -> str | None:
    for name in names:
        if name in targets:
            return name
        for target in targets:
            if target.startswith("re:") and re.match(target[3:], name):
                return target
    return None


def read_config(folder: Path, metadata: Mapping[str, str]) -> QuantConfig | None:
    """None for a checkpoint that is not quantized."""
    if OURS in metadata:  # It is replaced together with the tensors, so it cannot be stale.
        header = json.loads(metadata[OURS])
        _check_version(header)
        quant = parse(header["quantization_config"])
        return quant and replace(quant, exact=header["exact_scales"])
    config = files.read_json(folder / files.CONFIG)
    modelopt = files.read_json(folder / files.MODELOPT_CONFIG).get("quantization")
    return parse(
        ({"quant_method": "modelopt", **modelopt} if modelopt else None)
        or config.get("quantization_config")
        or config.get("compression_config")
        or (config.get("text_config") or {}).get("quantization_config")
    )


def parse(config: Config | None) -> QuantConfig | None:
    if not config:
        return None
    method = "modelopt" if "quant_algo" in config else None
    return _READERS[_choice(config, "quant_method", _READERS, method)](config)


def _choice(config: Config, key: str, allowed: Collection[Any], default: Any = None) -> Any:
    value = default if config.get(key) is None else config[key]
    if value not in list(allowed):
        raise ValueError(
            f"The quantization config has {key!r}: {value!r}. "
            f"Here fp8_fx reads {', '.join(map(repr, allowed))}."
        )
    return value


def _check_version(section: Config) -> None:
    if section["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has 'format_version' {section['format_version']}, and this fp8_fx "
            f"reads up to {FORMAT_VERSION}. Upgrade fp8_fx to load it."
        )


def _setting(key: str, fields: Config) -> Setting:
    setting = Recipe({key: fields}).rule(key).setting
    assert setting is not None
    return setting


def _block_shape(config: Config, key: str) -> tuple[int, int]:
    match config.get(key):
        case [int(height), int(width)] if height > 0 and width > 0 and width % BLOCK == 0:
            return height, width
    raise ValueError(
        f"The quantization config has {key!r}: {config.get(key)!r}. "
        f"fp8_fx reads blocks of any height and a multiple of {BLOCK} inputs."
    )


def _everywhere(encoding: Encoding, config: Config, *exclusions: str) -> QuantConfig:
    """One encoding, except inside the modules that a glob or the end of a name excludes."""
    globs = [glob for key in exclusions for glob in config.get(key) or ()]
    forms = ("{}", "{}.*", "*.{}", "*.{}.*")
    pattern = "|".join(fnmatch.translate(form.format(glob)) for glob in globs for form in forms)
    return QuantConfig({"re:": encoding}, [f"re:{pattern}"] if globs else [])


_SCALE, _INPUT = ("weight_scale",), ("input_scale",)
_MODELOPT = {
    "FP8": Encoding(Setting("tensorwise"), _SCALE, input_scale=_INPUT),
    "FP8_PER_CHANNEL_PER_TOKEN": Encoding(Setting("rowwise"), _SCALE, per_row=True),
    "NVFP4": Encoding(Setting("nvfp4"), ("weight_scale_2",), _SCALE, _INPUT),
}


def _modelopt(config: Config) -> QuantConfig:
    algorithm = _choice(config, "quant_algo", _MODELOPT)
    if algorithm == "NVFP4":
        _choice(config, "group_size", [16], 16)
    return _everywhere(_MODELOPT[algorithm], config, "exclude_modules", "ignore")


def _fp8(config: Config) -> QuantConfig:
    _choice(config, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    names = ("weight_scale_inv", "weight_scale")  # Both multiply.
    if config.get("weight_block_size") is None:
        kind = _choice(config, "activation_scheme", ["dynamic", "static"], "dynamic")
        inputs = ("input_scale", "activation_scale") if kind == "static" else ()
        encoding = Encoding(Setting("tensorwise"), names, input_scale=inputs)
    else:
        _choice(config, "activation_scheme", ["dynamic"], "dynamic")
        ue8m0 = _choice(config, "scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
        shape = _block_shape(config, "weight_block_size")
        encoding = Encoding(
            Setting("blockwise", ue8m0=ue8m0), block_scales=names, block_shape=shape
        )
    return _everywhere(encoding, config, "modules_to_not_convert", "ignored_layers")


def _fbgemm(config: Config) -> QuantConfig:
    key = "activation_scale_ub"
    setting = _setting(key, {"scale_ub": config.get(key, 1200.0)})
    return _everywhere(Encoding(setting, _SCALE, per_row=True), config, "modules_to_not_convert")


def _gpt_oss(config: Config) -> QuantConfig:
    """Only its experts are quantized, and their inputs are not."""

    def adapt(entries: Mapping[str, files.Entry]) -> dict[str, files.Entry]:
        """`name_blocks` is [experts, outputs, blocks, 16]: the codes of `name`, block by block."""
        adapted = dict(entries)
        for key, entry in entries.items():
            if key.endswith("_proj_blocks"):
                if len(entry.shape) != 4 or entry.shape[-1] != 16:
                    raise ValueError(f"{entry} must be [experts, outputs, inputs / 32, 16].")
                name, shape = key.removesuffix("_blocks"), (*entry.shape[:2], entry.shape[2] * 16)
                if name in entries:
                    raise ValueError(f"Both {entry} and {entries[name]} hold {name!r}.")
                read = functools.partial(lambda whole: whole.read().flatten(2), adapted.pop(key))
                adapted[name] = files.Entry(name, entry.dtype, shape, read)
        return adapted

    encoding = Encoding(Setting("mxfp4_weight_only"), block_scales=("scales",), block_shape=(1, 32))
    targets = {r"re:.*experts\.(gate_up|down)_proj$": encoding}
    return QuantConfig(targets, oriented=True, adapt=adapt)


def _compressed_tensors(config: Config) -> QuantConfig:
    if ours := config.get(OURS):
        _check_version(ours)
    _choice(config, "transform_config", [{}], {})
    _choice(config.get("sparsity_config") or {}, "format", ["dense"], "dense")
    targets: dict[str, Encoding] = {}
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, Mapping) or "targets" not in group:
            raise ValueError(f"{name!r} in 'config_groups' must have 'targets' and 'weights'.")
        if group.get("weights"):
            encoding = group_encoding(group)
            if ours:
                encoding = replace(encoding, setting=_setting(name, ours["settings"][name]))
            targets |= dict.fromkeys(group["targets"], encoding)
    return QuantConfig(targets, config.get("ignore") or (), bool(ours), bool(ours))


def group_encoding(group: Config) -> Encoding:
    """Read one of compressed-tensors' `config_groups`."""
    weights, inputs = group["weights"], group.get("input_activations")
    _choice(group, "output_activations", [None])
    settings = [Setting(name) for name, each in SCHEMES.items() if each.inputs]
    settings.append(Setting("int8", rotate=False))
    defaults, fitting = {"num_bits": 8, "type": "int", "strategy": "tensor"}, settings
    for key in ("num_bits", "type", "strategy", "group_size"):  # Each narrows down the formats.
        options = {each: tensor_arguments(each.weight_format).get(key) for each in fitting}
        if any(options.values()):
            value = _choice(weights, key, dict.fromkeys(options.values()), defaults.get(key))
            fitting = [each for each in fitting if options[each] == value]
    stored, format = fitting[0], fitting[0].weight_format
    for side in filter(None, (weights, inputs)):
        _choice(side, "symmetric", [True], True)
    if format == NVFP4:
        encoding = Encoding(stored, ("weight_global_scale",), _SCALE, inverted=True)
    elif format.block_size:
        shape = (1, format.block_size)
        shape = _block_shape(weights, "block_structure") if format.block_rows > 1 else shape
        encoding = Encoding(stored, block_scales=_SCALE, block_shape=shape)
    else:
        encoding = Encoding(stored, _SCALE, per_row=not format.per_tensor)
    if not inputs:
        return replace(encoding, setting=encoding.setting.weight_only())
    # The input's scales pick the scheme: rowwise and tensorwise take each other's weights.
    usable = {
        tensor_arguments(each.weight_format, is_input=True)["strategy"]: each
        for each in settings
        if each.weight_format.can_hold(format)
    }
    setting = usable[_choice(inputs, "strategy", usable, "tensor")]
    for key, value in tensor_arguments(format, is_input=True).items():
        if key in ("num_bits", "type", "group_size"):
            _choice(inputs, key, [value], defaults.get(key))
    kinds = [True, False, "local"] if setting.has_tensor_scale else [True]
    if _choice(inputs, "dynamic", kinds, False) is not True:
        names = ("input_global_scale",) if encoding.inverted else _INPUT
        encoding = replace(encoding, input_scale=names)
    return replace(encoding, setting=setting)


def tensor_arguments(format: Format, is_input: bool = False) -> dict[str, Any]:
    """A format in the words of compressed-tensors."""
    # No other reader knows the last type, so each refuses the file rather than misread it.
    kind = {PLAIN_INT8: "int", ROTATED_INT8: "rotated_int"}.get(format, "float")  # type: ignore[call-overload]
    arguments = {"num_bits": 8 // format.code.packing, "type": kind, "symmetric": True}
    if not format.block_scale:
        by_row = "token" if is_input else "channel"
        return arguments | {"strategy": "tensor" if format.per_tensor else by_row}
    if format.block_rows > 1 and not is_input:
        shape = [format.block_rows, format.block_size]
        return arguments | {"strategy": "block", "block_structure": shape}
    arguments |= {"strategy": "tensor_group" if format.per_tensor else "group"}
    arguments |= {"group_size": format.block_size}
    return arguments | (
        {"scale_dtype": str(format.block_scale.dtype)} if format.is_microscaled else {}
    )


_READERS: dict[str, Callable[[Config], QuantConfig]] = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "mxfp4": _gpt_oss,
}
