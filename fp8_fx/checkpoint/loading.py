"""Fill a model from a checkpoint, one tensor at a time."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint import names
from fp8_fx.checkpoint.files import Entry, open_checkpoint
from fp8_fx.checkpoint.planning import Step, plan_load
from fp8_fx.checkpoint.policy import Policy
from fp8_fx.checkpoint.producers import QuantConfig, read_config
from fp8_fx.checkpoint.stored import compact
from fp8_fx.compat.dynamo import uncompiled
from fp8_fx.compat.sharding import is_sharded, local, sharded_like
from fp8_fx.formats.format import Quantized
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place
from fp8_fx.model.records import forget
from fp8_fx.weights.convert import add_bias, install
from fp8_fx.weights.packing import write
from fp8_fx.weights.tensor import FP8Weight

Model = TypeVar("Model", bound=nn.Module)


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Load a safetensors file or a folder into `model`, quantizing it if it is not yet.

    It follows the recipe from `configure`. All ranks of a sharded model must call it.
    """
    path = Path(path).expanduser()
    with open_checkpoint(path) as (entries, metadata):
        fill(model, entries, read_config(path if path.is_dir() else path.parent, metadata))
    return model


def fill(
    model: nn.Module,
    entries: Mapping[str, Entry],
    quant: QuantConfig | None,
    weight_only: bool = False,
    dummy: bool = False,
    device: torch.device | str | None = None,
) -> None:
    """`device` is for tensors that are on the meta device."""
    catalog = Catalog({"": uncompiled(model)})
    model, policy = catalog.modules[""], Policy(catalog, quant is not None, weight_only)
    try:
        plan = plan_load(catalog, entries, quant, policy, dummy)
    except ValueError as error:
        _first_fault_of_any_rank(model, str(error))
        raise
    if fault := _first_fault_of_any_rank(model, None):
        raise ValueError(f"On another rank: {fault}")
    for note, which in plan.notes.items():
        warnings.warn(f"fp8_fx {note}: {names.listed(which)}.", stacklevel=3)

    writer = _Writer(catalog, torch.device(device or torch.get_default_device()))
    # Inference tensors could not be saved for backward or loaded into again.
    with torch.inference_mode(False), torch.no_grad():
        if plan.initialized:
            writer.initialize(plan.initialized)
        for place in plan.new_biases:
            writer.add_bias(place)
        # A tensor is in memory twice while it is copied, so the largest come while there is room.
        for step in sorted(plan.steps, key=lambda step: -math.prod(step.weight.local_shape)):
            if step.setting:
                writer.write_quantized(step, step.setting)
            else:
                writer.write_plain(step)
    _finish(model, policy)


def _finish(model: nn.Module, policy: Policy) -> None:
    """The last step of every load. It is safe to repeat."""
    policy.describe()
    forget(model)
    for module in reversed(list(model.modules())):
        if callable(hook := getattr(module, "post_load_weights", None)):
            hook()


def _first_fault_of_any_rank(model: nn.Module, fault: str | None) -> str | None:
    """A fault in one rank's slice must stop all, or the others would wait for it later."""
    sharded: list[Any] = [each for each in model.parameters() if is_sharded(each)]
    for mesh in dict.fromkeys(each.device_mesh for each in sharded):
        for group in mesh.get_all_groups():
            faults: list[str | None] = [None] * group.size()
            torch.distributed.all_gather_object(faults, fault, group)
            fault = next(filter(None, faults), None)
    return fault


class _Writer:
    """Writes in place wherever it can, so that CUDA graphs keep their addresses."""

    def __init__(self, catalog: Catalog, device: torch.device) -> None:
        self.catalog = catalog
        self.device = torch.device("cpu") if device.type == "meta" else device

    def initialize(self, tensors: Sequence[Sequence[Place]]) -> None:
        """Let transformers compute them. On meta tensors, the rest of its work costs nothing."""
        for places in tensors:
            self._replace(places).zero_()
        model: Any = self.catalog.modules[""]
        model.initialize_weights()

    def add_bias(self, place: Place) -> None:
        module: Any = self.catalog.modules[place.path]
        weight = module.weight
        zeros = torch.zeros(len(weight), dtype=weight.dtype, device=self._device_of(weight))
        add_bias(module, zeros)

    def write_plain(self, step: Step) -> None:
        shard = local(self.catalog.tensor_at(step.places[0]))
        if step.separates or shard.is_meta or isinstance(shard, FP8Weight):
            shard = self._replace(step.places)
        with torch.inference_mode(shard.is_inference()), torch.no_grad():
            step.weight.read_values(shard)

    def write_quantized(self, step: Step, setting: Setting) -> None:
        old, weight = self.catalog.tensor_at(step.places[0]), step.weight
        held = local(old)
        quantized = compact(weight.read_packed(setting, old.dtype, self._device_of(old)))
        alike = isinstance(held, FP8Weight) and held.setting == setting
        if weight.is_static(setting):
            scale = weight.input_scales().amax().view(1)
            quantized = quantized._replace(input_scale=scale.to(quantized.scale.device))
        elif alike and not weight.encoding:  # As with `load_state_dict`.
            quantized = quantized._replace(input_scale=held.input_scale)
        if alike and not step.separates and not old.is_meta and _fits(held.quantized, quantized):
            write(held.quantized, quantized)
            if quantized.input_scale is not None:
                held.set_input_scale(quantized.input_scale)
        else:
            install(self.catalog, step.places, quantized, setting, old.dtype)

    def _device_of(self, tensor: Any) -> torch.device:
        if not tensor.is_meta:
            return tensor.device
        return torch.device(tensor.device_mesh.device_type) if is_sharded(tensor) else self.device

    def _replace(self, places: Sequence[Place]) -> Tensor:
        """Give `places` a new unwritten tensor, and return this rank's part."""
        old = self.catalog.tensor_at(places[0])
        shard = torch.empty(local(old).shape, dtype=old.dtype, device=self._device_of(old))
        new = sharded_like(old, shard)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        for place in places:
            setattr(self.catalog.modules[place.path], place.attribute, new)
        return local(new)


def _fits(old: Quantized, new: Quantized) -> bool:
    same_kind = (old.input_scale is None) == (new.input_scale is None)
    return same_kind and (old.is_by_row or not new.is_by_row)
