"""Spread a model over devices as a `device_map` says, going by its quantized size."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fp8_fx.checkpoint.load.planning import LoadPlan
from fp8_fx.compat import hosts
from fp8_fx.model.catalog import Place, join
from fp8_fx.model.defaults import is_diffusers, is_pretrained
from fp8_fx.weights.packing import allocate

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
Device = torch.device | str | int
DeviceMap = Mapping[str, Device]
MaxMemory = dict[int | str, int | str] | None


def resolve(plan: LoadPlan, device_map: Device | DeviceMap, max_memory: MaxMemory) -> DeviceMap:
    """A device for each module, by name."""
    if isinstance(device_map, str) and device_map in _STRATEGIES:
        device_map = _infer(plan, device_map, max_memory)
    elif not isinstance(device_map, Mapping):
        device_map = {"": device_map}
    refuse_disk(device_map)
    for device in device_map.values():
        if _device(device).type == "meta":
            raise ValueError("The meta device holds no weights. To read none, pass dummy=True.")
    for step in plan.steps:
        device_of(device_map, step.places[0])
    return device_map


def refuse_disk(device_map: object) -> None:
    if isinstance(device_map, Mapping) and "disk" in device_map.values():
        raise ValueError(
            "The device_map sends modules to disk, where quantized weights cannot be offloaded. "
            "Allow more memory for 'cpu' in max_memory, or use a four-bit scheme."
        )


def device_of(device_map: DeviceMap, place: Place) -> torch.device:
    name = whole = join(place.path, place.attribute)
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    if name not in device_map:
        raise ValueError(f"The device_map gives no device for {whole!r}.")
    return _device(device_map[name])


def dispatch(model: nn.Module, device_map: DeviceMap) -> None:
    """Add the hooks that move activations, and weights that wait on the CPU."""
    devices = set(map(_device, device_map.values()))
    if len(devices) == 1:
        model.to(devices.pop())  # For the buffers that were never on the meta device.
        return
    import accelerate

    unmoved = []
    if is_pretrained(model):
        unmoved = hosts.transformers_unmoved_arguments(model)
    elif is_diffusers(model):
        unmoved = hosts.diffusers_unmoved_arguments(model)
    accelerate.dispatch_model(model, dict(device_map), skip_keys=unmoved or None)


def _device(name: Device) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise ValueError(
            f"{name!r} is neither a device nor one of {_STRATEGIES}: {error}"
        ) from None


def _infer(plan: LoadPlan, strategy: str, max_memory: MaxMemory) -> DeviceMap:
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    model: Any = plan.catalog.modules[""]
    whole = {"no_split_module_classes": hosts.unsplittable_classes(model)}
    with _at_final_size(plan):
        if strategy != "sequential":
            low_zero = strategy == "balanced_low_0"
            max_memory = get_balanced_memory(model, max_memory, low_zero=low_zero, **whole)
        return infer_auto_device_map(model, max_memory, **whole)


@contextlib.contextmanager
def _at_final_size(plan: LoadPlan) -> Iterator[None]:
    """accelerate counts elements, so each weight to be quantized briefly becomes its bytes."""
    originals = {}
    try:
        for step in plan.steps:
            if step.setting:
                size = allocate(step.reader.local_shape, step.setting.weight_format, "meta").nbytes
                stand_in = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), False)
                for place in step.places:
                    originals[place] = plan.catalog.tensor_at(place)
                    setattr(plan.catalog.modules[place.path], place.attribute, stand_in)
        yield
    finally:
        for place, tensor in originals.items():
            setattr(plan.catalog.modules[place.path], place.attribute, tensor)
