"""A lone safetensors file, as diffusion models are shared: with no config, under other names."""

import functools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint import names
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.load.derivations import Derivation, trace, unchanged
from fp8_fx.checkpoint.names import beside
from fp8_fx.checkpoint.producers import comfyui, read_config
from fp8_fx.checkpoint.producers.comfyui import PREFIX
from fp8_fx.checkpoint.quant_config import QuantConfig
from fp8_fx.checkpoint.scaled_entry import ScaledEntry
from fp8_fx.model.catalog import Catalog, listed
from fp8_fx.model.defaults import is_diffusers
from fp8_fx.warning import warn


def read(
    model: nn.Module, entries: dict[str, Entry], metadata: Mapping[str, str], folder: Path
) -> tuple[dict[str, Entry], QuantConfig | None]:
    """The file's tensors under the model's names, and how they are quantized."""
    catalog = Catalog({"": model})
    dtypes = {
        name: catalog.tensor_at(place).dtype for name, place in names.places_of(catalog).items()
    }
    if not comfyui.is_marked(entries, metadata) and (quant := read_config(folder, metadata)):
        return entries, quant
    if all(dtypes.get(name) == entry.dtype for name, entry in entries.items()):
        return entries, None  # The model holds whatever codes and scales there are by itself.
    if _is_prefixed(entries) and not _is_prefixed(dtypes):
        if others := {name.partition(".")[0] for name in entries if not name.startswith(PREFIX)}:
            _warn("reads only the denoiser from this file, and not", sorted(others))
        entries = {name: entry for name, entry in entries.items() if name.startswith(PREFIX)}
    tensors = comfyui.read(entries, metadata)
    derivations = _derivations(model, tensors, dtypes)
    derived = [_derive(name, derivation, tensors) for name, derivation in derivations.items()]
    matrices = {name: entry for name, entry in entries.items() if len(entry.shape) > 1}
    if e5m2 := [name for name, entry in matrices.items() if entry.dtype == torch.float8_e5m2]:
        _warn("has no scheme for e5m2, and reads these as unquantized values", e5m2)
    return _as_checkpoint(derived)


def _as_checkpoint(tensors: list[ScaledEntry]) -> tuple[dict[str, Entry], QuantConfig | None]:
    """The entries and the config that a producer with a config would have written."""
    entries, targets = {tensor.entry.name: tensor.entry for tensor in tensors}, {}
    for tensor in tensors:
        if tensor.encoding:
            targets[names.layer_of(tensor.entry)] = tensor.encoding
        for kind, scale in tensor.scales.items():
            name = beside(tensor.entry.name, getattr(tensor.encoding, kind)[0])
            entries[name] = scale._replace(name=name)
    return entries, QuantConfig(targets) if targets else None


def _warn(note: str, which: list[str]) -> None:
    warn(f"fp8_fx {note}: {listed(which)}.")


def _is_prefixed(tensors: Collection[str]) -> bool:
    return any(name.startswith(PREFIX) for name in tensors)


def _derivations(
    model: nn.Module, tensors: Mapping[str, ScaledEntry], wanted: Collection[str]
) -> dict[str, Derivation]:
    kept = {name if name in wanted else name.removeprefix(PREFIX): name for name in tensors}
    has_other_names = kept.keys() - wanted and set(wanted) - kept.keys()
    convert = _converter(model) if has_other_names else None
    if convert is None:
        return {name: unchanged(old) for name, old in kept.items()}
    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}
    try:
        made = trace(convert, stand_ins)
    except (KeyError, RuntimeError) as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"does not fit: {error}"
        kind = type(model).__name__
        raise ValueError(f"Under its original names, this file of a {kind} {problem}.") from None
    used = {name for derivation in made.values() for name in derivation.sources}
    return {name: unchanged(name) for name in tensors if name not in used} | made


def _converter(model: nn.Module) -> Callable[[dict[str, Tensor]], dict[str, Tensor]] | None:
    """diffusers' function that gives the original model's tensors the names of its own."""
    if not is_diffusers(model):
        return None
    from diffusers.loaders import single_file_model

    known: Any = single_file_model.SINGLE_FILE_LOADABLE_CLASSES
    classes = [cls.__name__ for cls in type(model).__mro__ if cls.__name__ in known]
    rename = known[classes[0]].get("checkpoint_mapping_fn") if classes else None
    if rename is None:
        return None
    config = dict(model.config)  # type: ignore[attr-defined]
    return lambda state: rename(checkpoint=state, config=config)


def _derive(name: str, derivation: Derivation, tensors: Mapping[str, ScaledEntry]) -> ScaledEntry:
    """A weight's rows take their scales with them."""
    sources = {source: tensors[source] for source in derivation.sources}
    encodings = {tensor.encoding for tensor in sources.values()}
    if any(encodings) and (len(encodings) > 1 or not derivation.moves_rows):
        raise ValueError(
            f"diffusers rearranges {listed(sources)} into {name!r}, in a way that codes "
            "and scales cannot follow."
        )

    def derive(entries: Mapping[str, Entry]) -> Entry:
        like = derivation.compute(lambda source: entries[source].empty())
        read = functools.partial(derivation.compute, lambda source: entries[source].read())
        return Entry(name, like.dtype, tuple(like.shape), read)

    entry = derive({source: tensor.entry for source, tensor in sources.items()})
    if not sources:  # The conversion made it from nothing.
        return ScaledEntry(entry)
    first = next(iter(sources.values()))
    stored = ScaledEntry(entry, first.encoding)
    for kind in first.scales:
        scales = {source: tensor.scales[kind] for source, tensor in sources.items()}
        if kind == "input_scale":
            largest = functools.partial(_largest, list(scales.values()))
            stored.scales[kind] = Entry(name, torch.float32, (), largest)
        else:
            stored.scales[kind] = derive(scales)
    return stored


def _largest(scales: list[Entry]) -> Tensor:
    return torch.cat([scale.read().float().flatten() for scale in scales]).amax()
