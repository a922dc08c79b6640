"""The hosts' methods that a converted model needs in another form. Pickles name them."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint import saving
from fp8_fx.checkpoint.stored import compact
from fp8_fx.compat.sharding import local
from fp8_fx.model.catalog import Catalog, Place
from fp8_fx.model.defaults import is_diffusers, is_pretrained
from fp8_fx.weights.codes import guard
from fp8_fx.weights.convert import add_bias, install
from fp8_fx.weights.layers import override
from fp8_fx.weights.packing import allocate, write
from fp8_fx.weights.tensor import FP8Weight

# The layers that diffusers' attention modules make, and those that they make each from.
_FUSIONS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def adapt(model: nn.Module) -> None:
    """Call it after a conversion. It is safe to repeat."""
    for module in model.modules():
        is_model = is_pretrained(module) or is_diffusers(module)
        if is_model or module is model:
            guard(module)
        methods: list[Any] = [save_pretrained, get_memory_footprint, get_compiled_call]
        for method in methods if is_model else [fuse_projections]:
            if hasattr(type(module), method.__name__) and _is_converted(module):
                override(module, method)


def _is_converted(module: nn.Module) -> bool:
    return any(isinstance(local(each), FP8Weight) for each in module.parameters())


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    max_shard_size: int | str | None = None,
    **options: Any,
) -> None:
    """Write what `fp8_fx.save` writes."""
    # With an adapter loaded, transformers saves only that.
    only_adapter = is_pretrained(model) and getattr(model, "_hf_peft_config_loaded", False)
    if only_adapter or not _is_converted(model):
        options |= {} if max_shard_size is None else {"max_shard_size": max_shard_size}
        type(model).save_pretrained(model, save_directory, is_main_process, **options)
        return
    for name in ("state_dict", "variant", "push_to_hub"):
        if options.get(name):
            raise ValueError(f"A converted model is saved whole, to a folder: leave out {name}.")
    if is_main_process:
        saving.save(model, Path(save_directory).expanduser(), max_shard_size)


def get_memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    """The bytes of codes and scales, not of the values that they stand for."""
    tensors = map(local, (*model.parameters(), *(model.buffers() if return_buffers else ())))
    return sum((x.quantized if isinstance(x, FP8Weight) else x).nbytes for x in tensors)


def get_compiled_call(model: Any, compile_config: Any) -> Any:
    """`generate` compiles through this. Our backend takes the place of Inductor, and ends in it."""
    config = copy.copy(compile_config or model._default_compile_config())
    config.backend = "fp8_fx" if config.backend == "inductor" else config.backend
    return type(model).get_compiled_call(model, config)


@torch.no_grad()
def fuse_projections(attention: Any, *args: Any, **kwargs: Any) -> None:
    """diffusers makes plain layers from the values. Give them the codes and scales instead."""
    before = set(attention.children())
    type(attention).fuse_projections(attention, *args, **kwargs)
    for name, part_names in _FUSIONS.items():
        fused = getattr(attention, name, None)
        if fused is not None and fused not in before:
            _join(name, fused, [getattr(attention, each) for each in part_names])


def _join(name: str, fused: Any, parts: list[Any]) -> None:
    weights = [part.weight for part in parts]
    if any(part.bias is not None for part in parts):  # Calibration may have added them.
        biases = [x.bias if x.bias is not None else _zeros(x.weight) for x in parts]
        if fused.bias is None:
            add_bias(fused, torch.cat(biases))
    settings = {getattr(weight, "setting", None) for weight in weights}
    if len(settings) > 1:
        warnings.warn(
            f"fp8_fx leaves the fused layer {name!r} unquantized, because its parts have different "
            "schemes. Give them the same, or do not fuse them.",
            stacklevel=2,
        )
    elif setting := settings.pop():
        empty = allocate(fused.weight.shape, setting.weight_format, fused.weight.device)
        joined, start = empty.by_row().map(Tensor.contiguous), 0
        for weight in weights:
            write(joined.channels(start, start + len(weight)), weight.quantized)
            start += len(weight)
        if all(weight.input_scale is not None for weight in weights):
            largest = torch.cat([weight.input_scale for weight in weights]).amax().view(1)
            joined = joined._replace(input_scale=largest)
        places = [Place("", "", "weight")]
        install(Catalog({"": fused}), places, compact(joined), setting, weights[0].dtype)


def _zeros(weight: Tensor) -> Tensor:
    return torch.zeros(len(weight), dtype=weight.dtype, device=weight.device)
