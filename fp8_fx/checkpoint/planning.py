"""Decide what becomes of each tensor, and find every fault, before the model changes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.checkpoint import huggingface, names
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.policy import Policy
from fp8_fx.checkpoint.producers import QuantConfig
from fp8_fx.checkpoint.stored import PACKED, Stored, flip, spellings, with_scales
from fp8_fx.checkpoint.weight import Weight
from fp8_fx.compat.sharding import is_sharded, is_under_fsdp, local, local_indices
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place, is_linear, is_transposed, join
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.weights.convert import ADDED_BIAS, is_convertible
from fp8_fx.weights.packing import misfit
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
    weight: Weight
    setting: Setting | None
    separates: bool  # Others hold the same tensor now, and get different values.


@dataclass
class LoadPlan:
    catalog: Catalog
    policy: Policy
    steps: list[Step] = field(default_factory=list)
    initialized: list[list[Place]] = field(default_factory=list)  # by the model itself
    new_biases: list[Place] = field(default_factory=list)
    # Names of tensors, by the warning about them.
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def plan_load(
    catalog: Catalog,
    entries: Mapping[str, Entry],
    quant: QuantConfig | None,
    policy: Policy,
    dummy: bool,
) -> LoadPlan:
    """With `dummy`, the model initializes whatever `entries` lack."""
    model, places = catalog.modules[""], names.places_of(catalog)
    entries = quant.adapt(entries) if quant else entries
    absent = {
        join(path, "bias"): Place(path, path, "bias")
        for path, module in catalog.modules.items()
        if is_linear(module) and module.bias is None
    }
    sources, used = names.find_sources(model, places | absent, entries)
    for name, followed in huggingface.tied_names(model).items():
        if name in places and followed in sources:
            sources.setdefault(name, sources[followed])
    planner = _Planner(
        catalog, entries, quant, policy, dummy, sources, used, LoadPlan(catalog, policy)
    )

    sharers: dict[int, dict[str, Place]] = defaultdict(dict)
    for name, place in places.items():
        sharers[id(catalog.tensor_at(place))][name] = place
    missing = [name for each in sharers.values() for name in planner.plan_tensor(each)]
    if missing:
        raise ValueError(f"The checkpoint lacks {names.listed(missing)}.")
    for name, place in absent.items():
        if name in sources:
            planner.plan_new_bias(name, place)
    planner.plan_buffers(set(sharers))
    if unused := sorted(entries.keys() - planner.used):
        for name in unused:
            layer, _, leaf = name.rpartition(".")
            weights = {join(layer, "weight"), join(layer, "weight" + PACKED)} & planner.used
            if weights and _UNKNOWN_SCALE.fullmatch(leaf):
                raise ValueError(f"{name!r} is a scale of {min(weights)!r} that fp8_fx cannot use.")
        planner.plan.notes["does not use these tensors of the checkpoint"] = unused
    return planner.plan


@dataclass
class _Planner:
    catalog: Catalog
    entries: Mapping[str, Entry]
    quant: QuantConfig | None
    policy: Policy
    dummy: bool
    sources: dict[str, names.Source]  # by the model's name for a tensor
    used: set[str]  # the names of the entries that the plan reads
    plan: LoadPlan

    def plan_tensor(self, places: Mapping[str, Place]) -> list[str]:
        """Plan for one tensor, under all its names. Return them if the checkpoint has none."""
        first = next(iter(places.values()))
        module, tensor = self.catalog.modules[first.path], self.catalog.tensor_at(first)
        if tensor.is_meta and hasattr(module, "_hf_hook"):
            raise ValueError(f"{first.layer!r} is offloaded. Load before adding offload hooks.")
        if any(each.is_partial() for each in getattr(tensor, "placements", ())):
            raise ValueError(f"{first.layer!r} is a sum over ranks, which no checkpoint divides.")
        found = {
            name: self._weight(name, place, tensor)
            for name, place in places.items()
            if name in self.sources
        }
        if not found:
            return self._plan_without_source(places, tensor)
        default = next(iter(found.values()))
        steps: list[Step] = []
        for name, place in places.items():
            weight = found.get(name, default)
            weight = default if _same(weight, default) else weight
            setting = self._setting(name, place, tensor, weight)
            alike = (each for each in steps if each.weight is weight and each.setting == setting)
            if step := next(alike, None):
                step.places.append(place)
                continue
            if weight is not default and not weight.encoding:
                self.plan.notes["unties these, because the checkpoint's values differ"].append(name)
            steps.append(Step([place], weight, setting, separates=bool(steps)))
        self.plan.steps += steps
        return []

    def _plan_without_source(self, places: Mapping[str, Place], tensor: Tensor) -> list[str]:
        name, place = next(iter(places.items()))
        module = self.catalog.modules[place.path]
        if place.attribute == "bias" and getattr(module, ADDED_BIAS, False):
            # Calibration made it for the old weight.
            zeros = Entry(name, tensor.dtype, tuple(tensor.shape), lambda: torch.zeros_like(tensor))
            weight = Weight([[Stored(zeros)]], False, local_indices(tensor), False)
            self.plan.steps.append(Step([place], weight, None, False))
        elif self.dummy or all(
            huggingface.may_lack(self.catalog.modules[""], each) for each in places
        ):
            if tensor.is_meta:
                self.plan.initialized.append(list(places.values()))
            if not self.dummy:
                self.plan.notes["keeps the model's own values where the checkpoint has none"] += (
                    places
                )
        else:
            return [name]
        return []

    def plan_new_bias(self, name: str, place: Place) -> None:
        weight = self.catalog.tensor_at(place._replace(attribute="weight"))
        if is_sharded(weight):
            raise ValueError(f"The checkpoint has {name!r}. Add that bias before sharding.")
        bias = torch.empty(weight.shape[0], dtype=weight.dtype, device="meta")
        self.plan.new_biases.append(place)
        self.plan.steps.append(Step([place], self._weight(name, place, bias), None, False))
        if not (self.quant and self.quant.ours):
            self.plan.notes["adds these biases, which the model did not have"].append(name)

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

    def _weight(self, name: str, place: Place, tensor: Tensor) -> Weight:
        source, module = self.sources[name], self.catalog.modules[place.path]
        transposed = self.catalog.is_linear(place) and is_transposed(module, place.attribute)
        oriented = source.per_expert or bool(self.quant and self.quant.oriented)
        # Other producers leave a stack's codes lying as the model has its values.
        flipped = source.flipped or (transposed and not oriented and tensor.ndim == 3)
        groups = [[self._stored(x, place, tensor, flipped) for x in each] for each in source.groups]
        weight = Weight(groups, source.per_expert, (), transposed)
        if transposed and weight.encoding and not (oriented or flipped):
            raise ValueError(
                f"{source.entries[0]} is quantized, and the model keeps it as [inputs, outputs]. "
                "The format does not say which way such codes lie."
            )
        weight.check(name, tensor.shape)
        weight.indices = local_indices(tensor)  # Only now, as a wrong config could make them huge.
        return weight

    def _stored(self, entry: Entry, place: Place, tensor: Tensor, flipped: bool) -> Stored:
        stored = Stored(entry)
        if tensor.is_floating_point() and entry.dtype != tensor.dtype and entry.dtype.itemsize == 1:
            aliases = names.aliases(self.catalog, place, entry)
            encoding = self.quant and self.quant.encoding(aliases)
            if not (self.quant and encoding):
                raise ValueError(f"{entry} is quantized, and no quantization config covers it.")
            entry = flip(entry) if flipped else entry
            slices = names.fused_heights(self.catalog, place, entry, encoding.format.code.packing)
            stored = with_scales(entry, encoding, self.quant, self.entries, slices, flipped)
        elif tensor.is_floating_point() != entry.dtype.is_floating_point:
            raise ValueError(f"{entry} cannot be loaded into a tensor of {tensor.dtype}.")
        self.used |= {entry.name, *(each.name for each in stored.scales.values())}
        if self.catalog.is_linear(place) or place.attribute == "weight":
            for name in {x for each in _MODIFIERS for x in spellings(entry.name, each)} - self.used:
                if name in self.entries and not self._is_harmless(self.entries[name]):
                    why = "the config does not say how"
                    if tensor.itemsize == 1:
                        why = f"a model in {tensor.dtype} cannot hold it. Build it in bfloat16"
                    raise ValueError(f"{name!r} modifies {entry}, and {why}.")
        return stored

    def _is_harmless(self, entry: Entry) -> bool:
        is_zero = entry.name.endswith("zero_point") and not entry.read().float().any()
        return is_zero or entry.name in self.sources

    def _setting(self, name: str, place: Place, tensor: Tensor, weight: Weight) -> Setting | None:
        stored = weight.encoding
        under_fsdp = is_under_fsdp(self.catalog.modules[place.path])
        fits = isinstance(local(tensor), FP8Weight) or is_convertible(tensor)
        if not self.catalog.is_linear(place) or under_fsdp or not fits:
            if stored:
                self.plan.notes["dequantizes these, which it cannot run quantized"].append(name)
            return None
        if self.quant and not stored and self.catalog.decide(tensor, [place]).selected:
            aliases = names.aliases(self.catalog, place, weight.parts[0].entry)
            if self.quant.quantizes(aliases):
                self.plan.notes["finds these unquantized, against the config"].append(name)
        setting = self.policy.setting(place, tensor, stored.setting if stored else None)
        if setting is None:
            return None
        if weight.keeps_codes(setting):
            if weight.cuts_blocks(setting) or misfit(setting, weight.local_shape[-1]):
                size = setting.weight_format.block_size
                raise ValueError(
                    f"A shard of {name!r} cuts a block of {size} inputs that share a scale. "
                    "Shard at multiples of that, or give it another scheme."
                )
            if weight.per_expert and weight.is_static(setting):
                scales = weight.input_scales
                if scales.min() != scales.max():
                    self.plan.notes["gives all experts the largest of their input scales"].append(
                        name
                    )
        elif reason := misfit(setting, weight.local_shape[-1]):
            self.plan.notes[f"leaves these unquantized, because {reason.why}"].append(name)
            return None
        return setting


def _same(one: Weight, other: Weight) -> bool:
    """Some checkpoints hold a tied weight twice."""
    if [part.entry for part in one.parts] == [part.entry for part in other.parts]:
        return one.transposed == other.transposed
    if one.encoding or other.encoding or len(one.parts) != len(other.parts):
        return False
    pairs = zip(one.parts, other.parts, strict=True)
    return all(torch.equal(a.entry.read(), b.entry.read()) for a, b in pairs)
