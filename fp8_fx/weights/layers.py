"""How a module changes when it is converted. Pickles name all that is defined here."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch.nn.functional as F
from torch import Tensor, nn

from fp8_fx import ops
from fp8_fx.compat.modules import APPLY, apply_without_swapping
from fp8_fx.compat.sharding import local
from fp8_fx.weights.tensor import NO_TORCHSCRIPT, FP8Weight


class Method:
    """A method of one module. A bound one would form a cycle, and keep `del` from freeing it."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self.module = function, weakref.ref(module)
        # PyTorch calls a layer's methods through `self`, so its classes can stay as they are.
        if function not in _LAYER_METHODS.values():
            _Binder.install(type(module), function.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if module is None:
            raise ReferenceError(
                "This method belongs to a converted layer that was freed. Copy such a layer with "
                "copy.deepcopy, not copy.copy."
            )
        return self.function(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """diffusers passes a method only the arguments that it names."""
        return inspect.signature(functools.partial(self.function, None))

    def __reduce__(self) -> tuple[object, ...]:
        return Method, (self.function, self.module())


class _Binder:
    """Sits on a class, and binds a module's `Method` when it is looked up.

    Nothing else keeps the model alive in `from_pretrained(a).save_pretrained(b)`. Modules without
    a `Method` get what they got before.
    """

    def __init__(self, owner: type, name: str) -> None:
        self.owner, self.name, self.replaced = owner, name, vars(owner).get(name)

    @classmethod
    def install(cls, owner: type, name: str) -> None:
        if not isinstance(vars(owner).get(name), cls):
            setattr(owner, name, cls(owner, name))

    def __get__(self, module: nn.Module | None, cls: type) -> Any:
        # A subclass's call through `super()` must reach the class's method, not the module's.
        is_direct = inspect.getattr_static(cls, self.name) is self
        if module is not None and is_direct and self.name in vars(module):
            own = vars(module)[self.name]
            return types.MethodType(own.function, module) if isinstance(own, Method) else own
        if self.replaced is not None:
            return self.replaced.__get__(module, cls)
        return getattr(super(self.owner, cls if module is None else module), self.name)

    def __set__(self, module: nn.Module, value: object) -> None:
        vars(module)[self.name] = value

    def __delete__(self, module: nn.Module) -> None:
        if self.name not in vars(module):
            raise AttributeError(self.name)
        del vars(module)[self.name]


def override(module: nn.Module, function: Callable[..., Any]) -> None:
    """Replace one module's method of that name. Libraries recognize its class, so that stays."""
    setattr(module, function.__name__, Method(function, module))


def override_layer(module: nn.Module) -> None:
    """For a module that holds a converted weight."""
    for name, function in _LAYER_METHODS.items():
        setattr(module, name, Method(function, module))


def extra_repr(module: nn.Module) -> str:
    weights = {name: local(weight) for name, weight in module.named_parameters(recurse=False)}
    converted = [
        f"{name}=FP8Weight({weight.setting.scheme})"
        for name, weight in weights.items()
        if isinstance(weight, FP8Weight)
    ]
    return ", ".join(filter(None, [type(module).extra_repr(module), *converted]))


def move(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    weights = {name: weight for name, weight in parameters if isinstance(weight, FP8Weight)}
    return apply_without_swapping(module, weights, *args, **kwargs)


def refuse_script(module: nn.Module) -> nn.Module:
    if any(isinstance(weight, FP8Weight) for weight in module.parameters(recurse=False)):
        raise RuntimeError(NO_TORCHSCRIPT)
    return module


_LAYER_METHODS: dict[str, Callable[..., Any]] = {
    "extra_repr": extra_repr,
    APPLY: move,
    "__prepare_scriptable__": refuse_script,
}


class NVFP4Linear(nn.Linear):
    """Also takes `(codes, block_scales)`, or those and a global scale."""

    def forward(self, input: Tensor | tuple[Tensor, ...]) -> Tensor:
        if isinstance(input, Tensor):
            return F.linear(input, self.weight, self.bias)
        weight = cast(FP8Weight, self.weight)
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
