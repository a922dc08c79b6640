"""Spread a model over devices as a `device_map` says, going by its quantized size."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from fp8_fx.checkpoint.planning import LoadPlan
from fp8_fx.model.catalog import Place, join
from fp8_fx.weights.packing import allocate

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
DeviceMap = Mapping[str, Any]


def resolve(plan: LoadPlan, device_map: Any, max_memory: Any) -> DeviceMap:
    """A device for each module, by name."""
    if device_map in _STRATEGIES:
        device_map = _infer(plan, device_map, max_memory)
    elif not isinstance(device_map, Mapping):
        device_map = {"": device_map}
    refuse_disk(device_map)
    for each in device_map.values():
        if _device(each).type == "meta":
            raise ValueError("The meta device holds no weights. To read none, pass dummy=True.")
    for step in plan.steps:
        device_of(device_map, step.places[0])
    return device_map


def refuse_disk(device_map: Any) -> None:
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


def dispatch(model: Any, device_map: DeviceMap) -> None:
    """Add the hooks that move activations, and weights that wait on the CPU."""
    devices = {_device(each) for each in device_map.values()}
    if len(devices) == 1:
        model.to(devices.pop())  # For the buffers that were never on the meta device.
        return
    import accelerate

    skipped = getattr(model, "_skip_keys_device_placement", getattr(model, "_skip_keys", None))
    accelerate.dispatch_model(model, dict(device_map), skip_keys=skipped and list(skipped))


def _device(name: Any) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise ValueError(
            f"{name!r} is neither a device nor one of {_STRATEGIES}: {error}"
        ) from None


def _infer(plan: LoadPlan, strategy: str, max_memory: Any) -> DeviceMap:
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    model: Any = plan.catalog.modules[""]
    whole = {"no_split_module_classes": list(model._no_split_modules or ())}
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
                size = allocate(step.weight.local_shape, step.setting.weight_format, "meta").nbytes
                stand_in = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), False)
                for place in step.places:
                    originals[place] = plan.catalog.tensor_at(place)
                    setattr(plan.catalog.modules[place.path], place.attribute, stand_in)
        yield
    finally:
        for place, tensor in originals.items():
            setattr(plan.catalog.modules[place.path], place.attribute, tensor)
