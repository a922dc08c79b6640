"""Keep codes from being taken for values. Without their scales they are off by any factor."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fp8_fx.compat.modules import has_load_hook
from fp8_fx.compat.sharding import local

# What a checkpoint keeps beside a weight's codes, or calls packed ones.
_QUANTIZED_NAME = re.compile(
    r".*(weight|_proj)_(packed|blocks|scales?|scale_inv|scale_2|global_scale)|scale_weight"
)
# A scale stretches a matrix's codes to 127 or beyond. Weights that were only cast stay far below.
_LEAST_PEAK_OF_CODES = 64


def are_codes(source: object) -> bool:
    """Whether a plain tensor holds codes, and not values that were cast to one byte."""
    source = local(source)
    if not isinstance(source, Tensor) or hasattr(source, "codes"):
        return False
    if source.itemsize > 1 or source.is_meta or not source.numel():
        return False
    return bool(source.to(torch.bfloat16).abs().amax() >= _LEAST_PEAK_OF_CODES)


def is_scale_name(key: str) -> bool:
    return _QUANTIZED_NAME.fullmatch(key.rpartition(".")[2]) is not None


def codes_error(what: str) -> ValueError:
    return ValueError(
        f"{what} is part of a quantized weight, whose codes would be taken for its values. Load a "
        "quantized checkpoint with fp8_fx.load(model, path). Pass values as floats, with no scales."
    )


def refuse_codes(module: nn.Module, state: Mapping[str, object], prefix: str, *_: object) -> None:
    """A hook of `load_state_dict`, which would ignore the scales. Pickles name this function."""
    targets: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    targets |= module.named_buffers(remove_duplicate=False)
    own_attributes = {name.rpartition(".")[2] for name in targets}
    for key, source in state.items():
        if not key.startswith(prefix):
            continue
        attribute = key.rpartition(".")[2]
        is_scale = attribute not in own_attributes and is_scale_name(key)
        target = targets.get(key.removeprefix(prefix))
        if is_scale or (_holds_values(target) and are_codes(source)):
            raise codes_error(f"{key!r} in this state dict")


def _holds_values(target: Tensor | None) -> bool:
    """Another library's quantized layer may well take codes."""
    if not isinstance(target, nn.Parameter):
        return False
    return hasattr(local(target), "codes") or (target.is_floating_point() and target.itemsize > 1)


def guard(model: nn.Module) -> None:
    """Check a whole state dict before any of it is loaded. It is safe to repeat."""
    if not has_load_hook(model, refuse_codes):
        model.register_load_state_dict_pre_hook(refuse_codes)
