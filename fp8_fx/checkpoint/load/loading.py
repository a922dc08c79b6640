"""Fill a model from a checkpoint, one tensor at a time."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from fp8_fx.checkpoint import config_id
from fp8_fx.checkpoint.files import Entry, open_checkpoint
from fp8_fx.checkpoint.load import single_file
from fp8_fx.checkpoint.load.filler import DeviceOf, Filler
from fp8_fx.checkpoint.load.planning import LoadPlan, plan_load
from fp8_fx.checkpoint.load.settings import SettingChooser
from fp8_fx.checkpoint.producers import read_config
from fp8_fx.checkpoint.quant_config import OURS, QuantConfig
from fp8_fx.compat.hosts import unwrap_decompressed
from fp8_fx.compat.sharding import meshes_of
from fp8_fx.model.catalog import Catalog, listed
from fp8_fx.model.records import forget
from fp8_fx.warning import warn


def load(model: nn.Module, path: Path) -> None:
    with open_checkpoint(path) as (entries, metadata):
        if path.is_dir():
            config_id.check(path, metadata)
        if path.suffix == ".safetensors" and OURS not in metadata:
            entries, quant = single_file.read(model, entries, metadata, path.parent)
        else:
            quant = read_config(path if path.is_dir() else path.parent, metadata)
        model.apply(unwrap_decompressed)
        planned = plan(model, entries, quant)
        warn_of_unused(planned)
        run(planned)


def plan(
    model: nn.Module,
    entries: Mapping[str, Entry],
    quant: QuantConfig | None,
    weight_only: bool = False,
    dummy: bool = False,
) -> LoadPlan:
    """Raise every error and warning of a load. The model does not change yet."""
    catalog = Catalog({"": model})
    settings = SettingChooser(catalog, quant is not None, weight_only)
    try:
        planned = plan_load(catalog, entries, quant, settings, dummy)
    except ValueError as error:
        _first_fault_of_any_rank(model, str(error))
        raise
    if fault := _first_fault_of_any_rank(model, None):
        raise ValueError(f"On another rank: {fault}")
    for note, which in planned.notes.items():
        warn(f"fp8_fx {note}: {listed(which)}.")
    return planned


def warn_of_unused(planned: LoadPlan) -> None:
    if unused := planned.extras.entries:
        warn(f"fp8_fx does not use these tensors of the checkpoint: {listed(unused)}.")


def run(planned: LoadPlan, device_of: DeviceOf | None = None) -> None:
    """`device_of` places the tensors that are on the meta device."""
    filler = Filler(planned.catalog, device_of)
    # Inference tensors could not be saved for backward or loaded into again.
    with torch.inference_mode(False), torch.no_grad():
        filler.prepare(planned)
        # A tensor is in memory twice while it is copied, so the largest come while there is room.
        for step in sorted(planned.steps, key=lambda step: -math.prod(step.reader.local_shape)):
            if step.setting:
                filler.write_quantized(step, step.setting)
            else:
                filler.write_plain(step)
    _finish(planned.catalog.modules[""], planned.settings)


def _finish(model: nn.Module, settings: SettingChooser) -> None:
    """The last step of every load. It is safe to repeat."""
    settings.attach_result()
    forget(model)
    for module in reversed(list(model.modules())):
        if callable(hook := getattr(module, "post_load_weights", None)):
            hook()


def _first_fault_of_any_rank(model: nn.Module, fault: str | None) -> str | None:
    """A fault in one rank's slice must stop all, or the others would wait for it later."""
    for mesh in meshes_of(model.parameters()):
        for group in mesh.get_all_groups():
            faults: list[str | None] = [None] * group.size()
            torch.distributed.all_gather_object(faults, fault, group)
            fault = next(filter(None, faults), None)
    return fault
