"""Run a copy of a model on copies of a user's batches, so that both stay as they are."""

import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from fp8_fx.compat.dynamo import uncompiled
from fp8_fx.model.catalog import attach
from fp8_fx.weights.layers import Method

_COPIED = (nn.Module, Tensor, dict, list, tuple, set, functools.partial, Method)


class _Detaching(TorchFunctionMode):
    """`deepcopy` alone refuses a tensor that has a gradient history."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def duplicate(value: Any, memo: dict[int, Any] | None = None) -> Any:
    with torch.inference_mode(False), _Detaching():
        return copy.deepcopy(value, memo)


def twin_of(
    model: nn.Module, recipe: Mapping[str, Any] | None, shared: Iterable[Tensor] = ()
) -> nn.Module:
    """An uncompiled copy in eval mode, with the same weights, and own buffers unless `shared`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not a {type(model).__name__}.")
    memo: dict[int, Any] = {id(each): _for_autograd(each) for each in model.parameters()}
    memo |= {id(each): each for each in shared}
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


def with_own_code(twin: nn.Module) -> Callable[..., Any]:
    """Give a copy of a model its own copies of its `forward` functions, and return its caller.

    Dynamo keeps graphs and counts recompiles on code objects, which all instances of a class share.
    """
    copies: dict[Any, Any] = {}

    def copied(value: Any) -> Any:
        if inspect.ismethod(value):
            return types.MethodType(copied(value.__func__), value.__self__)
        if not inspect.isfunction(value) or str(value.__module__).startswith("torch."):
            return value
        if value not in copies:
            # Dynamo remembers sizes by a code's name. Decorators keep the real code in a closure.
            code = value.__code__.replace(co_name=f"{value.__code__.co_name}_copy")
            old = value.__closure__ or ()
            cells = tuple(types.CellType() if _holds_function(x) else x for x in old)
            new = types.FunctionType(code, value.__globals__, None, value.__defaults__, cells)
            new.__kwdefaults__ = value.__kwdefaults__
            copies[value] = functools.update_wrapper(new, value)
            for cell, original in zip(cells, old, strict=True):
                if cell is not original:
                    cell.cell_contents = copied(original.cell_contents)
        return copies[value]

    for module in twin.modules():
        for name, value in {**vars(module), "forward": module.forward}.items():
            if inspect.isroutine(value) and (own := copied(value)) != value:
                setattr(module, name, own)
    return types.MethodType(copied(_call), twin)


def _holds_function(cell: Any) -> bool:
    return cell != types.CellType() and inspect.isfunction(cell.cell_contents)


def _call(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: Any) -> Any:
        """On a copy, because models write to their inputs: to a KV cache, for one."""
        args, kwargs = duplicate((self.args, self.kwargs))
        return model(*args, **kwargs)

    def without_cache(self, model: nn.Module) -> "Batch":
        """Unless it says otherwise, ask for no KV cache, which would grow with every block."""
        signature = inspect.signature(model.forward)
        if "use_cache" not in signature.parameters:
            return self
        given = signature.bind_partial(*self.args, **self.kwargs).arguments
        if given.keys() & {"use_cache", "past_key_values"}:
            return self
        return self._replace(kwargs=self.kwargs | {"use_cache": False})

    def tokens(self, values: Tensor) -> Tensor:
        """`values` as rows, without those that a 2-D `attention_mask` marks as padding."""
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        mask = self.kwargs.get("attention_mask")
        # A floating-point mask may be additive, in which zero marks the real tokens.
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.is_floating_point():
            return rows
        if values.shape[:-1] not in (mask.shape, (mask.numel(),)):
            return rows
        return rows[mask.flatten().to(rows.device) != 0]


def each_batch(batches: Iterable[Any], task: str) -> Iterator[Batch]:
    """Go through `batches` once, and show progress."""
    if isinstance(batches, Tensor | Mapping | str):
        raise TypeError("Batches come in a list or another iterable. For one, pass [batch].")
    count = 0
    for count, batch in enumerate(tqdm(batches, task, leave=False, unit="batch"), 1):
        if isinstance(batch, Mapping):
            yield Batch((), dict(batch))
        elif isinstance(batch, Tensor | tuple | list):  # A DataLoader turns tuples into lists.
            yield Batch((batch,) if isinstance(batch, Tensor) else tuple(batch), {})
        else:
            raise TypeError(
                f"Batch {count} is a {type(batch).__name__}. A batch is a tensor, a tuple of "
                "arguments or a dict of keyword arguments."
            )
    if not count:
        raise ValueError("There are no batches. A generator can be used only once.")
