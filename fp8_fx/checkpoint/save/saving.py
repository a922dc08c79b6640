"""Write a model as safetensors, with the files that belong beside them."""

import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8_fx.checkpoint import config_id, extras, files, hub, huggingface, names
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.producers import compressed_tensors
from fp8_fx.checkpoint.quant_config import OURS, QuantConfig, any_expert
from fp8_fx.checkpoint.save import configs, readers, replacing, writing
from fp8_fx.checkpoint.save.compressed_tensors import CompressedWriter
from fp8_fx.checkpoint.sources import Source, sources_to_write
from fp8_fx.compat.sharding import is_sharded
from fp8_fx.formats.format import Quantized
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place, is_transposed, listed
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.warning import warn
from fp8_fx.weights.tensor import FP8Weight


class Content(NamedTuple):
    """What to write for a tensor. Places that share a tensor share this object."""

    setting: Setting | None
    read: Callable[[int | None], Tensor | Quantized]  # the whole, or the expert of that number


def save(
    model: nn.Module,
    path: Path,
    max_shard_size: int | str | None = None,
    given: Mapping[Place, Content] | None = None,
    add_companions: Callable[[Path], None] | None = None,
    carried: Mapping[str, Entry] | None = None,
) -> None:
    """`given` stands in for the model's own tensors, and `carried` are written beside them.

    `add_companions` writes the tokenizer and the like to a folder. By default, they are copied from
    the model's source unless `path` has its own.
    """
    is_file = path.suffix == ".safetensors"
    if is_file and max_shard_size is not None:
        raise ValueError(f"Shards need a folder, and {path} is one file.")
    limit = math.inf if max_shard_size is None else writing.parse_size(max_shard_size)
    folder = path.parent if is_file else path
    catalog = Catalog({"": model})
    places = names.places_of(catalog)
    contents = _contents(catalog, places, given or {})
    with writing.scratch_in(folder) as scratch:
        described = configs.Description()
        if not is_file:
            tied = huggingface.tied_names(model)
            heads = {name for name in tied if name in contents and contents[name].setting}
            described = configs.describe(model, folder, scratch, heads)
        shards = writing.Shards(scratch, limit)
        compressed = CompressedWriter(shards.add, packs_int8=is_pretrained(model))
        ignored, objections = _write_tensors(catalog, places, contents, compressed)
        cache_scales = extras.cache_scales_of(model)
        for name, tensor in cache_scales.tensors.items():
            shards.add(name, tensor)
        for name, entry in (carried or {}).items():
            shards.add(name, entry.read())
        more_targets = functools.partial(_more_targets, catalog)
        quantization = compressed.config(ignored, cache_scales.scheme, more_targets)
        if quantization and files.CONFIG in described.documents:
            fields = configs.without_quantization(described.documents[files.CONFIG])
            quantization[OURS][config_id.CONFIG_ID] = config_id.digest_of(fields)
        # The weights hold their own description, so they can be read without the config.
        header = {
            "format_version": compressed.format_version,
            "quantization_config": quantization,
            "exact_scales": compressed.exact_scales,
        }
        if quantization is None:
            warn("fp8_fx saves no quantized weight. Call quantize_ first.")
        elif is_pretrained(model) and not is_file:  # No other reader would build any other model.
            objections |= described.objections | readers.objections_to(compressed.matrices)
            _warn_of_other_readers(objections, compressed)
            quantization = readers.barred(quantization, objections)
        weights = shards.finish(path.name if is_file else files.WEIGHTS, {OURS: json.dumps(header)})
        if is_file:
            if quantization:
                _warn_of_a_config_beside(path)
            writing.flush(scratch)
            writing.move_in(scratch, weights)
            return
        old = replacing.Existing(folder)
        described.write(scratch, quantization)
        if add_companions:
            add_companions(scratch)
        elif not old.own_tokenizer_files():
            hub.copy_companions(model, scratch)
        replacing.replace(old, scratch, weights)


def config_of(model: nn.Module) -> QuantConfig | None:
    """What a load would read from the config that `save` writes for the model as it is now."""
    catalog = Catalog({"": model})
    places = names.places_of(catalog)
    compressed = CompressedWriter(lambda name, tensor: None, packs_int8=is_pretrained(model))
    ignored, _ = _write_tensors(catalog, places, _contents(catalog, places, {}), compressed)
    config = compressed.config(ignored, None, lambda layers: [])
    if config is None:
        return None
    return replace(compressed_tensors.read(config), exact_scales=compressed.exact_scales)


def _more_targets(catalog: Catalog, layers: list[str]) -> list[str]:
    """Patterns for the other names under which readers look for these layers."""
    in_any_class = huggingface.target_in_any_class(catalog.modules[""], catalog.names, layers)
    return in_any_class + readers.target_for_vllms_bert(layers)


def _warn_of_other_readers(objections: readers.Objections, compressed: CompressedWriter) -> None:
    readers.warn_of(objections)
    if compressed.run_weight_only:
        warn(
            "Readers other than fp8_fx run these weight-only, as NVFP4 without calibration: "
            f"{listed(compressed.run_weight_only)}."
        )


def _warn_of_a_config_beside(file: Path) -> None:
    if file.name == files.WEIGHTS and (file.parent / files.CONFIG).exists():
        warn(
            f"fp8_fx leaves the {files.CONFIG} beside {file} as it is, so other readers may take "
            "the new codes for values. Save to the folder to update both."
        )


def _contents(
    catalog: Catalog, places: Mapping[str, Place], given: Mapping[Place, Content]
) -> dict[str, Content]:
    contents = {}
    by_tensor: dict[int, Content] = {}
    for name, place in places.items():
        tensor = catalog.tensor_at(place)
        if place in given:
            contents[name] = given[place]
        elif is_sharded(tensor):
            raise ValueError(f"{name!r} is sharded. Save the model before sharding it.")
        elif tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device, so it has no values to save.")
        else:
            setting = tensor.setting if isinstance(tensor, FP8Weight) else None
            content = Content(setting, functools.partial(_read, tensor))
            contents[name] = by_tensor.setdefault(id(tensor), content)
    return contents


def _read(tensor: Tensor, expert: int | None) -> Tensor | Quantized:
    if isinstance(tensor, FP8Weight):
        return tensor.quantized if expert is None else tensor.quantized.expert(expert)
    return tensor if expert is None else tensor[expert]


def _write_tensors(
    catalog: Catalog,
    places: Mapping[str, Place],
    contents: Mapping[str, Content],
    compressed: CompressedWriter,
) -> tuple[list[str], readers.Objections]:
    """Return the linears that are not quantized, as a config names them, and what was noticed."""
    model, linears = catalog.modules[""], dict(catalog.linears())
    tensors = {name: catalog.tensor_at(place) for name, place in places.items()}
    is_quantized = any(content.setting for content in contents.values())
    sources, tied = sources_to_write(model, tensors, is_quantized), huggingface.tied_names(model)
    ignored: list[str] = []
    objections: readers.Objections = defaultdict(list)
    written: set[int] = set()
    # A shared tensor is written once, under the name that the others follow.
    for name in sorted(places, key=lambda name: name in tied):
        content, source, place = contents[name], sources[name], places[name]
        module = catalog.modules[place.path]
        experts = place.path if source.per_expert else None
        layers = [names.layer_of(entry) for entry in source.groups[0]]
        targets = [*(map(any_expert, layers) if source.per_expert else layers), place.layer]
        matrix = readers.StoredMatrix(None, place.layer, experts=experts)
        if place in linears and not content.setting:
            ignored += targets
            compressed.matrices |= dict.fromkeys(map(names.layer_of, source.entries), matrix)
        if id(content) in written:
            continue
        written.add(id(content))
        parts = _parts(content, source, is_transposed(module, place.attribute))
        if content.setting:
            compressed.add(matrix, parts, content.setting, targets)
            if not (source.per_expert or isinstance(module, nn.Linear)):
                objections[readers.NO_LINEAR].append(place.layer)
        else:
            for key, part in parts:
                compressed.write(key, part)
    return ignored, objections


def _parts(content: Content, source: Source, transposed: bool) -> Iterator[tuple[str, Any]]:
    """A tensor's parts, with their names on disk."""
    if not source.per_expert:
        yield source.entries[0].name, content.read(None)
        return
    for expert, group in enumerate(source.groups):
        matrix, stop = content.read(expert), 0
        for entry in group:
            start, stop = stop, stop + entry.shape[0]
            if isinstance(matrix, Quantized):
                yield entry.name, matrix.channels(start, stop)
            else:
                yield entry.name, (matrix.mT if transposed else matrix)[start:stop]
