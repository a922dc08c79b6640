"""Run a replica of a model, so that the model, its compiled code and the random state stay put."""

import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8_fx.compat.dynamo import uncompiled
from fp8_fx.model.catalog import attach
from fp8_fx.model.recipe import RecipeLike
from fp8_fx.weights.layers import Method

Value = TypeVar("Value")
_COPIED = (nn.Module, Tensor, dict, list, tuple, set, functools.partial, Method)


class _Detaching(TorchFunctionMode):
    """`deepcopy` alone refuses a tensor that has a gradient history."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def duplicate(value: Value, memo: dict[int, Any] | None = None) -> Value:
    with torch.inference_mode(False), _Detaching():
        return copy.deepcopy(value, memo)


def replica_of(model: nn.Module, recipe: RecipeLike, shared: Iterable[Tensor] = ()) -> nn.Module:
    """An uncompiled copy in eval mode, with the same weights, and own buffers unless `shared`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    memo: dict[int, Any] = {id(weight): _for_autograd(weight) for weight in model.parameters()}
    memo |= {id(buffer): buffer for buffer in shared}
    for module in model.modules():
        for value in vars(module).values():  # Locks and the like cannot be copied.
            if not isinstance(value, _COPIED) and not inspect.ismethod(value):
                memo[id(value)] = value
    replica = duplicate(uncompiled(model), memo)
    for module in list(replica.modules()):
        for name, child in list(module.named_children()):
            if uncompiled(child) is not child:
                setattr(module, name, uncompiled(child))
        forward = vars(module).get("forward")
        if uncompiled(forward) is not forward:
            module.forward = duplicate(uncompiled(forward), memo)
    if recipe is not None:
        attach(replica, recipe)
    replica.eval()
    return replica


def _for_autograd(weight: nn.Parameter) -> nn.Parameter:
    """Autograd refuses a weight made under `inference_mode`, but not a new tensor on its memory."""
    if type(weight) is not nn.Parameter or not weight.is_inference() or weight.is_sparse:
        return weight
    with torch.inference_mode(False):
        layout = weight.storage_offset(), weight.shape, weight.stride()
        alias = weight.new_empty(0).set_(weight.untyped_storage(), *layout)
        return nn.Parameter(alias, requires_grad=False)


def device_for(tensor: Tensor) -> torch.device:
    """Where the heavy work on a tensor is done: on a GPU if there is one."""
    return torch.device("cuda") if tensor.is_cpu and torch.cuda.is_available() else tensor.device


@contextlib.contextmanager
def isolated(model: nn.Module, compiling: bool = False, grad: bool = False) -> Iterator[None]:
    """Run in known modes, and give back the random numbers that the model draws."""
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    with (
        torch.random.fork_rng(gpus),
        torch.compiler.set_stance("default" if compiling else "force_eager"),
        torch.inference_mode(False),
        torch.set_grad_enabled(grad),
    ):
        yield


def with_own_code(replica: nn.Module) -> Callable[..., Any]:
    """Give a copy of a model its own copies of its `forward` functions, and return its caller.

    Dynamo keeps graphs and counts recompiles on code objects, which all instances of a class share.
    """
    copies: dict[types.FunctionType, Callable[..., Any]] = {}
    for module in replica.modules():
        for name, value in {**vars(module), "forward": module.forward}.items():
            if inspect.isroutine(value) and (own := _copy_function(value, copies)) != value:
                setattr(module, name, own)
    return types.MethodType(_copy_function(_call, copies), replica)


def _copy_function(
    function: Callable[..., Any], copies: dict[types.FunctionType, Callable[..., Any]]
) -> Callable[..., Any]:
    if inspect.ismethod(function):
        return types.MethodType(_copy_function(function.__func__, copies), function.__self__)
    if not inspect.isfunction(function) or str(function.__module__).startswith("torch."):
        return function
    if function in copies:
        return copies[function]
    # Dynamo remembers sizes by a code's name.
    code = function.__code__.replace(co_name=f"{function.__code__.co_name}_copy")
    # Decorators keep the real code in a closure, so the functions there are copied too.
    old_cells = function.__closure__ or ()
    cells = tuple(types.CellType() if _holds_function(cell) else cell for cell in old_cells)
    new = types.FunctionType(code, function.__globals__, None, function.__defaults__, cells)
    new.__kwdefaults__ = function.__kwdefaults__
    copies[function] = functools.update_wrapper(new, function)
    for cell, old_cell in zip(cells, old_cells, strict=True):
        if cell is not old_cell:
            cell.cell_contents = _copy_function(old_cell.cell_contents, copies)
    return copies[function]


def _holds_function(cell: types.CellType) -> bool:
    return cell != types.CellType() and inspect.isfunction(cell.cell_contents)


def _call(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)
