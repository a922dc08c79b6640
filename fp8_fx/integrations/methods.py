"""The hosts' methods that a converted model needs in another form. Pickles name them."""

import copy
import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint.save import saving
from fp8_fx.compat import hosts
from fp8_fx.compat.dynamo import plain_name
from fp8_fx.compat.modules import has_load_hook, nothing_missing
from fp8_fx.compat.sharding import local
from fp8_fx.integrations import resuming, sentences
from fp8_fx.integrations.restoring import restore_model
from fp8_fx.model.catalog import Catalog, Place
from fp8_fx.model.defaults import is_diffusers, is_pretrained
from fp8_fx.warning import warn
from fp8_fx.weights.codes import guard, is_scale_name
from fp8_fx.weights.convert import add_bias, adopt_converted, install
from fp8_fx.weights.layers import override
from fp8_fx.weights.packing import allocate, write
from fp8_fx.weights.tensor import FP8Weight

if TYPE_CHECKING:
    from transformers import CompileConfig

# The hosts' options of `save_pretrained` that we cannot follow: each is either refused if it is
# set, or means nothing unless one of those is set, or has one value that says what we do.
_REFUSED_OPTIONS = ("state_dict", "variant", "push_to_hub")
_MOOT_OPTIONS = ("token", "save_peft_format")
_FIXED_OPTIONS = {"safe_serialization": True, "save_original_format": True}
# The layers that diffusers' attention modules make, and those that they make each from.
_FUSIONS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
_warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # of training with frozen linears


def adapt(model: nn.Module) -> None:
    """Call it after a conversion. It is safe to repeat."""
    for module in model.modules():
        is_model = is_pretrained(module) or is_diffusers(module)
        if is_model or module is model:
            guard(module)
        if module is model and not has_load_hook(model, adopt_converted):
            model.register_load_state_dict_pre_hook(adopt_converted)
        methods: list[Callable[..., Any]] = [fuse_projections]
        if is_model:
            methods = [save_pretrained, get_memory_footprint, get_compiled_call, dequantize]
        elif sentences.backbone_of(module):
            methods = [save]
        if is_pretrained(module):
            methods += [train, load_state_dict]
        for method in methods:
            if hasattr(type(module), method.__name__) and _is_converted(module):
                override(module, method)


def _is_converted(module: nn.Module) -> bool:
    return any(isinstance(local(weight), FP8Weight) for weight in module.parameters())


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
    only_adapter = is_pretrained(model) and hosts.has_adapter(model)
    if only_adapter or not _is_converted(model):
        if max_shard_size is not None:
            options["max_shard_size"] = max_shard_size
        type(model).save_pretrained(model, save_directory, is_main_process, **options)
        return
    if _is_own_state(model, options.get("state_dict")):
        del options["state_dict"]
    _check_save_options(options)
    if is_main_process:
        saving.save(model, Path(save_directory).expanduser(), max_shard_size)


def _is_own_state(model: nn.Module, state: Mapping[str, Tensor] | None) -> bool:
    """`Trainer` passes it for a model that it has compiled or wrapped."""
    if not state:
        return False
    given = {plain_name(name): tensor.data_ptr() for name, tensor in state.items()}
    return given == {plain_name(name): x.data_ptr() for name, x in model.state_dict().items()}


def _check_save_options(options: Mapping[str, object]) -> None:
    for name, value in options.items():
        if name in _REFUSED_OPTIONS and value:
            raise ValueError(f"A converted model is saved whole, to a folder: leave out {name}.")
        is_met = value == _FIXED_OPTIONS[name] if name in _FIXED_OPTIONS else not value
        if not (is_met or value is None or name in _MOOT_OPTIONS):
            warn(
                f"fp8_fx saves a converted model as safetensors in the compressed-tensors format, "
                f"and cannot follow the option {name!r}."
            )


def save(model: Any, path: str | os.PathLike[str], *args: Any, **options: Any) -> None:
    """sentence-transformers' `save`, which its `save_pretrained` calls."""
    if path is not None:
        sentences.save(model, Path(path).expanduser(), None, *args, **options)


def dequantize(model: Any, dtype: torch.dtype | None = None) -> nn.Module:
    restore_model(model)
    return model if dtype is None else model.to(dtype)


def load_state_dict(model: Any, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """It also takes the tensors of the model's own checkpoint, as `Trainer` passes them."""
    if not any(map(is_scale_name, state_dict.keys() - model.state_dict().keys())):
        return type(model).load_state_dict(model, state_dict, *args, **kwargs)
    resuming.load_own_tensors(model, state_dict)
    return nothing_missing()


def train(model: Any, mode: bool = True) -> nn.Module:
    # `Trainer` calls this for each step, and a backbone gets the call from the model around it.
    if mode and model not in _warned and _trains_around_its_linears(model):
        _warned.update(filter(is_pretrained, model.modules()))
        warn(
            "fp8_fx: the linears of a converted model are frozen, so training changes only its "
            "other parameters, such as embeddings, norms and the head. Add a LoRA adapter, or call "
            "fp8_fx.dequantize_(model) first."
        )
    return type(model).train(model, mode)


def _trains_around_its_linears(model: nn.Module) -> bool:
    if any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        return False
    return any(parameter.requires_grad for parameter in model.parameters()) and _is_converted(model)


def get_memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    """The bytes of codes and scales, not of the values that they stand for."""
    tensors: list[Tensor] = list(model.parameters())
    if return_buffers:
        tensors += model.buffers()
    held = map(local, tensors)
    return sum(x.quantized.nbytes if isinstance(x, FP8Weight) else x.nbytes for x in held)


def get_compiled_call(model: Any, compile_config: "CompileConfig | None") -> Callable[..., Any]:
    """`generate` compiles through this. Unless it is given a config, it gets our backend."""
    if compile_config is None:
        compile_config = copy.copy(hosts.default_compile_config(model))
        compile_config.backend = "fp8_fx"
    elif compile_config.backend == "inductor":
        warn(
            "fp8_fx: this compile_config has the backend 'inductor'. Layers stay quantized, but "
            "nothing is fused into them. For that, pass CompileConfig(backend='fp8_fx')."
        )
    return type(model).get_compiled_call(model, compile_config)


@torch.no_grad()
def fuse_projections(attention: Any, *args: Any, **kwargs: Any) -> None:
    """diffusers makes plain layers from the values. Give them the codes and scales instead."""
    before = set(attention.children())
    type(attention).fuse_projections(attention, *args, **kwargs)
    for name, part_names in _FUSIONS.items():
        fused = getattr(attention, name, None)
        if fused is not None and fused not in before:
            _join(name, fused, [getattr(attention, part) for part in part_names])


def _join(name: str, fused: nn.Linear, parts: list[Any]) -> None:
    weights = [part.weight for part in parts]
    has_biases = any(part.bias is not None for part in parts)
    if has_biases and fused.bias is None:  # Calibration has added them.
        biases = [_zeros(part.weight) if part.bias is None else part.bias for part in parts]
        add_bias(fused, torch.cat(biases))
    settings = {getattr(weight, "setting", None) for weight in weights}
    if len(settings) > 1:
        warn(
            f"fp8_fx leaves the fused layer {name!r} unquantized, because its parts have different "
            "schemes. Give them the same, or do not fuse them."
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
        install(Catalog({"": fused}), places, joined.compact(), setting, weights[0].dtype)


def _zeros(weight: Tensor) -> Tensor:
    return torch.zeros(len(weight), dtype=weight.dtype, device=weight.device)
