"""What each producer's config says about the tensors beside it.

A file here that has a `QUANT_METHOD`, and a `read` from such a config to a `QuantConfig`, is found
by itself. ComfyUI has no config: it marks the tensors in the file.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from fp8_fx.checkpoint import files
from fp8_fx.checkpoint.json_fields import Json, choice, typed
from fp8_fx.checkpoint.quant_config import OURS, QuantConfig, check_version


def read_config(folder: Path, metadata: Mapping[str, str]) -> QuantConfig | None:
    """None for a checkpoint that is not quantized. `metadata` is that of its safetensors."""
    if OURS in metadata:  # It is replaced together with the tensors, so it cannot be stale.
        header = files.parse_json(metadata[OURS], f"The header's {OURS!r}")
        check_version(header)
        quant = _parse(typed(header, "quantization_config", dict))
        if quant is None:
            return None
        return replace(quant, exact_scales=typed(header, "exact_scales", dict))
    config = files.read_json(folder / files.CONFIG)
    if modelopt := typed(files.read_json(folder / files.MODELOPT_CONFIG), "quantization", dict):
        return _parse({"quant_method": "modelopt", **modelopt})
    section = (
        typed(config, "quantization_config", dict)
        or typed(config, "compression_config", dict)
        or typed(typed(config, "text_config", dict), "quantization_config", dict)
    )
    # DeepSeek-V4 has this key outside the section.
    return _parse(section and {"expert_dtype": config.get("expert_dtype"), **section})


def _parse(config: Json) -> QuantConfig | None:
    if not config:
        return None
    implied = "modelopt" if "quant_algo" in config else None
    method = choice(config, "quant_method", _readers(), implied)
    return _readers()[method](config)


@functools.cache
def _readers() -> dict[str, Callable[[Json], QuantConfig]]:
    names = [found.name for found in pkgutil.iter_modules(__path__, prefix=f"{__name__}.")]
    modules = map(importlib.import_module, names)
    return {
        module.QUANT_METHOD: module.read for module in modules if "QUANT_METHOD" in vars(module)
    }
