"""Build a transformers or diffusers model from its config, on the meta device."""

import copy
import importlib.util
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8_fx.checkpoint import files, hub, names
from fp8_fx.checkpoint.save.configs import QUANTIZATION_KEYS
from fp8_fx.compat import hosts
from fp8_fx.formats.format import FLOATS
from fp8_fx.model.catalog import Catalog

DtypeLike = torch.dtype | str | None
# Each unit of these is a Python object, which costs time even on the meta device.
_LIMITS = {
    r"(^n|num)_(\w+_)?(layers?|blocks)$|^(\w+coder_layers|depths?|layers_per_block)$": 1024,
    r"(^n|num)_(\w+_)?experts$": 2**14,
    r"^num_labels$": 2**18,
}
# The hosts check few of a config's values, so a wrong one fails wherever it is first used.
_FROM_BAD_VALUES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
)
# Arguments of the hosts' from_pretrained that are no attribute of a config.
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def check_folder(folder: Path) -> None:
    if not (folder / files.CONFIG).exists():
        hint = "fp8_fx.load needs none."
        if (folder / hub.PIPELINE).exists():
            hint = "It is a pipeline: name its denoiser as the subfolder, such as 'transformer'."
        raise FileNotFoundError(f"{folder} has no {files.CONFIG}. {hint}")


def build(
    folder: Path, dtype: DtypeLike, entries: Mapping[str, files.Entry], overrides: Mapping[str, Any]
) -> nn.Module:
    """`overrides` change the config, as the keywords of the host's `from_pretrained` do."""
    fields = _plain(files.read_json(folder / files.CONFIG))
    host = "diffusers" if hosts.DIFFUSERS_CLASS_KEY in fields else "transformers"
    if importlib.util.find_spec(host) is None:
        raise ImportError(f'from_pretrained needs {host}: pip install "fp8_fx[{host}]"')
    builder = _of_diffusers if host == "diffusers" else _of_transformers
    from huggingface_hub.errors import StrictDataclassError

    try:
        model, unused = builder(folder, fields, dtype, entries, dict(overrides))
    except (*_FROM_BAD_VALUES, StrictDataclassError) as error:
        raise ValueError(
            f"{host} cannot build a model from {folder / files.CONFIG}: {error}"
        ) from error
    for name in unused.keys() & overrides.keys():
        raise TypeError(
            f"{name!r} is neither an argument of fp8_fx.from_pretrained nor a key of the config."
        )
    return model.eval()


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    """Without the quantization config, on which the host would act itself."""
    for key, value in config.items():
        for pattern, limit in _LIMITS.items():
            counts = value if isinstance(value, list) else [value]
            is_large = any(isinstance(count, int) and count > limit for count in counts)
            if is_large and re.search(pattern, key):
                raise ValueError(f"The config's {key!r} is {value}, past the limit of {limit}.")
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in QUANTIZATION_KEYS
        and not ("_implementation" in key and "/" in str(value))  # names code on the hub
    }


def _dtype(
    asked: DtypeLike, configured: DtypeLike, entries: Mapping[str, files.Entry]
) -> torch.dtype:
    if asked in (None, "auto"):
        floats = [
            entry
            for entry in entries.values()
            if entry.dtype in FLOATS and "_scale" not in entry.name
        ]
        largest = max(floats, key=lambda entry: math.prod(entry.shape), default=None)
        asked = configured or (largest.dtype if largest else torch.float32)
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if dtype is None or dtype not in FLOATS:
        raise ValueError(f"dtype must be one of {FLOATS}, not {asked!r}.")
    return dtype


def _of_transformers(
    folder: Path,
    fields: dict[str, Any],
    dtype: DtypeLike,
    entries: Mapping[str, files.Entry],
    overrides: dict[str, Any],
) -> tuple[nn.Module, dict[str, Any]]:
    """The model, and the arguments that nothing took."""
    import transformers

    options = {key: overrides.pop(key) for key in _IMPLEMENTATIONS if key in overrides}
    generation = overrides.pop("generation_config", None)
    if (given := overrides.pop("config", None)) is not None:
        fields = _plain(given.to_dict()) | {"architectures": fields.get("architectures")}
    if fields.get("auto_map") and fields.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(
            "This model needs code from its repository, which fp8_fx never runs. Load it with "
            "transformers and quantization_config=fp8_fx.FP8FxConfig(), or build it and use "
            "fp8_fx.load."
        )
    with tempfile.TemporaryDirectory() as scratch:
        files.write_json(Path(scratch, files.CONFIG), fields)
        config, unused = transformers.AutoConfig.from_pretrained(
            scratch, trust_remote_code=False, return_unused_kwargs=True, **overrides
        )
    options["dtype"] = _dtype(dtype, config.dtype, entries)
    name = (config.architectures or ["AutoModel"])[0]
    model_class: Any = getattr(transformers, name, None)
    with torch.device("meta"):
        if isinstance(config, getattr(model_class, "config_class", None) or ()):
            model = hosts.build_from_config(model_class, config, **options)
        elif name == "AutoModel" or name.endswith("ForCausalLM"):
            auto = model_class if name == "AutoModel" else transformers.AutoModelForCausalLM
            model = auto.from_config(config, trust_remote_code=False, **options)
        else:
            raise ValueError(f"transformers has no {name!r}. Build it, and use fp8_fx.load.")
    _widen(model, hosts.transformers_fp32_patterns(model, options["dtype"]))
    stored = files.read_json(folder / files.GENERATION_CONFIG)
    if generation is not None:
        model.generation_config = copy.deepcopy(generation)
    elif stored and model.can_generate():
        stored.pop("compile_config", None)  # Older releases saved it, and transformers refuses it.
        model.generation_config = type(model.generation_config).from_dict(stored)
    return model, unused


def _of_diffusers(
    folder: Path,
    fields: dict[str, Any],
    dtype: DtypeLike,
    entries: Mapping[str, files.Entry],
    overrides: dict[str, Any],
) -> tuple[nn.Module, dict[str, Any]]:
    import accelerate
    import diffusers

    class_name = fields[hosts.DIFFUSERS_CLASS_KEY]
    model_class = getattr(diffusers, str(class_name), None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        raise ValueError(f"diffusers has no model {class_name!r}. Build it, and use fp8_fx.load.")
    dtype, default = _dtype(dtype, None, entries), torch.get_default_dtype()
    try:
        torch.set_default_dtype(dtype)
        # Buffers stay real: diffusers cannot compute them again.
        with accelerate.init_empty_weights(include_buffers=False):
            model, unused = model_class.from_config(fields, return_unused_kwargs=True, **overrides)  # type: ignore[attr-defined]
    finally:
        torch.set_default_dtype(default)
    _widen(model, hosts.diffusers_fp32_patterns(model))
    return model, unused


def _widen(model: nn.Module, patterns: list[str]) -> None:
    """Some tensors stay in fp32 whatever the model's dtype, such as DeepSeek's routing bias."""
    catalog = Catalog({"": model})
    for name, place in names.places_of(catalog).items():
        tensor = catalog.tensor_at(place)
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()
