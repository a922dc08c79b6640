"""What transformers knows about its own models. It is imported only if the model is one."""

import copy
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint.files import Entry
from fp8_fx.model.defaults import is_pretrained


class Found(NamedTuple):
    converter: Any  # None where an entry is only renamed
    pieces: list[list[Entry]]  # the entries that match each of its patterns


def translate(
    model: Any, wanted: Collection[str], entries: Mapping[str, Entry]
) -> dict[str, Found]:
    """Sort entries by the tensor that each goes into, with transformers' tables of old names."""
    if not is_pretrained(model):
        return {name: Found(None, [[entries[name]]]) for name in wanted if name in entries}
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    table = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in table if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    known, found = dict.fromkeys(wanted, True), dict[str, Found]()
    for key in sorted(entries, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, known
        )
        if name not in known:
            name, pattern = key, None
        if name in known:
            converter = None if pattern is None else by_pattern[pattern]
            patterns: list[Any] = converter.source_patterns if converter else [None]
            target = found.setdefault(name, Found(converter, [[] for _ in patterns]))
            if target.converter is not converter:
                raise ValueError(f"{entries[key]} is a second source of {name!r}.")
            target.pieces[patterns.index(pattern)].append(entries[key])
    return found


def stacks_experts(converter: Any) -> bool:
    steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
    stack, fuse = ("MergeModulelist", 0), ("Concatenate", 1)
    return len(converter.target_patterns) == 1 and steps in ([stack], [stack, fuse])


def transposes_stack(converter: Any) -> bool:
    steps = [
        (type(each).__name__, getattr(each, "dim0", None), getattr(each, "dim1", None))
        for each in converter.operations
    ]
    return steps == [("Transpose", 1, 2)]


def convert(model: Any, name: str, found: Found) -> list[Entry]:
    """The tensors that any other conversion makes. Each runs it when it is read."""
    if not all(found.pieces):
        raise ValueError(f"The checkpoint lacks a part of {name!r}.")
    for entry in (entry for piece in found.pieces for entry in piece):
        if entry.dtype.itemsize == 1:
            raise ValueError(f"{entry} is quantized, and transformers rearranges it into {name!r}.")

    def run(on_meta: bool) -> dict[str, Tensor]:
        converter = copy.deepcopy(found.converter)
        for pattern, piece in zip(converter.source_patterns, found.pieces, strict=True):
            for entry in piece:
                read = entry.empty if on_meta else entry.read
                converter.add_tensor(name, entry.name, pattern, read)
        made = converter.convert(name, model=model, config=model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    def read(key: str) -> Tensor:
        return run(on_meta=False)[key]

    return [
        Entry(key, each.dtype, tuple(each.shape), functools.partial(read, key))
        for key, each in run(on_meta=True).items()
    ]


def empty_entry(name: str, tensor: Tensor) -> Entry:
    shape, dtype = tuple(tensor.shape), tensor.dtype
    return Entry(name, dtype, shape, lambda: torch.empty(shape, dtype=dtype, device="meta"))


def published(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    """Stand-ins for what `save_pretrained` would write."""
    shapes = {name: empty_entry(name, tensor).read() for name, tensor in tensors.items()}
    if is_pretrained(model):
        from transformers.core_model_loading import revert_weight_conversion

        shapes = revert_weight_conversion(model, shapes)
    return {name: empty_entry(name, tensor) for name, tensor in shapes.items()}


def tied_names(model: nn.Module) -> Mapping[str, str]:
    """Which tensor each tied one follows, even after quantizing has separated the two."""
    return getattr(model, "all_tied_weights_keys", {})


def may_lack(model: nn.Module, name: str) -> bool:
    """Whether the model says that it computes this tensor if a checkpoint has none."""
    patterns = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def declare_biases(model: Any, config: Any, biases: set[str]) -> set[str]:
    """Turn on the switches of `config` that add only these `biases`. Return those still absent."""

    def built_from(config: Any) -> set[str]:
        with torch.device("meta"):
            return set(type(model)(copy.deepcopy(config)).state_dict())

    present = built_from(config)
    for switch, value in config.to_dict().items():
        if "bias" in switch and value is False and biases - present:
            setattr(config, switch, True)
            if present < (more := built_from(config)) <= present | biases:
                present = more
            else:
                setattr(config, switch, False)
    return biases - present
