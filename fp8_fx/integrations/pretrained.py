"""Load a transformers or diffusers model, without ever holding its unquantized weights."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fp8_fx.checkpoint import config_id, files, hub
from fp8_fx.checkpoint.load import loading
from fp8_fx.checkpoint.load.dummy import random_entries
from fp8_fx.checkpoint.load.planning import LoadPlan
from fp8_fx.checkpoint.producers import read_config
from fp8_fx.integrations import building, placement
from fp8_fx.integrations.methods import adapt
from fp8_fx.model import catalog
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.model.recipe import RecipeLike

# These ask for what this loader always does.
_IMPLIED = ("low_cpu_mem_usage", "use_safetensors", "weights_only")


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str],
    recipe: RecipeLike = None,
    weight_only: bool = False,
    dummy: bool = False,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    *,
    device_map: placement.Device | placement.DeviceMap | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    **options: Any,
) -> nn.Module:
    """Load a transformers or diffusers model, and quantize each linear as it is read.

    The unquantized model is never in memory. A quantized checkpoint keeps its codes.

    Args:
        path_or_hub_id: A folder, or a name on the Hugging Face hub.
        recipe: A recipe dict or a scheme's name. A quantized checkpoint's own settings hold
            wherever the recipe has no key.
        weight_only: Leave all inputs unquantized.
        dummy: Read only the config, and make up the weights.
        dtype: Of the inputs and of all that stays unquantized. By default, the checkpoint's.
        device: Where to load the model.
        device_map: In place of `device`: "auto" or a dict, as in transformers.
        max_memory: What `device_map="auto"` may use on each device.
        **options: The host's own, such as `revision`, `subfolder`, `attn_implementation` or a key
            of the config.

    Returns:
        The model, in eval mode.

    Raises:
        FileNotFoundError: There is no config, or no safetensors file.
        ValueError: The checkpoint cannot be read rightly, or the recipe does not fit the model.
        TypeError: An option is unknown.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2)).save_pretrained("gpt2-tiny")
        >>> model = fp8_fx.from_pretrained("gpt2-tiny", "int8")
        >>> fp8_fx.report(model).layers["transformer.h.0.mlp.c_fc"].scheme
        'int8'
    """
    if device is not None and device_map is not None:
        raise ValueError("Give either device or device_map.")
    device_map = device if device_map is None else device_map
    with planned(path_or_hub_id, recipe, weight_only, dummy, dtype, options) as plan:
        model = plan.catalog.modules[""]
        loading.warn_of_unused(plan)
        if device_map is None:
            loading.run(plan)
        else:
            devices = placement.resolve(
                plan, device_map, None if max_memory is None else dict(max_memory)
            )
            loading.run(plan, functools.partial(placement.device_of, devices))
            placement.dispatch(model, devices)
    adapt(model)
    return model


@contextlib.contextmanager
def planned(
    name: str | os.PathLike[str],
    recipe: RecipeLike,
    weight_only: bool,
    dummy: bool,
    dtype: building.DtypeLike,
    options: Mapping[str, Any],
) -> Iterator[LoadPlan]:
    """The plan to fill a new model on the meta device. Its files are open inside the block."""
    options = {key: value for key, value in options.items() if key not in _IMPLIED}
    older_dtype = options.pop("torch_dtype", None)
    if options.pop("quantization_config", None) is not None:
        raise TypeError("fp8_fx.from_pretrained takes a recipe in place of a quantization_config.")
    options.pop("trust_remote_code", None)  # A model that needs such code is refused when built.
    subfolder, variant = options.pop("subfolder", None) or "", options.pop("variant", None)
    for_hub = {key: options.pop(key) for key in hub.OPTIONS if key in options}
    folder = hub.fetch(name, subfolder, variant, dummy, for_hub)
    building.check_folder(folder)
    nothing: Any = contextlib.nullcontext(({}, {}))
    with nothing if dummy else files.open_checkpoint(folder, variant) as (entries, metadata):
        config_id.check(folder, metadata)
        quant = read_config(folder, metadata)
        model = building.build(folder, dtype or older_dtype, entries, options)
        if is_pretrained(model):
            model.name_or_path = model.config.name_or_path = str(name)
            hub.remember_source(model, folder, complete=not dummy)
        layers = catalog.attach(model, recipe)
        if dummy:
            entries = random_entries(layers, quant)
            if quant:
                quant = dataclasses.replace(quant, ours=True, oriented=True)
        yield loading.plan(model, entries, quant, weight_only, dummy)
