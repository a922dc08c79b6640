"""How `nn.Module` moves its parameters, and keeps its hooks."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# The method behind `to`, `cuda`, `bfloat16` and the like.
APPLY = "_apply"


def apply_without_swapping(
    module: nn.Module,
    weights: Mapping[str, Tensor],
    function: Callable[[Tensor], Tensor],
    *args: Any,
    **kwargs: Any,
) -> nn.Module:
    """Move a module, and treat `weights` as PyTorch treats ordinary parameters.

    It would swap a tensor subclass, which fails while a view or an autograd graph refers to it.
    """
    parameters: dict[str, Any] = module._parameters
    try:
        parameters.update(dict.fromkeys(weights))
        type(module)._apply(module, function, *args, **kwargs)
    finally:
        parameters.update(weights)
    for name, weight in weights.items():
        with torch.no_grad():
            moved = function(weight)
        if moved is weight:
            continue
        if torch._has_compatible_shallow_copy_type(weight, moved):
            weight.data = moved
        else:  # to or from the meta device
            parameters[name] = nn.Parameter(moved, weight.requires_grad)
    return module


def has_load_hook(module: nn.Module, function: Callable[..., None]) -> bool:
    hooks = module._load_state_dict_pre_hooks.values()
    return any(getattr(wrapper, "hook", None) is function for wrapper in hooks)


def remove_load_hooks(module: nn.Module, functions: Collection[Callable[..., None]]) -> None:
    hooks = module._load_state_dict_pre_hooks
    for key, wrapper in list(hooks.items()):
        if getattr(wrapper, "hook", None) in functions:
            del hooks[key]


def nothing_missing() -> Any:
    """What `load_state_dict` returns when every key has matched."""
    return nn.modules.module._IncompatibleKeys([], [])
