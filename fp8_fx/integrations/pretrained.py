"""Load a transformers or diffusers model, without ever holding its unquantized weights."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fp8_fx.checkpoint import files, hub, loading, pairing
from fp8_fx.checkpoint.dummy import random_entries
from fp8_fx.checkpoint.planning import LoadPlan
from fp8_fx.checkpoint.producers import read_config
from fp8_fx.integrations import building, placement
from fp8_fx.integrations.methods import adapt
from fp8_fx.model import catalog
from fp8_fx.model.defaults import is_pretrained

# These ask for what this loader always does.
_IMPLIED = ("low_cpu_mem_usage", "use_safetensors", "weights_only")


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str],
    recipe: Mapping[str, Any] | None = None,
    weight_only: bool = False,
    dummy: bool = False,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    *,
    device_map: Any = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    **options: Any,
) -> nn.Module:
    """A transformers or diffusers model with quantized linears, in eval mode.

    A quantized checkpoint's settings hold except where `recipe` has a key. `weight_only` leaves
    activations unquantized. `dummy` reads only the config, and makes up the weights. `options` are
    the host's own, such as `revision`, `subfolder`, `attn_implementation` or a key of the config.
    """
    if device is not None and device_map is not None:
        raise ValueError("Give either device or device_map.")
    device_map = device if device_map is None else device_map
    with planned(path_or_hub_id, recipe, weight_only, dummy, dtype, options) as plan:
        model = plan.catalog.modules[""]
        if device_map is None:
            loading.run(plan)
        else:
            devices = placement.resolve(plan, device_map, max_memory and dict(max_memory))
            loading.run(plan, functools.partial(placement.device_of, devices))
            placement.dispatch(model, devices)
    adapt(model)
    return model


@contextlib.contextmanager
def planned(
    name: str | os.PathLike[str],
    recipe: Mapping[str, Any] | None,
    weight_only: bool,
    dummy: bool,
    dtype: Any,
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
        pairing.check(folder, metadata)
        quant = read_config(folder, metadata)
        model = building.build(folder, dtype or older_dtype, entries, options)
        if is_pretrained(model):
            model.name_or_path = model.config.name_or_path = str(name)
            hub.remember_source(model, folder, complete=not dummy)
        named = catalog.attach(model, recipe)
        if dummy:
            entries = random_entries(named, quant)
            quant = quant and dataclasses.replace(quant, ours=True, oriented=True)
        yield loading.plan(model, entries, quant, weight_only, dummy)
