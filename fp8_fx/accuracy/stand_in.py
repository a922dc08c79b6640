"""Copies to measure on, so that the user's model and inputs stay as they are."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8_fx.catalog import attach
from fp8_fx.torch_internals import uncompiled

_COPIED = (nn.Module, Tensor, dict, list, tuple, set, functools.partial)


class _Detaching(TorchFunctionMode):
    """`deepcopy` alone refuses a tensor that has a gradient history."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def duplicate(value: Any, memo: dict[int, Any] | None = None) -> Any:
    with torch.inference_mode(False), _Detaching():
        return copy.deepcopy(value, memo)


def stand_in(model: nn.Module, recipe: Mapping[str, Any] | None) -> nn.Module:
    """An uncompiled copy in eval mode, with the same parameters and its own buffers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    memo: dict[int, Any] = {id(each): each for each in model.parameters()}
    for module in model.modules():
        for value in vars(module).values():  # Locks and the like cannot be copied.
            if not isinstance(value, _COPIED) and not inspect.ismethod(value):
                memo[id(value)] = value
    twin = duplicate(uncompiled(model), memo)
    for module in list(twin.modules()):
        for name, part in [*module.named_children(), ("forward", vars(module).get("forward"))]:
            if (plain := uncompiled(part)) is not part:
                setattr(module, name, plain if name != "forward" else duplicate(plain, memo))
    if recipe is not None:
        attach(twin, recipe)
    twin.eval()
    return twin


@contextlib.contextmanager
def aside(model: nn.Module, compiling: bool = False, grad: bool = False) -> Iterator[None]:
    """Run in known modes, and give back the random numbers that the model draws."""
    gpus = {each.device for each in model.parameters() if each.is_cuda}
    with (
        torch.random.fork_rng(gpus),
        torch.compiler.set_stance("default" if compiling else "force_eager"),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
    ):
        yield
