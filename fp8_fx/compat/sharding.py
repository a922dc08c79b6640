"""DTensors and FSDP. Of any other tensor, all is local."""

import sys
import traceback
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The functions that replace a module's parameters with shards, and what users call them.
_SHARDERS = {
    "parallelize_module": "parallelize_module",
    "_init_flat_param_and_metadata": "FullyShardedDataParallel",
}


def is_sharded(tensor: object) -> bool:
    """Not `isinstance`: builds without `torch.distributed` cannot import the class."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Any:
    """The tensor that this rank holds: the same object each time, and outside autograd."""
    if not is_sharded(tensor):
        return tensor
    return getattr(tensor, tensor.__tensor_flatten__()[0][0])


def sharded_like(original: Any, shard: Tensor) -> Tensor:
    """`shard` as this rank's part of a tensor that is laid out as `original` is."""
    if not is_sharded(original):
        return shard
    with torch.no_grad():
        return type(original).from_local(
            shard,
            original.device_mesh,
            original.placements,
            shape=original.shape,
            stride=original.stride(),
        )


def meshes_of(tensors: Iterable[Any]) -> list["DeviceMesh"]:
    """The distinct meshes of those that are sharded."""
    return list(dict.fromkeys(tensor.device_mesh for tensor in tensors if is_sharded(tensor)))


def local_indices(tensor: Any) -> list[Tensor]:
    """For each dimension, the positions in the whole tensor that this rank holds, in order."""
    indices = [torch.arange(size, device="cpu") for size in tensor.shape]
    if not is_sharded(tensor):
        return indices
    from torch.distributed.tensor import Replicate, distribute_tensor

    for dimension, whole in enumerate(indices):
        shape = [-1 if axis == dimension else 1 for axis in range(tensor.ndim)]
        placements = [
            placement if getattr(placement, "dim", None) == dimension else Replicate()
            for placement in tensor.placements
        ]
        # With no source rank, each rank cuts its own copy and nothing is sent.
        cut = distribute_tensor(
            whole.view(shape), tensor.device_mesh, placements, src_data_rank=None
        )
        indices[dimension] = cut.to_local().flatten().cpu()
    return indices


def collectives() -> tuple[Any, Any]:
    """The functional all-reduce and its wait, as Dynamo's graphs spell them."""
    return torch.ops._c10d_functional.all_reduce, torch.ops._c10d_functional.wait_tensor


def is_under_fsdp(module: object) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


class FSDPLayout(NamedTuple):
    """How FSDP2 divides one parameter."""

    module: nn.Module
    attribute: str
    dimension: int
    size: int  # of the whole along that dimension
    padded_size: int | None  # of each rank's part, once that is known
    is_tensor_parallel: bool


def fsdp_layout() -> FSDPLayout | None:
    """Of the parameter that FSDP2 is working on in this thread. Its hooks are told too little."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").endswith("._fsdp_param"):
            state: Any = frame.f_locals.get("self")
            if hasattr(state, "_orig_size"):
                dimension, info = state.fsdp_placement.dim, state._module_info
                padded = getattr(state, "padded_sharded_param_size", None)
                sizes = state._orig_size[dimension], padded and padded[dimension]
                return FSDPLayout(info.module, info.param_name, dimension, *sizes, state.is_dtensor)
    return None


def running_sharder() -> str | None:
    """The call that is sharding a module in this thread, if any. They offer a tensor no hook."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        sharder = _SHARDERS.get(frame.f_code.co_name)
        if sharder and frame.f_globals.get("__name__", "").startswith("torch.distributed."):
            return sharder
    return None
