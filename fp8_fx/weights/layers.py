"""How a module changes when it is converted. Pickles name all that is defined here."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fp8_fx import ops
from fp8_fx.compat.sharding import local
from fp8_fx.weights.tensor import FP8Weight


class Method:
    """A method of one module. A bound one would form a cycle, and keep `del` from freeing it."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self.module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module(), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """diffusers passes a method only the arguments that it names."""
        return inspect.signature(functools.partial(self.function, None))

    def __reduce__(self) -> Any:
        return Method, (self.function, self.module())


def override(module: nn.Module, function: Callable[..., Any]) -> None:
    """Replace one module's method of that name. Libraries recognize its class, so that stays."""
    setattr(module, function.__name__, Method(function, module))


def extra_repr(module: nn.Module) -> str:
    weights = {name: local(each) for name, each in module.named_parameters(recurse=False)}
    converted = [
        f"{name}=FP8Weight({each.setting.scheme})"
        for name, each in weights.items()
        if isinstance(each, FP8Weight)
    ]
    return ", ".join(filter(None, [type(module).extra_repr(module), *converted]))


class NVFP4Linear(nn.Linear):
    """Also takes `(codes, block_scales)`, or those and a global scale."""

    def forward(self, input: Tensor | tuple[Tensor, ...]) -> Tensor:
        if isinstance(input, Tensor):
            return F.linear(input, self.weight, self.bias)
        weight: Any = self.weight
        codes, block_scales, scale = (*input, None) if len(input) == 2 else input
        return ops.linear(
            x=codes,
            codes=[weight.codes],
            scales=[weight.scale],
            biases=[self.bias],
            weights=[None],
            x_scale=scale,
            block_scales=[weight.block_scales],
            x_block_scales=block_scales,
            input_scale=weight.input_scale,
            dtype=weight.dtype,
            scheme=weight.setting.scheme,
        )[0]
