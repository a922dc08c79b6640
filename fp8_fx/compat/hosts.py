"""Every private attribute of the hosts, accelerate and compressed-tensors that the package uses.

Nothing here imports them. An attribute that the host always defines is read without a default, so
that a renamed one is an error. tests/integrations/test_hosts.py has a test of each.
"""

import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from transformers import CompileConfig, PreTrainedConfig, PreTrainedModel

# The key under which a diffusers config names its model's class.
DIFFUSERS_CLASS_KEY = "_class_name"


def has_accelerate_hook(module: nn.Module) -> bool:
    return hasattr(module, "_hf_hook")


def is_offloaded(module: nn.Module | None) -> bool:
    """Whether an accelerate hook brings the module's weights in for each call."""
    return _offloads(getattr(module, "_hf_hook", None))


def unwrap_decompressed(module: nn.Module) -> None:
    """Make an ordinary layer of one that compressed-tensors has loaded and decompressed.

    It keeps its scales and a `forward` that rounds. It also copies an assigned weight into the old
    one, so a converted weight would become plain values without a word.
    """
    if getattr(module, "quantization_status", None) != "decompressed":
        return
    library = sys.modules["compressed_tensors"]
    library.offload.remove_dispatch(module, onload_tensors=True)
    library.quantization.QuantizationMetadata.clear_quantization(module)
    del module.quantization_status


def _offloads(hook: object) -> bool:
    inner_hooks = getattr(hook, "hooks", ())  # of a `SequentialHook`
    return getattr(hook, "offload", False) or any(map(_offloads, inner_hooks))


def compiled_decode_step(model: object) -> Callable[..., object] | None:
    """What transformers' `generate` has compiled for this model so far, if anything."""
    return vars(model).get("_compiled_call")


def default_compile_config(model: "PreTrainedModel") -> "CompileConfig":
    """What `generate` compiles with if it is given no config."""
    return model._default_compile_config()


def compile_on_any_device(config: "CompileConfig") -> None:
    """Otherwise `generate` does not compile on a CPU."""
    config._compile_all_devices = True  # type: ignore[assignment]


def has_adapter(model: "PreTrainedModel") -> bool:
    """Whether `add_adapter` or `load_adapter` has put a PEFT adapter into the model."""
    return model._hf_peft_config_loaded


def may_be_missing(model: "PreTrainedModel", tensor_name: str) -> bool:
    """Whether the model says that it computes this tensor if a checkpoint has none."""
    patterns = model._keys_to_ignore_on_load_missing or ()
    return any(re.search(pattern, tensor_name) for pattern in patterns)


def set_conversions_to_undo(model: "PreTrainedModel", conversions: list[Any]) -> None:
    """Saving applies these in reverse to the names of the tensors."""
    model._weight_conversions = conversions  # type: ignore[assignment]


def has_own_code(model_or_config: "PreTrainedModel | PreTrainedConfig") -> bool:
    """Whether its class is from the model's repository, and saving must copy that file."""
    return model_or_config._auto_class is not None


def build_from_config(
    model_class: "type[PreTrainedModel]", config: "PreTrainedConfig", **options: Any
) -> "PreTrainedModel":
    """Unlike the constructor, this takes `dtype` and `attn_implementation`."""
    return model_class._from_config(config, **options)


def transformers_fp32_patterns(model: "PreTrainedModel", dtype: torch.dtype) -> list[str]:
    """Regular expressions for the names of the tensors that stay fp32 in a model of `dtype`."""
    return [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]


def diffusers_fp32_patterns(model: Any) -> list[str]:
    """Regular expressions for the names of the tensors that stay fp32 in any dtype."""
    return [rf"(^|\.){re.escape(name)}(\.|$)" for name in model._keep_in_fp32_modules or ()]


def modules_kept_in_fp32(model: Any) -> list[str]:
    """Parts of names. Only transformers has the second list."""
    strict = getattr(model, "_keep_in_fp32_modules_strict", None)
    return [*(model._keep_in_fp32_modules or ()), *(strict or ())]


def forget_quantizer(model: Any) -> None:
    """Remove what either host notes on a model that it loads with a quantization config."""
    vars(model).pop("hf_quantizer", None)
    vars(model).pop("quantization_method", None)
    vars(model).pop("is_quantized", None)
    if isinstance(model.config, dict):  # diffusers freezes it.
        kept = {key: value for key, value in model.config.items() if key != "quantization_config"}
        model._internal_dict = type(model.config)(kept)
    else:
        vars(model.config).pop("quantization_config", None)


def unsplittable_classes(model: Any) -> list[str]:
    """The names of the classes whose modules must each lie on one device."""
    return list(model._no_split_modules or ())


def transformers_unmoved_arguments(model: "PreTrainedModel") -> list[str]:
    """The arguments of `forward`, such as the cache, that accelerate must not move."""
    return list(model._skip_keys_device_placement or ())


def diffusers_unmoved_arguments(model: Any) -> list[str]:
    return list(model._skip_keys or ())
