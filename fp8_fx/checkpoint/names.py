"""Which tensors of a checkpoint make up each tensor of a model."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint import huggingface
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.stored import PACKED
from fp8_fx.compat.dynamo import plain_name
from fp8_fx.model.catalog import Catalog, Place, expert_weights, join

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Source(NamedTuple):
    """Entries to join along their first dimension: one such group, or one for each expert."""

    groups: tuple[tuple[Entry, ...], ...]
    per_expert: bool = False
    flipped: bool = False  # It is [experts, inputs, outputs], unlike the model's stack.

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group]


def places_of(catalog: Catalog) -> dict[str, Place]:
    """Where the model keeps each tensor of its state dict."""
    state = catalog.modules[""].state_dict(keep_vars=True)
    by_name, by_identity = {}, {}
    for path, module in catalog.modules.items():
        for attribute, tensor in (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ):
            known = {each[1:]: each for each in catalog.places.get(id(tensor), ())}
            place = known.get((path, attribute), Place(path, path, attribute))
            by_name[join(path, attribute)] = by_identity[id(tensor)] = place
    places = {}
    for key, value in state.items():
        name = plain_name(key)
        found = by_name.get(name) or by_identity.get(id(value))
        if found is None or nn.parameter.is_lazy(value):
            raise ValueError(f"{name!r} is not an initialized parameter or buffer of the model.")
        places[name] = found
    return places


def find_sources(
    model: nn.Module, wanted: Collection[str], entries: Mapping[str, Entry]
) -> tuple[dict[str, Source], set[str]]:
    """The sources of those `wanted` that have one, and the entries that were converted for them."""
    weights = {
        name.removesuffix(PACKED) if name not in wanted else name: entry
        for name, entry in entries.items()
    }
    sources, converted, flippable = {}, set(), {}
    as_linears = _experts_as_linears(model)
    linears = {name for pieces in as_linears.values() for piece in pieces for name in piece}
    for name, found in huggingface.translate(model, {*wanted, *linears}, weights).items():
        if found.converter is None:
            (first, *others), *_ = found.pieces
            if others:
                raise ValueError(f"Both {first} and {others[0]} would load into {name!r}.")
            sources[name] = Source(((first,),))
        elif huggingface.stacks_experts(found.converter):
            sources[name] = _by_expert(name, found.pieces)
        elif huggingface.transposes_stack(found.converter) and _holds_codes(found):
            flippable[name] = found.pieces[0][0]
        else:
            made = huggingface.convert(model, name, found)
            sources |= {each.name: Source(((each,),)) for each in made if each.name in wanted}
            converted |= {entry.name for piece in found.pieces for entry in piece}
    # A square stack does not show which way it lies, but the model's other stacks do.
    flipped = any(x.shape[1] != model.get_parameter(name).shape[1] for name, x in flippable.items())
    sources |= {name: Source(((x,),), flipped=flipped) for name, x in flippable.items()}
    for name, parts in as_linears.items():
        present = [[sources.pop(x).entries[0] for x in part if x in sources] for part in parts]
        if any(present) and name not in sources:
            sources[name] = _by_expert(name, present)
    for name in wanted:
        module, _, attribute = name.rpartition(".")
        parent, _, leaf = module.rpartition(".")
        pieces = [join(parent, each, attribute) for each in _FUSED.get(leaf, ())]
        if pieces and all(each in weights and each not in wanted for each in pieces):
            sources.setdefault(name, Source((tuple(weights[each] for each in pieces),)))
    return sources, converted


def _holds_codes(found: huggingface.Found) -> bool:
    return [(x.dtype.itemsize, len(x.shape)) for piece in found.pieces for x in piece] == [(1, 3)]


def _experts_as_linears(model: nn.Module) -> dict[str, list[list[str]]]:
    """compressed-tensors stores each of Llama-4's stacks as linears: their names, by projection."""
    return {
        join(path, stack): [
            [join(path, str(expert), leaf, "weight") for expert in range(len(weight))]
            for leaf in _FUSED.get(stack, (stack,))
        ]
        for path, module in model.named_modules()
        if type(module).__name__ == "Llama4TextExperts"
        for stack, weight in module.named_parameters(recurse=False)
    }


def _by_expert(name: str, pieces: list[list[Entry]]) -> Source:
    numbered = [
        {int(re.findall(r"\.(\d+)(?=\.|$)", entry.name)[-1]): entry for entry in piece}
        for piece in pieces
    ]
    count = 1 + max(number for each in numbered for number in each)
    for piece, each in zip(pieces, numbered, strict=True):
        if len(piece) != count or len(each) != count:
            absent = [number for number in range(count) if number not in each]
            like = f", named like {piece[0].name!r}" if piece else ""
            raise ValueError(f"The checkpoint lacks the experts {absent} of {name!r}{like}.")
    return Source(tuple(tuple(each[n] for each in numbered) for n in range(count)), True)


def sources_to_write(
    model: nn.Module, tensors: Mapping[str, Tensor], quantized: bool
) -> dict[str, Source]:
    """How the model's published checkpoints name and split its tensors. Nothing can be read."""
    sources = {name: Source(((huggingface.empty_entry(name, t),),)) for name, t in tensors.items()}
    published = huggingface.published(model, tensors)
    # Where a conversion does more than rename or stack, readers also accept the model's own name.
    for name, (converter, pieces) in huggingface.translate(model, tensors, published).items():
        if converter is None:
            sources[name] = Source((tuple(pieces[0]),))
        elif huggingface.stacks_experts(converter):
            sources[name] = _by_expert(name, pieces)
    for name, parts in _experts_as_linears(model).items() if quantized else ():
        _, inputs, outputs = tensors[name].shape
        linear = torch.empty(outputs // len(parts), inputs, device="meta")
        pieces = [[huggingface.empty_entry(each, linear) for each in part] for part in parts]
        sources[name] = _by_expert(name, pieces)
    return sources


def layer_of(entry: Entry) -> str:
    return entry.name.removesuffix(PACKED).removesuffix(".weight")


def aliases(catalog: Catalog, place: Place, entry: Entry) -> list[str]:
    """All that a quantization config may call a layer, from the most specific on."""
    module = catalog.modules[place.path]
    kinds = [kind.__name__ for kind in type(module).__mro__]
    if not expert_weights(module):
        return [layer_of(entry), place.layer, *kinds]
    # ModelOpt names all of a module's experts by that module.
    experts = re.sub(r"(\.\d+)?\.\w+$", "", layer_of(entry))
    return [layer_of(entry), place.layer, experts, place.path, *kinds, "Linear"]


def fused_heights(catalog: Catalog, place: Place, entry: Entry, packing: int) -> list[int]:
    """The outputs of each matrix that is fused in a quantized `entry`. Empty if unknown."""
    leaf = layer_of(entry).rpartition(".")[2]
    outputs, columns = (0, 0, *entry.shape)[-2:]
    shares: tuple[int, ...] = ()
    if "gate_up" in leaf:
        shares = 1, 1
    elif re.search("qkv|in_proj", leaf, re.IGNORECASE):
        parent = catalog.modules[place.path.rpartition(".")[0]]
        config = getattr(parent, "config", parent)
        queries = getattr(config, "num_attention_heads", None)
        keys = getattr(config, "num_key_value_heads", None)
        if queries and keys:
            shares = queries, keys, keys
        elif outputs == 3 * columns * packing:
            shares = 1, 1, 1
    if not shares or outputs % sum(shares):
        return []
    return [outputs // sum(shares) * share for share in shares]


def listed(names: Iterable[str]) -> str:
    """All the names, with those that differ only in a layer's or an expert's number as one."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[re.sub(r"\b\d+\b", "*", name)].append(name)
    return ", ".join(
        repr(group[0]) + (f" and {len(group) - 1} more like it" if group[1:] else "")
        for group in alike.values()
    )
