"""Load a transformers or diffusers model, without ever holding its unquantized weights."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fp8_fx.checkpoint import config_id, files, hub
from fp8_fx.checkpoint.load import loading
from fp8_fx.checkpoint.load.dummy import random_entries
from fp8_fx.checkpoint.load.planning import LoadPlan
from fp8_fx.checkpoint.producers import read_config
from fp8_fx.compat.hosts import DIFFUSERS_CLASS_KEY
from fp8_fx.integrations import adapters, building, placement
from fp8_fx.integrations.methods import adapt
from fp8_fx.integrations.pipelines import is_denoiser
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
) -> Any:
    """Load a model of transformers or diffusers, or a pipeline, and quantize it as it is read.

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
        The model in eval mode, with its adapter if `save` wrote one; or the diffusers pipeline.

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
    if not options.get("subfolder") and (folder := _pipeline_folder(path_or_hub_id, options)):
        if dummy or max_memory is not None or device_map is not device:
            raise ValueError("A pipeline takes a device, but no device_map and no dummy.")
        pipeline = _load_pipeline(folder, recipe, weight_only, dtype, options)
        return pipeline if device is None else pipeline.to(device)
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
    source = hub.source_of(model) if is_pretrained(model) and not dummy else None
    return adapters.add_adapter(model, source) if source and adapters.has_adapter(source) else model


def _pipeline_folder(name: str | os.PathLike[str], options: Mapping[str, Any]) -> Path | None:
    """None unless `name` is a diffusers pipeline."""
    for_hub = {key: options[key] for key in hub.OPTIONS if key in options}
    folder = hub.fetch(name, "", None, True, for_hub)
    if not (folder / hub.PIPELINE).exists() or (folder / files.CONFIG).exists():
        return None
    if Path(name).expanduser().is_dir():
        return folder
    components = [
        key for key, x in files.read_json(folder / hub.PIPELINE).items() if isinstance(x, list)
    ]
    for component in components:
        hub.fetch(name, component, options.get("variant"), False, for_hub)
    return folder


def _load_pipeline(
    folder: Path,
    recipe: RecipeLike,
    weight_only: bool,
    dtype: building.DtypeLike,
    options: Mapping[str, Any],
) -> Any:
    """Its denoisers follow the recipe, and each other component stays as it is stored."""
    import diffusers

    options = {key: value for key, value in options.items() if key not in (*hub.OPTIONS, *_IMPLIED)}
    older_dtype = options.pop("torch_dtype", None)
    dtype = dtype or older_dtype
    index = files.read_json(folder / hub.PIPELINE)
    listed = {name: x for name, x in index.items() if isinstance(x, list) and name not in options}
    if not hasattr(diffusers, str(index.get(DIFFUSERS_CLASS_KEY))) or any(folder.glob("*/*.py")):
        raise ValueError(f"The pipeline in {folder} needs its own code, which fp8_fx never runs.")
    configs = {name: files.read_json(folder / name / files.CONFIG) for name in listed}
    stored = {name for name, config in configs.items() if config.get("quantization_config")}
    # Of a pipeline that was saved partly quantized, the rest was left alone on purpose.
    converts = recipe is not None or not stored
    components: dict[str, Any] = {name: None for name, entry in listed.items() if entry[0] is None}
    for name in listed.keys() - components.keys():
        if name in stored or (converts and is_denoiser(name)):
            own_recipe = recipe if is_denoiser(name) else None
            variant = options.get("variant") if name not in stored else None
            components[name] = from_pretrained(
                folder / name, own_recipe, weight_only, dtype=dtype, variant=variant
            )
    loaded = [model for _, model in sorted(components.items(), reverse=True) if model is not None]
    options = {"use_safetensors": True, **options, "trust_remote_code": False}
    options["dtype"] = loaded[0].dtype if loaded else dtype
    return diffusers.DiffusionPipeline.from_pretrained(folder, **components, **options)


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
