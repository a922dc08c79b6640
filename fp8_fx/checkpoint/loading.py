"""Fill a model from a checkpoint, one tensor at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint import names, pairing, single_file
from fp8_fx.checkpoint.files import Entry, open_checkpoint
from fp8_fx.checkpoint.planning import LoadPlan, Step, plan_load
from fp8_fx.checkpoint.policy import Policy
from fp8_fx.checkpoint.producers import OURS, QuantConfig, read_config
from fp8_fx.compat.sharding import is_sharded, local, sharded_like
from fp8_fx.formats.format import Quantized
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place
from fp8_fx.model.records import forget
from fp8_fx.warning import warn
from fp8_fx.weights.convert import add_bias, install
from fp8_fx.weights.packing import write
from fp8_fx.weights.tensor import FP8Weight

DeviceOf = Callable[[Place], torch.device]


def load(model: nn.Module, path: Path) -> None:
    with open_checkpoint(path) as (entries, metadata):
        if path.is_dir():
            pairing.check(path, metadata)
        if path.suffix == ".safetensors" and OURS not in metadata:
            entries, quant = single_file.read(model, entries, metadata, path.parent)
        else:
            quant = read_config(path if path.is_dir() else path.parent, metadata)
        run(plan(model, entries, quant))


def plan(
    model: nn.Module,
    entries: Mapping[str, Entry],
    quant: QuantConfig | None,
    weight_only: bool = False,
    dummy: bool = False,
) -> LoadPlan:
    """Raise every error and warning of a load. The model does not change yet."""
    catalog = Catalog({"": model})
    policy = Policy(catalog, quant is not None, weight_only)
    try:
        planned = plan_load(catalog, entries, quant, policy, dummy)
    except ValueError as error:
        _first_fault_of_any_rank(model, str(error))
        raise
    if fault := _first_fault_of_any_rank(model, None):
        raise ValueError(f"On another rank: {fault}")
    for note, which in planned.notes.items():
        warn(f"fp8_fx {note}: {names.listed(which)}.")
    return planned


def run(planned: LoadPlan, device_of: DeviceOf | None = None) -> None:
    """`device_of` places the tensors that are on the meta device."""
    writer = _Writer(planned.catalog, device_of)
    # Inference tensors could not be saved for backward or loaded into again.
    with torch.inference_mode(False), torch.no_grad():
        writer.prepare(planned)
        # A tensor is in memory twice while it is copied, so the largest come while there is room.
        for step in sorted(planned.steps, key=lambda step: -math.prod(step.weight.local_shape)):
            if step.setting:
                writer.write_quantized(step, step.setting)
            else:
                writer.write_plain(step)
    _finish(planned.catalog.modules[""], planned.policy)


def prepare(planned: LoadPlan) -> None:
    """Do the part of a load that reads nothing from the checkpoint."""
    with torch.no_grad():
        _Writer(planned.catalog, None).prepare(planned)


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

    def __init__(self, catalog: Catalog, device_of: DeviceOf | None) -> None:
        default = torch.get_default_device()
        default = torch.device("cpu") if default.type == "meta" else default
        self.catalog, self.device_of = catalog, device_of or (lambda place: default)

    def prepare(self, planned: LoadPlan) -> None:
        model: Any = self.catalog.modules[""]
        for places in planned.initialized:
            self._replace(places).zero_()
        if planned.initialized:
            model.initialize_weights()  # On meta tensors, the rest of its work costs nothing.
        for place in planned.new_biases:
            module: Any = self.catalog.modules[place.path]
            weight, device = module.weight, self._device(place._replace(attribute="weight"))
            add_bias(module, torch.zeros(len(weight), dtype=weight.dtype, device=device))

    def write_plain(self, step: Step) -> None:
        shard = local(self.catalog.tensor_at(step.places[0]))
        if step.separates or shard.is_meta or isinstance(shard, FP8Weight):
            shard = self._replace(step.places)
        with torch.inference_mode(shard.is_inference()), torch.no_grad():
            step.weight.read_values(shard)

    def write_quantized(self, step: Step, setting: Setting) -> None:
        old, weight = self.catalog.tensor_at(step.places[0]), step.weight
        held = local(old)
        quantized = weight.read_quantized(setting, old.dtype, self._device(step.places[0]))
        alike = isinstance(held, FP8Weight) and held.setting == setting
        if alike and not weight.encoding:  # As with `load_state_dict`.
            quantized = quantized._replace(input_scale=held.input_scale)
        if alike and not step.separates and not old.is_meta and _fits(held.quantized, quantized):
            write(held.quantized, quantized)
            if quantized.input_scale is not None:
                held.set_input_scale(quantized.input_scale)
        else:
            install(self.catalog, step.places, quantized, setting, old.dtype)

    def _device(self, place: Place) -> torch.device:
        tensor: Any = self.catalog.tensor_at(place)
        if not tensor.is_meta:
            return tensor.device
        if is_sharded(tensor):
            return torch.device(tensor.device_mesh.device_type)
        return self.device_of(place)

    def _replace(self, places: Sequence[Place]) -> Tensor:
        """Give `places` a new unwritten tensor, and return this rank's part."""
        old = self.catalog.tensor_at(places[0])
        shard = torch.empty(local(old).shape, dtype=old.dtype, device=self._device(places[0]))
        new = sharded_like(old, shard)
        if isinstance(old, nn.Parameter):
            new = nn.Parameter(new, old.requires_grad)
        for place in places:
            setattr(self.catalog.modules[place.path], place.attribute, new)
        return local(new)


def _fits(old: Quantized, new: Quantized) -> bool:
    same_kind = (old.input_scale is None) == (new.input_scale is None)
    return same_kind and (old.is_by_row or not new.is_by_row)
