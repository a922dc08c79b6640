"""DTensors and FSDP. Of any other tensor, all is local."""

import sys
import traceback
from typing import Any

import torch
from torch import Tensor

# The functions that replace a module's parameters with shards, and what users call them.
_SHARDERS = {
    "fully_shard": "fully_shard",
    "parallelize_module": "parallelize_module",
    "_init_flat_param_and_metadata": "FullyShardedDataParallel",
}


def is_sharded(tensor: Any) -> bool:
    """Not `isinstance`: builds without `torch.distributed` cannot import the class."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Any:
    """The tensor that this rank holds: the same object each time, and outside autograd."""
    if not is_sharded(tensor):
        return tensor
    return getattr(tensor, tensor.__tensor_flatten__()[0][0])


def sharded_like(model: Any, shard: Tensor) -> Tensor:
    """`shard` as this rank's part of a tensor that is laid out as `model` is."""
    if not is_sharded(model):
        return shard
    with torch.no_grad():
        return type(model).from_local(
            shard, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
        )


def local_indices(tensor: Any) -> list[Tensor]:
    """For each dimension, the positions in the whole tensor that this rank holds, in order."""
    indices = [torch.arange(size, device="cpu") for size in tensor.shape]
    if not is_sharded(tensor):
        return indices
    from torch.distributed.tensor import Replicate, distribute_tensor

    for dimension, whole in enumerate(indices):
        shape = [-1 if each == dimension else 1 for each in range(tensor.ndim)]
        placements = [
            each if getattr(each, "dim", None) == dimension else Replicate()
            for each in tensor.placements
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


def is_under_fsdp(module: Any) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def running_sharder() -> str | None:
    """The call that is sharding a module in this thread, if any. They offer a tensor no hook."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        sharder = _SHARDERS.get(frame.f_code.co_name)
        if sharder and frame.f_globals.get("__name__", "").startswith("torch.distributed."):
            return sharder
    return None
