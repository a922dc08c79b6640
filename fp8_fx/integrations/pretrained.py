"""Build a transformers model from its folder, without ever holding its unquantized weights."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fp8_fx.checkpoint import files, names
from fp8_fx.checkpoint.dummy import random_entries
from fp8_fx.checkpoint.loading import fill
from fp8_fx.checkpoint.producers import read_config
from fp8_fx.formats.format import FLOATS
from fp8_fx.model import catalog


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str],
    recipe: Mapping[str, Any] | None = None,
    weight_only: bool = False,
    dummy: bool = False,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
) -> nn.Module:
    """A transformers model with quantized linears, in eval mode.

    A quantized checkpoint's settings hold except where `recipe` has a key. `weight_only` leaves
    activations unquantized. `dummy` reads only the config, and makes up the weights.
    """
    if importlib.util.find_spec("transformers") is None:
        raise ImportError('from_pretrained needs transformers: pip install "fp8_fx[transformers]"')
    if device is not None and torch.device(device).type == "meta":
        raise ValueError("The meta device holds no weights. To read none, pass dummy=True.")
    folder = _folder(path_or_hub_id, with_weights=not dummy)
    nothing: Any = contextlib.nullcontext(({}, {}))
    with nothing if dummy else files.open_checkpoint(folder) as (entries, metadata):
        quant, config = read_config(folder, metadata), _config(folder)
        model = _on_meta(config, _dtype(dtype, config, entries))
        generation = files.read_json(folder / files.GENERATION_CONFIG)
        if generation and model.can_generate():
            model.generation_config = type(model.generation_config).from_dict(generation)
        model.name_or_path = model.config.name_or_path = str(path_or_hub_id)
        named = catalog.attach(model.eval(), recipe)
        if dummy:
            entries = random_entries(named, quant)
            quant = quant and dataclasses.replace(quant, ours=True, oriented=True)
        fill(model, entries, quant, weight_only, dummy, device)
    return model


def _dtype(asked: Any, config: Any, entries: Mapping[str, files.Entry]) -> torch.dtype:
    if asked in (None, "auto"):
        floats = [each for each in entries.values() if each.dtype in FLOATS]
        largest = max(floats, key=lambda each: math.prod(each.shape), default=None)
        asked = config.dtype or (largest.dtype if largest else torch.float32)
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if dtype not in FLOATS:
        raise ValueError(f"dtype must be one of {FLOATS}, not {asked!r}.")
    return dtype


def _folder(path_or_hub_id: str | os.PathLike[str], with_weights: bool) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    path = Path(path_or_hub_id).expanduser()
    if path.is_dir():
        return path
    if path.exists() or not isinstance(path_or_hub_id, str):
        raise FileNotFoundError(f"{path} is not a folder.")
    wanted = [files.CONFIG, files.GENERATION_CONFIG, files.MODELOPT_CONFIG]
    wanted += [files.INDEX, "model*.safetensors"] if with_weights else []
    try:
        return Path(huggingface_hub.snapshot_download(path_or_hub_id, allow_patterns=wanted))
    except HFValidationError:
        raise FileNotFoundError(f"{path} is neither a folder nor a name on the hub.") from None


def _config(folder: Path) -> Any:
    """Without the quantization config, on which transformers would act itself."""
    import transformers

    if not (folder / files.CONFIG).exists():
        raise FileNotFoundError(f"{folder} has no {files.CONFIG}. fp8_fx.load needs none.")
    fields = _plain(files.read_json(folder / files.CONFIG))
    with tempfile.TemporaryDirectory() as scratch:
        files.write_json(Path(scratch, files.CONFIG), fields)
        return transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
        and not ("_implementation" in key and "/" in str(value))  # names code on the hub
    }


def _on_meta(config: Any, dtype: torch.dtype) -> Any:
    import transformers

    name = (config.architectures or ["AutoModel"])[0]
    kind: Any = getattr(transformers, name, None)
    with torch.device("meta"):
        if isinstance(config, getattr(kind, "config_class", None) or ()):
            model = kind._from_config(config, dtype=dtype)
        elif name == "AutoModel" or name.endswith("ForCausalLM"):
            auto = kind if name == "AutoModel" else transformers.AutoModelForCausalLM
            model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
        else:
            raise ValueError(f"transformers has no {name!r}. Build it, and use fp8_fx.load.")
    _widen(model, list(model._get_dtype_plan(dtype)))
    return model


def _widen(model: nn.Module, patterns: list[str]) -> None:
    """Some tensors stay in fp32 whatever the model's dtype, such as DeepSeek's routing bias."""
    named = catalog.Catalog({"": model})
    for name, place in names.places_of(named).items():
        tensor = named.tensor_at(place)
        listed = any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)
        if listed and tensor.is_floating_point():
            tensor.data = tensor.data.float()
