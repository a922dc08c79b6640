"""Which entries of a checkpoint make up each tensor of a model."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint import huggingface
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.names import PACKED
from fp8_fx.model.catalog import join

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Source(NamedTuple):
    """Entries to join along their first dimension: one such group, or one for each expert."""

    groups: tuple[tuple[Entry, ...], ...]
    per_expert: bool = False
    flipped: bool = False  # It is [experts, inputs, outputs], unlike the model's stack.

    @classmethod
    def of(cls, *entries: Entry, flipped: bool = False) -> "Source":
        return cls((entries,), flipped=flipped)

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group]


def find_sources(
    model: nn.Module, wanted: Collection[str], entries: Mapping[str, Entry]
) -> tuple[dict[str, Source], set[str]]:
    """The sources of those `wanted` that have one, and the entries that were converted for them."""
    weights = {
        name if name in wanted else name.removesuffix(PACKED): entry
        for name, entry in entries.items()
    }
    as_linears = _experts_as_linears(model)
    linears = {name for stack in as_linears.values() for layers in stack for name in layers}
    sources, converted = _as_transformers_loads(model, wanted, linears, weights)
    for name, projections in as_linears.items():
        present = [
            [sources.pop(layer).entries[0] for layer in layers if layer in sources]
            for layers in projections
        ]
        if any(present) and name not in sources:
            sources[name] = _by_expert(name, present)
    for name in wanted:
        parts = _unfused_names(name)
        if parts and all(part in weights and part not in wanted for part in parts):
            sources.setdefault(name, Source.of(*(weights[part] for part in parts)))
    return sources, converted


def _as_transformers_loads(
    model: nn.Module, wanted: Collection[str], linears: set[str], weights: Mapping[str, Entry]
) -> tuple[dict[str, Source], set[str]]:
    """For any other model, names simply match. `linears` are looked for too, by name alone."""
    sources: dict[str, Source] = {}
    converted: set[str] = set()
    stacks: dict[str, Entry] = {}  # of codes, which transformers would transpose
    for name, conversion in huggingface.translate(model, {*wanted, *linears}, weights).items():
        converter, entries = conversion.converter, conversion.entries
        if converter is None:
            if len(entries) > 1:
                raise ValueError(f"Both {entries[0]} and {entries[1]} would load into {name!r}.")
            sources[name] = Source.of(entries[0])
        elif huggingface.stacks_experts(converter):
            sources[name] = _by_expert(name, conversion.pieces)
        elif huggingface.transposes_stack(converter) and _is_one_stack_of_codes(entries):
            stacks[name] = entries[0]
        else:
            made = huggingface.convert(model, name, conversion)
            sources |= {entry.name: Source.of(entry) for entry in made if entry.name in wanted}
            converted |= {entry.name for entry in entries}
    # A square stack does not show which way it lies, but the model's other stacks do.
    flipped = any(
        stack.shape[1] != model.get_parameter(name).shape[1] for name, stack in stacks.items()
    )
    sources |= {name: Source.of(stack, flipped=flipped) for name, stack in stacks.items()}
    return sources, converted


def _is_one_stack_of_codes(entries: list[Entry]) -> bool:
    return len(entries) == 1 and entries[0].dtype.itemsize == 1 and len(entries[0].shape) == 3


def _unfused_names(name: str) -> list[str]:
    """For a tensor of a layer such as `qkv_proj`, the names of the same in its parts."""
    module, _, attribute = name.rpartition(".")
    parent, _, leaf = module.rpartition(".")
    return [join(parent, part, attribute) for part in _FUSED.get(leaf, ())]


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
    """`pieces` has, for each projection that is fused in the stack, the entries of all experts."""
    by_number = [{_expert_number(entry): entry for entry in piece} for piece in pieces]
    count = 1 + max(number for numbered in by_number for number in numbered)
    for piece, numbered in zip(pieces, by_number, strict=True):
        if len(piece) != count or len(numbered) != count:
            absent = [number for number in range(count) if number not in numbered]
            like = f", named like {piece[0].name!r}" if piece else ""
            raise ValueError(f"The checkpoint lacks the experts {absent} of {name!r}{like}.")
    groups = [tuple(numbered[expert] for numbered in by_number) for expert in range(count)]
    return Source(tuple(groups), per_expert=True)


def _expert_number(entry: Entry) -> int:
    return int(re.findall(r"\.(\d+)(?=\.|$)", entry.name)[-1])


def sources_to_write(
    model: nn.Module, tensors: Mapping[str, Tensor], quantized: bool
) -> dict[str, Source]:
    """How the model's published checkpoints name and split its tensors. Nothing can be read."""
    sources = {
        name: Source.of(huggingface.empty_entry(name, tensor)) for name, tensor in tensors.items()
    }
    published = huggingface.published(model, tensors)
    # Where a conversion does more than rename or stack, readers also accept the model's own name.
    for name, (converter, pieces) in huggingface.translate(model, tensors, published).items():
        if converter is None:
            sources[name] = Source.of(*pieces[0])
        elif huggingface.stacks_experts(converter):
            sources[name] = _by_expert(name, pieces)
    if not quantized:
        return sources
    for name, projections in _experts_as_linears(model).items():
        _, inputs, outputs = tensors[name].shape
        linear = torch.empty(outputs // len(projections), inputs, device="meta")
        pieces = [
            [huggingface.empty_entry(layer, linear) for layer in layers] for layers in projections
        ]
        sources[name] = _by_expert(name, pieces)
    return sources
