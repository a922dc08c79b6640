"""A lone safetensors file, as diffusion models are shared: with no config, under other names."""

import functools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint import comfy, names
from fp8_fx.checkpoint.comfy import PREFIX
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.producers import QuantConfig, read_config
from fp8_fx.checkpoint.stored import Stored, beside
from fp8_fx.checkpoint.tracing import Derivation, trace, unchanged
from fp8_fx.model.catalog import Catalog
from fp8_fx.model.defaults import is_diffusers
from fp8_fx.warning import warn


def read(
    model: nn.Module, entries: dict[str, Entry], metadata: Mapping[str, str], folder: Path
) -> tuple[dict[str, Entry], QuantConfig | None]:
    """The file's tensors under the model's names, and how they are quantized."""
    catalog = Catalog({"": model})
    dtypes = {name: catalog.tensor_at(x).dtype for name, x in names.places_of(catalog).items()}
    if not comfy.is_marked(entries, metadata) and (quant := read_config(folder, metadata)):
        return entries, quant
    if all(dtypes.get(name) == entry.dtype for name, entry in entries.items()):
        return entries, None  # The model holds whatever codes and scales there are by itself.
    if _is_prefixed(entries) and not _is_prefixed(dtypes):
        if others := {name.partition(".")[0] for name in entries if not name.startswith(PREFIX)}:
            _warn("reads only the denoiser from this file, and not", sorted(others))
        entries = {name: entry for name, entry in entries.items() if name.startswith(PREFIX)}
    tensors = comfy.read(entries, metadata)
    derivations = _derivations(model, tensors, dtypes)
    stored = [_derive(name, each, tensors) for name, each in derivations.items()]
    if e5m2 := [
        name for name, x in entries.items() if x.dtype == torch.float8_e5m2 and x.shape[1:]
    ]:
        _warn("has no scheme for e5m2, and reads these as unquantized values", e5m2)

    entries, targets = {each.entry.name: each.entry for each in stored}, {}
    for each in stored:
        if each.encoding:
            targets[names.layer_of(each.entry)] = each.encoding
        for kind, scale in each.scales.items():
            name = beside(each.entry.name, getattr(each.encoding, kind)[0])
            entries[name] = scale._replace(name=name)
    return entries, QuantConfig(targets) if targets else None


def _warn(note: str, which: list[str]) -> None:
    warn(f"fp8_fx {note}: {names.listed(which)}.")


def _is_prefixed(tensors: Collection[str]) -> bool:
    return any(name.startswith(PREFIX) for name in tensors)


def _derivations(
    model: Any, tensors: Mapping[str, Stored], wanted: Collection[str]
) -> dict[str, Derivation]:
    kept = {name if name in wanted else name.removeprefix(PREFIX): name for name in tensors}
    convert = _converter(model) if kept.keys() - wanted and set(wanted) - kept.keys() else None
    if convert is None:
        return {name: unchanged(old) for name, old in kept.items()}
    stand_ins = {name: torch.empty(each.shape, device="meta") for name, each in tensors.items()}
    try:
        made = trace(lambda state: convert(checkpoint=state, config=dict(model.config)), stand_ins)
    except (KeyError, RuntimeError) as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"does not fit: {error}"
        kind = type(model).__name__
        raise ValueError(f"Under its original names, this file of a {kind} {problem}.") from None
    used = {name for each in made.values() for name in each.sources}
    return {name: unchanged(name) for name in tensors if name not in used} | made


def _converter(model: nn.Module) -> Any:
    """diffusers' function that gives the original model's tensors the names of its own."""
    if not is_diffusers(model):
        return None
    from diffusers.loaders import single_file_model

    known: Any = single_file_model.SINGLE_FILE_LOADABLE_CLASSES
    kinds = [kind.__name__ for kind in type(model).__mro__ if kind.__name__ in known]
    return known[kinds[0]].get("checkpoint_mapping_fn") if kinds else None


def _derive(name: str, derivation: Derivation, tensors: Mapping[str, Stored]) -> Stored:
    """A weight's rows take their scales with them."""
    sources = {each: tensors[each] for each in derivation.sources}
    encodings = {each.encoding for each in sources.values()}
    if any(encodings) and (len(encodings) > 1 or not derivation.moves_rows):
        raise ValueError(
            f"diffusers rearranges {names.listed(sources)} into {name!r}, in a way that codes "
            "and scales cannot follow."
        )

    def derive(entries: Mapping[str, Entry]) -> Entry:
        like = derivation.compute(lambda each: entries[each].empty())
        read = functools.partial(derivation.compute, lambda each: entries[each].read())
        return Entry(name, like.dtype, tuple(like.shape), read)

    stored = Stored(derive({x: y.entry for x, y in sources.items()}), next(iter(encodings), None))
    for kind in next(iter(sources.values())).scales if sources else ():
        scales = {each: source.scales[kind] for each, source in sources.items()}
        if kind == "input_scale":
            largest = functools.partial(_largest, list(scales.values()))
            stored.scales[kind] = Entry(name, torch.float32, (), largest)
        else:
            stored.scales[kind] = derive(scales)
    return stored


def _largest(scales: list[Entry]) -> Tensor:
    return torch.cat([each.read().float().flatten() for each in scales]).amax()
