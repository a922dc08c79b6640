"""Tensor subclasses, operators' schemas, and noticing writes."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "return_and_correct_aliasing",
    "tree_leaves",
    "tree_map_only",
]

scaled_mm = torch._scaled_mm
integer_mm = torch._int_mm
keep_gpu_busy = torch.cuda._sleep
make_wrapper = Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_profiling = torch._C._autograd._profiler_enabled
outside_tracing = _disable_current_modes

is_unwritten: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]

# Newer versions have no TorchScript.
_TRACER = torch._C._parse_dispatch_key("Tracer") if hasattr(torch.jit, "trace") else None  # type: ignore[attr-defined]


def is_jit_tracing() -> bool:
    """For `__torch_dispatch__`, from which the tracer hides while it runs an op."""
    if _TRACER is None:
        return False
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        return torch._C._dispatch_tls_is_dispatch_key_included(_TRACER)


def never_trace(function: Callable[..., Any]) -> None:
    """Keep Dynamo out of a function and all that it calls, at no cost to each call."""
    frames: Any = torch._C._dynamo.eval_frame  # type: ignore[attr-defined]
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def mark_unwritten(tensor: Tensor) -> bool:
    """Make the storage copy-on-write. Returns False for memory that PyTorch does not own.

    The clone is dropped at once, so the next write clears the mark and copies nothing.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    storage = tensor.untyped_storage()
    storage.resize_ = functools.partial(_resize_unmarked, weakref.ref(storage))  # type: ignore[method-assign]
    return True


def _resize_unmarked(reference: Callable[[], Any], size: int) -> torch.UntypedStorage:
    """Offloading resizes storages, and torch 2.13 corrupts one that is resized while marked."""
    storage = reference()
    storage.data_ptr()  # This counts as a write, and clears the mark.
    return torch.UntypedStorage.resize_(storage, size)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def operator_name(target: object) -> str | None:
    """The name of an ATen op, or "namespace::name" for a custom one."""
    if isinstance(target, OpOverload):
        target = target.overloadpacket
    if isinstance(target, OpOverloadPacket):
        return target._qualified_op_name.removeprefix("aten::")
    return None


def schema_writes(target: object) -> bool:
    """Whether an op declares that it writes to an argument."""
    if isinstance(target, OpOverloadPacket):
        return all(schema_writes(getattr(target, name)) for name in target.overloads())
    return isinstance(target, OpOverload) and target._schema.is_mutable


@functools.cache
def written_arguments(name: str) -> frozenset[int | str] | None:
    """The positions and keywords of the tensors that any overload of an operator writes to.

    `name` is as `operator_name` gives it. None if there is no such operator.
    """
    schemas = torch._C._jit_get_schemas_for_operator(name if "::" in name else f"aten::{name}")
    places = frozenset(
        argument.name if argument.kwarg_only else position
        for schema in schemas
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info and argument.alias_info.is_write and "Tensor" in str(argument.type)
    )
    # Batch and instance norms update their statistics, and their schemas do not say so.
    hides_writes = any("running_mean" in str(schema) for schema in schemas)
    return places if schemas and not hides_writes else None


@functools.cache
def allocator(device_type: str) -> Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]:
    """From sizes, strides and a dtype to an empty tensor on the current device of that type.

    It is what Inductor's code calls, and takes less than half the time of `torch.empty`.
    """

    def empty(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device_type)

    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}", empty)  # type: ignore[attr-defined]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1  # type: ignore[attr-defined]
