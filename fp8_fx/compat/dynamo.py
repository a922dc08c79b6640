"""Finding what `torch.compile` was given, and hearing of what Dynamo gives up on.

Names and recipes depend on the first, so a failure here must be an error and never a guess.
"""

import inspect
import sys
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo import convert_frame, register_backend
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import higher_order_ops

from fp8_fx.compat import relying_on_torch
from fp8_fx.compat.graphs import graph_break_of

__all__ = ["register_backend"]

_WRAPPER = "compile_wrapper"  # the function that `torch.compile` returns


class CompiledCall(NamedTuple):
    function: Any
    arguments: list[Any]
    notes: dict[str, Any]  # for the caller to fill; it lasts as long as the call
    backend: Any  # has `compiler_fn` and `kwargs`; None for Inductor


def _frames_of_calls() -> list[dict[str, Any]]:
    stack = traceback.walk_stack(sys._getframe())
    return [frame.f_locals for frame, _ in stack if frame.f_code.co_name == _WRAPPER]


@relying_on_torch(to="find the model that is being compiled")
def compiled_calls() -> list[CompiledCall]:
    """The `torch.compile`d callables that are running on this thread, innermost first."""
    calls = [
        CompiledCall(
            function=local["fn"],
            arguments=[*local["args"], *local["kwargs"].values()],
            notes=local.setdefault("fp8_fx_notes", {}),
            backend=_backend_wrapper(local["self"]),
        )
        for local in _frames_of_calls()
    ]
    if not calls:
        raise LookupError(f"No function named {_WRAPPER} is running.")
    return calls


@relying_on_torch(to="keep the options that it was compiled with")
def replace_backend_options(options: dict[str, Any]) -> None:
    """Swap the options that `torch.compile` holds for the backend that it is now calling."""
    compiled_calls()[0].backend.kwargs["options"] = options


def _running_backend() -> Any:
    """Hooks run for other backends too, so this raises nothing."""
    frames = _frames_of_calls()
    return _backend_wrapper(frames[0].get("self")) if frames else None


def uncompiled(target: Any) -> Any:
    """The module or function that was given to `torch.compile`."""
    while True:
        if isinstance(target, OptimizedModule):
            target = target._orig_mod
        elif not isinstance(target, nn.Module) and hasattr(target, "_torchdynamo_orig_callable"):
            target = target._torchdynamo_orig_callable
        else:
            return target


def is_compiled(module: nn.Module) -> bool:
    """Whether a module, or its `forward`, has been compiled in place."""
    forward = vars(module).get("forward")
    return module._compiled_call_impl is not None or uncompiled(forward) is not forward


@relying_on_torch(to="find the options of a compiled model")
def compile_arguments(compiled: Any) -> dict[str, Any] | None:
    """The keyword arguments that `torch.compile` passes to the backend of its result."""
    wrapper = _backend_wrapper(_context_of(compiled))
    return wrapper and wrapper.kwargs


def backend_of(compiled: Any) -> Any:
    """The backend function of a result of `torch.compile`. None for Inductor."""
    wrapper = _backend_wrapper(_context_of(compiled))
    return wrapper and wrapper.compiler_fn


def _context_of(compiled: Any) -> Any:
    if isinstance(compiled, OptimizedModule):
        return compiled.dynamo_ctx
    if inspect.isfunction(compiled) and compiled.__code__.co_name == _WRAPPER:
        return inspect.getclosurevars(compiled).nonlocals["self"]
    return None


def _backend_wrapper(context: Any) -> Any:
    link = getattr(context, "callback", None)
    while link is not None and not isinstance(link, torch._TorchCompileWrapper):
        link = getattr(link, "_torchdynamo_orig_backend", None)
    return link


def plain_name(name: str) -> str:
    """A module name without the wrappers that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def watch_graph_breaks(notify: Callable[[tuple[str, Any], Any, dict[str, Any]], None]) -> None:
    """Call `notify(graph_break, backend, its keyword arguments)` on each break.

    This includes the breaks that end an empty graph, of which no backend hears.
    """

    def hook(code: CodeType, new_code: CodeType) -> None:
        traced = sys._getframe(1).f_locals.get("tracer_output")
        ending = graph_break_of(getattr(traced, "output_graph", None))
        if ending and (wrapper := _running_backend()):
            notify(ending, wrapper.compiler_fn, wrapper.kwargs)

    convert_frame.register_bytecode_hook(hook)


def watch_recompile_limit(notify: Callable[[CodeType, Any, dict[str, Any]], None]) -> None:
    """Call `notify(code, backend, its keyword arguments)` when Dynamo gives up on some code."""
    check = convert_frame.exceeds_recompile_limit

    def checked(*args: Any, **kwargs: Any) -> tuple[bool, str]:
        exceeded, kind = check(*args, **kwargs)
        if exceeded and (wrapper := _running_backend()):
            notify(sys._getframe(1).f_locals["code"], wrapper.compiler_fn, wrapper.kwargs)
        return exceeded, kind

    convert_frame.exceeds_recompile_limit = checked


def watch_checkpoints(
    applies: Callable[[Any], bool], notify: Callable[[str, dict[str, Any]], None]
) -> None:
    """For the backends that `applies` accepts, help Dynamo into checkpointed functions.

    It gives up on one that changes any Python object, as transformers' attention does and undoes.
    So such a change is allowed: it happens in the forward pass, and not again in the recomputation.
    If Dynamo still gives up, `notify` gets its reason and the backend's keyword arguments.
    """
    variable: Any = higher_order_ops.CheckpointHigherOrderVariable
    trace = variable._call_function

    def traced(checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        wrapper = _running_backend()
        if not (wrapper and applies(wrapper.compiler_fn)):
            return trace(checkpoint, *args, **kwargs)
        checkpoint.allow_side_effects = True  # as `skip_fwd_side_effects_in_bwd_under_checkpoint`
        try:
            return trace(checkpoint, *args, **kwargs)
        except Unsupported as error:
            notify(str(error).strip().partition("\n")[0], wrapper.kwargs)
            raise

    variable._call_function = traced
