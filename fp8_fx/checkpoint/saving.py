"""Write a model as one safetensors file, and its config."""

import copy
import json
import os
import warnings
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
from torch import Tensor, nn

from fp8_fx.checkpoint import files, huggingface, names
from fp8_fx.checkpoint.compressed import Compressed, any_expert
from fp8_fx.checkpoint.producers import FORMAT_VERSION, OURS
from fp8_fx.compat.dynamo import uncompiled
from fp8_fx.compat.sharding import is_sharded
from fp8_fx.formats.format import Quantized
from fp8_fx.formats.nvfp4 import NVFP4
from fp8_fx.model.catalog import Catalog, join
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.weights.convert import ADDED_BIAS
from fp8_fx.weights.tensor import FP8Weight

Part = TypeVar("Part", Tensor, Quantized)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write `model` in the compressed-tensors format: to a folder, or to a `.safetensors` file.

    A failure leaves an earlier checkpoint at `path` as it was.
    """
    model, path = uncompiled(model), Path(path).expanduser()
    compressed, quantization = _compress(Catalog({"": model}))
    header = {
        "format_version": FORMAT_VERSION,
        "quantization_config": quantization,
        "exact_scales": compressed.exact,
    }
    file = path if path.suffix == ".safetensors" else path / files.WEIGHTS
    configs = {} if file == path else _configs(model, path, quantization, compressed)
    stale = [] if file == path else _earlier_files(path)
    if quantization is None:
        warnings.warn("fp8_fx saves no quantized weight. Call quantize_ first.", stacklevel=2)
    for note, layers in compressed.notes.items() if is_pretrained(model) else ():
        warnings.warn(f"Readers other than fp8_fx {note}: {names.listed(layers)}.", stacklevel=2)
    # The weights hold their own description, so replacing them is the one step that counts.
    with files.replacing(file.parent, first=file.name) as scratch:
        metadata = {"format": "pt", OURS: json.dumps(header)}
        weights = scratch / file.name
        weights.touch()
        mode = weights.stat().st_mode  # safetensors would let only the owner read it.
        safetensors.torch.save_file(_separate(compressed.tensors), weights, metadata)
        weights.chmod(mode)
        for name, config in configs.items():
            files.write_json(scratch / name, config)
    for each in stale:
        each.unlink(missing_ok=True)


def _compress(catalog: Catalog) -> tuple[Compressed, dict[str, Any] | None]:
    model, places = catalog.modules[""], names.places_of(catalog)
    tensors = {name: catalog.tensor_at(place) for name, place in places.items()}
    for name, tensor in tensors.items():
        if is_sharded(tensor):
            raise ValueError(f"{name!r} is sharded. Save the model before sharding it.")
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device, so it has no values to save.")
    linears, tied = dict(catalog.linears()), huggingface.tied_names(model)
    sources, compressed = names.sources_to_write(model, tensors), Compressed()
    ignored, written = list[str](), set[int]()
    # A shared tensor is written once, under the name that the others follow.
    for name in sorted(tensors, key=lambda name: name in tied):
        tensor, source, place = tensors[name], sources[name], places[name]
        quantized = isinstance(tensor, FP8Weight)
        layers = [names.layer_of(entry) for entry in source.groups[0]]
        targets = [*(map(any_expert, layers) if source.per_expert else layers), place.layer]
        ignored += targets if place in linears and not quantized else []
        if id(tensor) in written:
            continue
        written.add(id(tensor))
        if isinstance(tensor, FP8Weight):
            compressed.add(place.layer, _split(tensor.quantized, source), tensor.setting, targets)
            if caveat := _caveat(catalog.modules[place.path], tensor, source, name in tied):
                compressed.notes[caveat].append(place.layer)
        else:
            compressed.tensors |= _split(tensor, source)
    return compressed, compressed.config(ignored)


def _split(whole: Part, source: names.Source) -> dict[str, Part]:
    """A tensor's parts, by their names on disk."""
    if not source.per_expert:
        return {source.entries[0].name: whole}
    parts = {}
    for expert, group in enumerate(source.groups):
        stop = 0
        for entry in group:
            start, stop = stop, stop + entry.shape[0]
            if isinstance(whole, Quantized):
                parts[entry.name] = whole.expert(expert).channels(start, stop)
            else:
                parts[entry.name] = whole[expert, start:stop]
    return parts


def _caveat(module: nn.Module, weight: FP8Weight, source: names.Source, tied: bool) -> str | None:
    """What other readers do with a weight, where that is not what we do."""
    if source.per_expert and weight.setting.weight_format == NVFP4:
        return "may drop the global scales of these NVFP4 experts, as transformers 5.27 does"
    if not (source.per_expert or isinstance(module, nn.Linear)):
        return "cannot read these, which are no nn.Linear"
    return "may use the embedding in place of these" if tied else None


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that overlap, as an input scale of many experts does."""
    separate, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        separate[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    return separate


def _configs(
    model: Any, folder: Path, quantization: dict[str, Any] | None, compressed: Compressed
) -> dict[str, dict[str, Any]]:
    """The JSON files to write beside the weights, by name."""
    configs = {}
    if is_pretrained(model):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        named = model.named_modules()
        biases = {join(path, "bias") for path, each in named if getattr(each, ADDED_BIAS, False)}
        if biases and (undeclared := huggingface.declare_biases(model, config, biases)):
            note = "drop these biases, because no switch of the config adds exactly them"
            compressed.notes[note] = sorted(undeclared)
        fields = json.loads(config.to_json_string())
        if model.can_generate():
            configs[files.GENERATION_CONFIG] = json.loads(model.generation_config.to_json_string())
    else:
        fields = files.read_json(folder / files.CONFIG)
    fields.pop("compression_config", None)
    fields.pop("quantization_config", None)
    configs[files.CONFIG] = fields | ({"quantization_config": quantization} if quantization else {})
    return configs


def _earlier_files(folder: Path) -> list[Path]:
    """Those that would tell other readers of different weights."""
    index = folder / files.INDEX
    listed = set(files.shards_in(index) if index.exists() else ()) - {folder / files.WEIGHTS}
    shards = [each for each in listed if each.suffix == ".safetensors"]
    return [folder / files.MODELOPT_CONFIG, index, *shards]
