"""Decide what becomes of each tensor, and find every fault, before the model changes."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.checkpoint import huggingface, names
from fp8_fx.checkpoint.extras import Extras
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.load.decoding import decode, encoding_of, holds_codes
from fp8_fx.checkpoint.load.reader import TensorReader
from fp8_fx.checkpoint.load.settings import SettingChooser
from fp8_fx.checkpoint.names import PACKED, spellings
from fp8_fx.checkpoint.packed_entry import PackedEntry
from fp8_fx.checkpoint.quant_config import Encoding, QuantConfig
from fp8_fx.checkpoint.scaled_entry import ScaledEntry, flip
from fp8_fx.checkpoint.sources import Source, find_sources
from fp8_fx.compat.hosts import has_accelerate_hook
from fp8_fx.compat.sharding import is_sharded, is_under_fsdp, local, local_indices
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place, is_linear, is_transposed, join, listed
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.weights.convert import ADDED_BIAS
from fp8_fx.weights.packing import misfit, tensor_scale
from fp8_fx.weights.selection import is_convertible
from fp8_fx.weights.sharing import sharing_groups
from fp8_fx.weights.tensor import FP8Weight

# Beside a weight, each of these changes what its values mean.
_MODIFIERS = (
    "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale",
    "weight_zero_point", "weight_g_idx", "pre_quant_scale",
)  # fmt: skip
# Other scales beside a weight are unknown, except those of activations and of the KV cache.
_UNKNOWN_SCALE = re.compile(r"(?!input_|output_|activation_|[qkv]_|kv_|prob_).*scale.*")


class Step(NamedTuple):
    places: list[Place]  # They end up sharing one tensor.
    reader: TensorReader
    setting: Setting | None = None
    separates: bool = False  # Others hold the same tensor now, and get different values.


@dataclass
class LoadPlan:
    catalog: Catalog
    settings: SettingChooser
    steps: list[Step] = field(default_factory=list)
    initialized: list[list[Place]] = field(default_factory=list)  # by the model itself
    new_biases: list[Place] = field(default_factory=list)
    stored_names: list[str] = field(default_factory=list)  # of all that the checkpoint holds
    extras: Extras = field(default_factory=lambda: Extras({}, None))  # what no step reads
    # Names of tensors, by the warning about them.
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def plan_load(
    catalog: Catalog,
    entries: Mapping[str, Entry],
    quant: QuantConfig | None,
    settings: SettingChooser,
    dummy: bool,
) -> LoadPlan:
    """With `dummy`, the model initializes whatever `entries` lack."""
    model, places = catalog.modules[""], names.places_of(catalog)
    entries = quant.adapt(entries) if quant else entries
    absent_biases = {
        join(path, "bias"): Place(path, path, "bias")
        for path, module in catalog.modules.items()
        if is_linear(module) and module.bias is None
    }
    sources, used = find_sources(model, places | absent_biases, entries)
    for name, followed in huggingface.tied_names(model).items():
        if name in places and followed in sources:
            sources.setdefault(name, sources[followed])
    planner = _Planner(
        catalog, entries, quant, settings, dummy, sources, used, LoadPlan(catalog, settings)
    )

    sharers: dict[int, dict[str, Place]] = defaultdict(dict)  # the places of each tensor
    for name, place in places.items():
        sharers[id(catalog.tensor_at(place))][name] = place
    missing = [name for shared in sharers.values() for name in planner.plan_tensor(shared)]
    if missing:
        raise ValueError(f"The checkpoint lacks {listed(missing)}.")
    for name, place in absent_biases.items():
        if name in sources:
            planner.plan_new_bias(name, place)
    planner.plan_buffers(set(sharers))
    unused = sorted(entries.keys() - planner.used)
    _refuse_unknown_scales(unused, planner.used)
    plan = planner.plan
    plan.extras = Extras({name: entries[name] for name in unused}, quant)
    plan.stored_names = [] if dummy else list(entries)
    _share_scales(plan)
    return plan


def _share_scales(plan: LoadPlan) -> None:
    """Among the siblings that this load quantizes. Each is read once more to find their scale."""
    steps = {step.places[0]: step for step in plan.steps}
    settings = {
        place: step.setting
        for place, step in steps.items()
        if step.setting and not step.reader.keeps_codes(step.setting)
    }
    for group in sharing_groups(plan.catalog, settings):
        readers = [steps[place].reader for place in group]
        dtype, format = plan.catalog.tensor_at(group[0]).dtype, settings[group[0]].weight_format
        matrices = map(operator.methodcaller("matrix", dtype), readers)  # read when it is needed
        shared_scale = functools.cache(functools.partial(tensor_scale, matrices, format))
        for reader in readers:
            reader.shared_scale = shared_scale


def _refuse_unknown_scales(unused: list[str], used: set[str]) -> None:
    for name in unused:
        layer, _, leaf = name.rpartition(".")
        weights = {join(layer, "weight"), join(layer, "weight" + PACKED)} & used
        if weights and _UNKNOWN_SCALE.fullmatch(leaf):
            raise ValueError(f"{name!r} is a scale of {min(weights)!r} that fp8_fx cannot use.")


@dataclass
class _Planner:
    catalog: Catalog
    entries: Mapping[str, Entry]
    quant: QuantConfig | None
    settings: SettingChooser
    dummy: bool
    sources: dict[str, Source]  # by the model's name for a tensor
    used: set[str]  # the names of the entries that the plan reads
    plan: LoadPlan

    def note(self, what: str, *tensors: str) -> None:
        self.plan.notes[what] += tensors

    def plan_tensor(self, places: Mapping[str, Place]) -> list[str]:
        """Plan for one tensor, under all its names. Return them if the checkpoint has none."""
        first = next(iter(places.values()))
        module, tensor = self.catalog.modules[first.path], self.catalog.tensor_at(first)
        if tensor.is_meta and has_accelerate_hook(module):
            raise ValueError(f"{first.layer!r} is offloaded. Load before adding offload hooks.")
        if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
            raise ValueError(f"{first.layer!r} is a sum over ranks, which no checkpoint divides.")
        found = {
            name: self._reader(name, place, tensor)
            for name, place in places.items()
            if name in self.sources
        }
        if not found:
            return self._plan_without_source(places, tensor)
        default = next(iter(found.values()))
        steps: list[Step] = []
        for name, place in places.items():
            reader = found.get(name, default)
            if _read_the_same(reader, default):
                reader = default
            setting = self._setting(name, place, tensor, reader)
            if alike := [
                step for step in steps if step.reader is reader and step.setting == setting
            ]:
                alike[0].places.append(place)
                continue
            if reader is not default and not reader.encoding:
                self.note("unties these, because the checkpoint's values differ", name)
            steps.append(Step([place], reader, setting, separates=bool(steps)))
        self.plan.steps += steps
        return []

    def _plan_without_source(self, places: Mapping[str, Place], tensor: Tensor) -> list[str]:
        name, place = next(iter(places.items()))
        model, module = self.catalog.modules[""], self.catalog.modules[place.path]
        if place.attribute == "bias" and getattr(module, ADDED_BIAS, False):
            # Calibration made it for the old weight.
            zeros = Entry(name, tensor.dtype, tuple(tensor.shape), lambda: torch.zeros_like(tensor))
            reader = TensorReader(
                [[ScaledEntry(zeros)]],
                per_expert=False,
                indices=local_indices(tensor),
                transposed=False,
            )
            self.plan.steps.append(Step([place], reader))
        elif self.dummy or all(huggingface.may_lack(model, alias) for alias in places):
            if tensor.is_meta:
                self.plan.initialized.append(list(places.values()))
            if not self.dummy:
                self.note("keeps the model's own values where the checkpoint has none", *places)
        else:
            return [name]
        return []

    def plan_new_bias(self, name: str, place: Place) -> None:
        weight = self.catalog.tensor_at(place._replace(attribute="weight"))
        if is_sharded(weight):
            raise ValueError(f"The checkpoint has {name!r}. Add that bias before sharding.")
        bias = torch.empty(weight.shape[0], dtype=weight.dtype, device="meta")
        self.plan.new_biases.append(place)
        self.plan.steps.append(Step([place], self._reader(name, place, bias)))
        if not (self.quant and self.quant.ours):
            self.note("adds these biases, which the model did not have", name)

    def plan_buffers(self, planned: set[int]) -> None:
        """Buffers that are in no state dict, such as rotary tables, are computed."""
        for path, module in self.catalog.modules.items():
            for attribute, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if buffer.is_meta and id(buffer) not in planned:
                    if not is_pretrained(self.catalog.modules[""]):
                        raise ValueError(
                            f"{join(path, attribute)!r} is on the meta device, and checkpoints "
                            "hold no buffer that is not persistent. Compute it before loading."
                        )
                    self.plan.initialized.append([Place(path, path, attribute)])

    def _reader(self, name: str, place: Place, tensor: Tensor) -> TensorReader:
        source, module = self.sources[name], self.catalog.modules[place.path]
        transposed = self.catalog.is_linear(place) and is_transposed(module, place.attribute)
        oriented = source.per_expert or bool(self.quant and self.quant.oriented)
        # Other producers leave a stack's codes lying as the model has its values.
        flipped = source.flipped or (transposed and not oriented and tensor.ndim == 3)
        groups = [
            [self._with_scales(entry, place, tensor, flipped) for entry in group]
            for group in source.groups
        ]
        reader = TensorReader(groups, source.per_expert, (), transposed)
        if transposed and reader.parts[0].is_quantized and not (oriented or flipped):
            raise ValueError(
                f"{source.entries[0]} is quantized, and the model keeps it as [inputs, outputs]. "
                "The format does not say which way such codes lie."
            )
        reader.check(name, tensor.shape)
        reader.indices = local_indices(tensor)  # Only now, as a wrong config could make them huge.
        return reader

    def _with_scales(
        self, entry: Entry, place: Place, tensor: Tensor, flipped: bool
    ) -> ScaledEntry:
        stored, used = ScaledEntry(entry), {entry.name}
        if tensor.is_floating_point() and entry.dtype != tensor.dtype and holds_codes(entry):
            encoding = encoding_of(entry, names.aliases(self.catalog, place, entry), self.quant)
            assert self.quant is not None
            if self._ignores_inputs(encoding, place, tensor):
                encoding = encoding.weight_only()
            as_read, packing = flip(entry) if flipped else entry, encoding.format.code.packing
            slices = names.fused_heights(self.catalog, place, as_read, packing)
            stored, used = decode(entry, encoding, self.quant, self.entries, slices, flipped)
        elif tensor.is_floating_point() != entry.dtype.is_floating_point:
            raise ValueError(f"{entry} cannot be loaded into a tensor of {tensor.dtype}.")
        self.used |= used
        if self.catalog.is_linear(place) or place.attribute == "weight":
            self._refuse_unread_modifiers(entry, tensor)
        return stored

    def _ignores_inputs(self, encoding: Encoding, place: Place, tensor: Tensor) -> bool:
        """Whether it is of no matter how the producer quantized this layer's inputs."""
        if not (encoding.input_scale or encoding.input_refusal):
            return False
        if not self.catalog.is_linear(place):
            return True
        setting = self.settings.choose(tensor, encoding.setting)
        if setting is None or setting.input_format is None:
            return True
        return bool(encoding.input_refusal) and self.settings.covers(tensor)

    def _refuse_unread_modifiers(self, entry: Entry, tensor: Tensor) -> None:
        modifiers = {name for leaf in _MODIFIERS for name in spellings(entry.name, leaf)}
        for name in modifiers - self.used:
            if name in self.entries and not self._is_harmless(self.entries[name]):
                why = "the config does not say how"
                if tensor.itemsize == 1:
                    why = f"a model in {tensor.dtype} cannot hold it. Build it in bfloat16"
                raise ValueError(f"{name!r} modifies {entry}, and {why}.")

    def _is_harmless(self, entry: Entry) -> bool:
        is_zero = entry.name.endswith("zero_point") and not entry.read().float().any()
        return is_zero or entry.name in self.sources

    def _setting(
        self, name: str, place: Place, tensor: Tensor, reader: TensorReader
    ) -> Setting | None:
        stored, first = reader.encoding, reader.parts[0]
        under_fsdp = is_under_fsdp(self.catalog.modules[place.path])
        if under_fsdp and isinstance(local(tensor), FP8Weight):
            raise ValueError(f"{name!r} is converted and under FSDP. Load before fully_shard.")
        fits = isinstance(local(tensor), FP8Weight) or is_convertible(tensor)
        if not self.catalog.is_linear(place) or under_fsdp or not fits:
            if first.is_quantized:
                self.note("dequantizes these, which it cannot run quantized", name)
            return None
        if isinstance(first, PackedEntry) and not self.settings.covers(tensor):
            raise ValueError(
                f"{first.layout.describe(first.entry.name)} Give a recipe: with a scheme, such as "
                "'nvfp4_weight_only', the weights are dequantized and rounded again, and with "
                "{'*': None} they become plain weights."
            )
        if self.quant and not first.is_quantized and self.catalog.decide(tensor, [place]).selected:
            aliases = names.aliases(self.catalog, place, first.entry)
            if self.quant.quantizes(aliases):
                self.note("finds these unquantized, against the config", name)
        setting = self.settings.choose(tensor, stored.setting if stored else None)
        if setting is None:
            return None
        if reader.keeps_codes(setting):
            if reader.cuts_blocks(setting) or misfit(setting, reader.local_shape[-1]):
                size = setting.weight_format.block_size
                raise ValueError(
                    f"A shard of {name!r} cuts a block of {size} inputs that share a scale. "
                    "Shard at multiples of that, or give it another scheme."
                )
        elif reason := misfit(setting, reader.local_shape[-1]):
            self.note(f"leaves these unquantized, because {reason.why}", name)
            return None
        return setting


def _read_the_same(one: TensorReader, other: TensorReader) -> bool:
    """Some checkpoints hold a tied weight twice."""
    if [part.entry for part in one.parts] == [part.entry for part in other.parts]:
        return one.transposed == other.transposed
    is_quantized = one.parts[0].is_quantized or other.parts[0].is_quantized
    if is_quantized or len(one.parts) != len(other.parts):
        return False
    pairs = zip(one.parts, other.parts, strict=True)
    return all(torch.equal(a.entry.read(), b.entry.read()) for a, b in pairs)
