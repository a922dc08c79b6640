"""What transformers knows about its own models. It is imported only if the model is one."""

import copy
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint.files import Entry
from fp8_fx.compat import hosts
from fp8_fx.model.defaults import is_pretrained

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from transformers.core_model_loading import WeightConverter


class Conversion(NamedTuple):
    """How transformers would make one tensor of the model."""

    converter: "WeightConverter | None"  # None where an entry is only renamed
    pieces: list[list[Entry]]  # the entries that match each of its patterns

    @property
    def entries(self) -> list[Entry]:
        return [entry for piece in self.pieces for entry in piece]


def translate(
    model: nn.Module, wanted: Collection[str], entries: Mapping[str, Entry]
) -> dict[str, Conversion]:
    """Sort entries by the tensor that each goes into, with transformers' tables of old names."""
    if not is_pretrained(model):
        return {name: Conversion(None, [[entries[name]]]) for name in wanted if name in entries}
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    table = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in table if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in table if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known = dict.fromkeys(wanted, True)
    found: dict[str, Conversion] = {}
    for key in sorted(entries, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, known
        )
        if name not in known:
            name, pattern = key, None
        if name in known:
            converter = None if pattern is None else by_pattern[pattern]
            patterns: Sequence[str | None] = converter.source_patterns if converter else [None]
            target = found.setdefault(name, Conversion(converter, [[] for _ in patterns]))
            if target.converter is not converter:
                raise ValueError(f"{entries[key]} is a second source of {name!r}.")
            target.pieces[patterns.index(pattern)].append(entries[key])
    return found


def remember_prefixes(model: nn.Module, stored_names: Collection[str]) -> None:
    """A save must put back any prefix that loading took from the names, such as `vision_model.`."""
    if not (is_pretrained(model) and stored_names):
        return
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    table = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
    optional = [rule for rule in table if isinstance(rule, loading.PrefixChange)]
    if not optional:
        return
    renamings = [rule for rule in table if isinstance(rule, loading.WeightRenaming)]
    for name in stored_names:
        loading.rename_source_key(name, renamings, [])
    unused = {id(rule) for rule in optional if not rule.was_used()}
    hosts.set_conversions_to_undo(model, [rule for rule in table if id(rule) not in unused])


def stacks_experts(converter: "WeightConverter") -> bool:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    stack, fuse = ("MergeModulelist", 0), ("Concatenate", 1)
    return len(converter.target_patterns) == 1 and steps in ([stack], [stack, fuse])


def transposes_stack(converter: "WeightConverter") -> bool:
    steps = [
        (type(step).__name__, getattr(step, "dim0", None), getattr(step, "dim1", None))
        for step in converter.operations
    ]
    return steps == [("Transpose", 1, 2)]


def convert(model: nn.Module, name: str, conversion: Conversion) -> list[Entry]:
    """The tensors that any other conversion makes. Each runs it when it is read."""
    if not all(conversion.pieces):
        raise ValueError(f"The checkpoint lacks a part of {name!r}.")
    for entry in conversion.entries:
        if entry.dtype.itemsize == 1:
            raise ValueError(f"{entry} is quantized, and transformers rearranges it into {name!r}.")

    def run(on_meta: bool) -> dict[str, Tensor]:
        converter = copy.deepcopy(conversion.converter)
        assert converter is not None
        for pattern, piece in zip(converter.source_patterns, conversion.pieces, strict=True):
            for entry in piece:
                read = entry.empty if on_meta else entry.read
                converter.add_tensor(name, entry.name, pattern, read)  # type: ignore[arg-type]
        made = converter.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    def read(key: str) -> Tensor:
        return run(on_meta=False)[key]

    return [
        Entry(key, tensor.dtype, tuple(tensor.shape), functools.partial(read, key))
        for key, tensor in run(on_meta=True).items()
    ]


def empty_entry(name: str, tensor: Tensor) -> Entry:
    shape, dtype = tuple(tensor.shape), tensor.dtype
    return Entry(name, dtype, shape, lambda: torch.empty(shape, dtype=dtype, device="meta"))


def published(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
    """Stand-ins for what `save_pretrained` would write."""
    shapes = {name: empty_entry(name, tensor).read() for name, tensor in tensors.items()}
    if is_pretrained(model):
        from transformers.core_model_loading import revert_weight_conversion

        shapes = revert_weight_conversion(model, shapes)
    return {name: empty_entry(name, tensor) for name, tensor in shapes.items()}


def tied_names(model: nn.Module) -> Mapping[str, str]:
    """Which tensor each tied one follows, even after quantizing has separated the two."""
    return getattr(model, "all_tied_weights_keys", {})  # set by `post_init`


def target_in_any_class(model: nn.Module, known: set[str], layers: Collection[str]) -> list[str]:
    """A target that finds `layers` also in a class with a head added, or without the model's own.

    Where none matches, transformers takes codes for values. It is one pattern, because each target
    that matches nothing gets a warning. `known` has all the model's names.
    """
    if not (is_pretrained(model) and model.base_model_prefix):
        return []
    prefix, is_base = f"{model.base_model_prefix}.", model.base_model is model
    inner = [layer.removeprefix(prefix) for layer in layers if layer.startswith(prefix)]
    inner = [layer for layer in inner if layer not in known]  # A head may have such a name.
    if is_base:
        inner = [layer for layer in layers if layer in known]
    # transformers takes a pattern with the word "experts" to be the one for routed experts.
    choices = "|".join(map(re.escape, dict.fromkeys(inner))).replace("experts", "expert[s]")
    return [f"re:({re.escape(prefix)})?({choices})$"] if inner else []


def may_lack(model: nn.Module, name: str) -> bool:
    """Whether the model says that it computes this tensor if a checkpoint has none."""
    return is_pretrained(model) and hosts.may_be_missing(model, name)


def declare_biases(model: nn.Module, config: "PreTrainedConfig", biases: set[str]) -> set[str]:
    """Turn on the switches of `config` that add only these `biases`. Return those still absent."""

    def built_from(config: "PreTrainedConfig") -> set[str]:
        return set(_on_meta(model, config).state_dict())

    present = built_from(config)
    for switch, value in config.to_dict().items():
        if "bias" in switch and value is False and biases - present:
            setattr(config, switch, True)
            if present < (more := built_from(config)) <= present | biases:
                present = more
            else:
                setattr(config, switch, False)
    return biases - present


def untie(model: nn.Module, config: "PreTrainedConfig", heads: set[str]) -> bool:
    """Turn off `tie_word_embeddings` in `config`, if that unties these weights and no others."""

    def switch(owner: "PreTrainedConfig") -> None:
        for part in (owner, owner.get_text_config()):
            part.tie_word_embeddings = False

    trial = copy.deepcopy(config)
    switch(trial)
    # Through JSON, as a reader gets it: some configs take the switch to mean something else.
    rebuilt = _on_meta(model, type(trial).from_dict(trial.to_dict()))
    is_exact = tied_names(rebuilt).keys() == tied_names(model).keys() - heads
    if is_exact:
        switch(config)
    return is_exact


def _on_meta(model: nn.Module, config: "PreTrainedConfig") -> nn.Module:
    with torch.device("meta"):
        return type(model)(copy.deepcopy(config))
