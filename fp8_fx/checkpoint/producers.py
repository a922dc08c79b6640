"""What each producer's config says about the tensors beside it."""

import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import regex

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
_MATCH_SECONDS = 0.25
# What `any_expert` writes.
_EXPERTS_TARGET = re.compile(r"re:(\w|\\\.)+\\\.\\d\+(\\\.[A-Za-z_]\w*)*\$")
_JSON_TYPES = {dict: "an object", list: "a list", int: "a whole number", str: "a text"}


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
        target = self._best_match(names, "targets")
        return None if target is None else self.targets[target]

    def quantizes(self, names: Sequence[str]) -> bool:
        ignoring = self._best_match(names, "ignore")
        return bool(self.encoding(names)) and ignoring is None

    def _best_match(self, names: Sequence[str], key: str) -> str | None:
        for name in names:
            for target in (name, any_expert(name)) if self.ours else (name,):
                if target in self._lists[key]:
                    return target
            if pattern := _matching_pattern(name, self._patterns[key]):
                return pattern
        return None

    @functools.cached_property
    def _lists(self) -> dict[str, dict[str, None]]:
        return {"targets": dict.fromkeys(self.targets), "ignore": dict.fromkeys(self.ignored)}

    @functools.cached_property
    def _patterns(self) -> dict[str, list[regex.Pattern[str]]]:
        patterns: dict[str, list[regex.Pattern[str]]] = {key: [] for key in self._lists}
        for key, targets in self._lists.items():
            for target in targets:
                # We write one for each layer of experts. Trying all on each name is quadratic.
                is_looked_up = self.ours and _EXPERTS_TARGET.fullmatch(target)
                if target.startswith("re:") and not is_looked_up:
                    patterns[key].append(_compile(key, target))
        return patterns


def any_expert(layer: str) -> str:
    """The target for one expert's layer and those of its siblings."""
    parts = re.split(r"\.\d+(?=(?:\.[^.\d][^.]*)*$)", layer)
    return "re:" + r"\.\d+".join(map(re.escape, parts)) + "$"


def _compile(key: str, target: str) -> regex.Pattern[str]:
    try:
        return regex.compile(target.removeprefix("re:"))
    except (regex.error, RecursionError) as error:
        raise ValueError(f"{target!r} in {key!r} is no regular expression: {error}.") from None


def _matching_pattern(name: str, patterns: Sequence[regex.Pattern[str]]) -> str | None:
    for pattern in patterns:
        try:
            if pattern.match(name, timeout=_MATCH_SECONDS):
                return f"re:{pattern.pattern}"
        except TimeoutError:
            raise ValueError(
                f"'re:{pattern.pattern}' in 'targets' or 'ignore' takes longer than the limit "
                f"of {_MATCH_SECONDS} s to match {name!r}."
            ) from None
    return None


def read_config(folder: Path, metadata: Mapping[str, str]) -> QuantConfig | None:
    """None for a checkpoint that is not quantized."""
    if OURS in metadata:  # It is replaced together with the tensors, so it cannot be stale.
        header = files.parse_json(metadata[OURS], f"The header's {OURS!r}")
        _check_version(header)
        quant = parse(typed(header, "quantization_config", dict))
        return quant and replace(quant, exact=typed(header, "exact_scales", dict))
    config = files.read_json(folder / files.CONFIG)
    modelopt = typed(files.read_json(folder / files.MODELOPT_CONFIG), "quantization", dict)
    return parse(
        ({"quant_method": "modelopt", **modelopt} if modelopt else None)
        or typed(config, "quantization_config", dict)
        or typed(config, "compression_config", dict)
        or typed(typed(config, "text_config", dict), "quantization_config", dict)
    )


def parse(config: Config | None) -> QuantConfig | None:
    if not config:
        return None
    method = "modelopt" if "quant_algo" in config else None
    return _READERS[choice(config, "quant_method", _READERS, method)](config)


def choice(config: Config, key: str, allowed: Collection[Any], default: Any = None) -> Any:
    """The one of `allowed` that the config has under `key`, in any letter case."""
    value = default if config.get(key) is None else config[key]
    for each in allowed:
        if each == value or (isinstance(each, str) and each.lower() == str(value).lower()):
            return each
    raise ValueError(
        f"The quantization config has {key!r}: {value!r}. "
        f"Here fp8_fx reads {', '.join(map(repr, allowed))}."
    )


def typed(config: Config, key: str, kind: type, of: type = object) -> Any:
    """The value under `key`, or an empty one. `of` is the type of what it contains."""
    value: Any = kind() if config.get(key) is None else config[key]
    if not isinstance(value, kind):
        raise ValueError(f"{key!r} in the config must be {_JSON_TYPES[kind]}, not {value!r:.60}.")
    contained: Any = value.values() if isinstance(value, dict) else value
    if of is not object and not all(isinstance(each, of) for each in contained):
        raise ValueError(f"Each entry of {key!r} in the config must be {_JSON_TYPES[of]}.")
    return value


def _check_version(section: Config) -> None:
    if (version := typed(section, "format_version", int)) > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has 'format_version' {version}, and this fp8_fx "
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
    globs = [glob for key in exclusions for glob in typed(config, key, list, str)]
    forms = ("{}", "{}.*", "*.{}", "*.{}.*")
    pattern = "|".join(fnmatch.translate(form.format(glob)) for glob in globs for form in forms)
    return QuantConfig({"re:": encoding}, [f"re:{pattern}"] if globs else [])


_SCALE, _INPUT = ("weight_scale",), ("input_scale",)
_MODELOPT = {
    "FP8": Encoding(Setting("tensorwise"), _SCALE, input_scale=_INPUT),
    "FP8_PER_CHANNEL_PER_TOKEN": Encoding(Setting("rowwise"), _SCALE, per_row=True),
    "NVFP4": Encoding(Setting("nvfp4"), ("weight_scale_2",), _SCALE, _INPUT),
    "W4A16_NVFP4": Encoding(Setting("nvfp4_weight_only"), ("weight_scale_2",), _SCALE),
}


def _modelopt(config: Config) -> QuantConfig:
    if choice(config, "quant_algo", [*_MODELOPT, "MIXED_PRECISION"]) in _MODELOPT:
        return _everywhere(_modelopt_encoding(config), config, "exclude_modules", "ignore")
    if not (layers := typed(config, "quantized_layers", dict, dict)):
        raise ValueError("MIXED_PRECISION needs 'quantized_layers', with each layer's algorithm.")
    return QuantConfig({name: _modelopt_encoding(each) for name, each in layers.items()})


def _modelopt_encoding(config: Config) -> Encoding:
    encoding = _MODELOPT[choice(config, "quant_algo", _MODELOPT)]
    if encoding.format == NVFP4:
        choice(config, "group_size", [16], 16)
    return encoding


def _fp8(config: Config) -> QuantConfig:
    choice(config, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    names = ("weight_scale_inv", "weight_scale")  # Both multiply.
    if config.get("weight_block_size") is None:
        kind = choice(config, "activation_scheme", ["dynamic", "static"], "dynamic")
        inputs = ("input_scale", "activation_scale") if kind == "static" else ()
        encoding = Encoding(Setting("tensorwise"), names, input_scale=inputs)
    else:
        choice(config, "activation_scheme", ["dynamic"], "dynamic")
        ue8m0 = choice(config, "scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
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
                name = key.removesuffix("_blocks")
                if name in entries:
                    raise ValueError(f"Both {entry} and {entries[name]} hold {name!r}.")
                adapted[name] = adapted.pop(key).then(lambda x: x.flatten(2))._replace(name=name)
        return adapted

    encoding = Encoding(Setting("mxfp4_weight_only"), block_scales=("scales",), block_shape=(1, 32))
    targets = {r"re:.*experts\.(gate_up|down)_proj$": encoding}
    return QuantConfig(targets, oriented=True, adapt=adapt)


def _compressed_tensors(config: Config) -> QuantConfig:
    if ours := typed(config, OURS, dict):
        _check_version(ours)
    choice(config, "transform_config", [{}], {})
    choice(typed(config, "sparsity_config", dict), "format", ["dense"], "dense")
    targets: dict[str, Encoding] = {}
    for name, group in typed(config, "config_groups", dict).items():
        if not isinstance(group, Mapping) or "targets" not in group:
            raise ValueError(f"{name!r} in 'config_groups' must have 'targets' and 'weights'.")
        if group.get("weights"):
            encoding = group_encoding(group)
            if ours:
                fields = typed(typed(ours, "settings", dict), name, dict)
                if not fields:
                    raise ValueError(f"'settings' under {OURS!r} lacks {name!r}.")
                encoding = replace(encoding, setting=_setting(name, fields))
            targets |= dict.fromkeys(typed(group, "targets", list, str), encoding)
    return QuantConfig(targets, typed(config, "ignore", list, str), bool(ours), bool(ours))


def group_encoding(group: Config) -> Encoding:
    """Read one of compressed-tensors' `config_groups`."""
    weights, inputs = typed(group, "weights", dict), typed(group, "input_activations", dict)
    choice(group, "output_activations", [None])
    settings = [Setting(name) for name, each in SCHEMES.items() if each.inputs]
    settings.append(Setting("int8", rotate=False))
    defaults, fitting = {"num_bits": 8, "type": "int", "strategy": "tensor"}, settings
    for key in ("num_bits", "type", "strategy", "group_size"):  # Each narrows down the formats.
        options = {each: tensor_arguments(each.weight_format).get(key) for each in fitting}
        if any(options.values()):
            value = choice(weights, key, dict.fromkeys(options.values()), defaults.get(key))
            fitting = [each for each in fitting if options[each] == value]
    stored, format = fitting[0], fitting[0].weight_format
    for side in filter(None, (weights, inputs)):
        choice(side, "symmetric", [True], True)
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
    setting = usable[choice(inputs, "strategy", usable, "tensor")]
    for key, value in tensor_arguments(format, is_input=True).items():
        if key in ("num_bits", "type", "group_size"):
            choice(inputs, key, [value], defaults.get(key))
    kinds = [True, False, "local"] if setting.has_tensor_scale else [True]
    if choice(inputs, "dynamic", kinds, False) is not True:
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
