"""Write a plan's tensors into the model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint import extras, huggingface
from fp8_fx.checkpoint.load.planning import LoadPlan, Step
from fp8_fx.compat.sharding import is_sharded, local, meshes_of, sharded_like
from fp8_fx.formats.format import Quantized
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place
from fp8_fx.weights.convert import add_bias, install
from fp8_fx.weights.packing import write
from fp8_fx.weights.tensor import FP8Weight

DeviceOf = Callable[[Place], torch.device]


class Filler:
    """Writes in place wherever it can, so that CUDA graphs keep their addresses."""

    def __init__(self, catalog: Catalog, device_of: DeviceOf | None) -> None:
        default = torch.get_default_device()
        default = torch.device("cpu") if default.type == "meta" else default
        self.catalog, self.device_of = catalog, device_of or (lambda place: default)

    def prepare(self, planned: LoadPlan) -> None:
        """Do the part of a load that reads nothing from the checkpoint."""
        model: Any = self.catalog.modules[""]
        huggingface.remember_prefixes(model, planned.stored_names)
        extras.remember_cache_scales(model, planned.extras)
        for places in planned.initialized:
            self._replace(places).zero_()
        if planned.initialized:
            model.initialize_weights()  # On meta tensors, the rest of its work costs nothing.
        for place in planned.new_biases:
            weight_place = place._replace(attribute="weight")
            weight, device = self.catalog.tensor_at(weight_place), self._device(weight_place)
            zeros = torch.zeros(len(weight), dtype=weight.dtype, device=device)
            add_bias(self.catalog.modules[place.path], zeros)

    def write_plain(self, step: Step) -> None:
        shard = local(self.catalog.tensor_at(step.places[0]))
        if step.separates or shard.is_meta or isinstance(shard, FP8Weight):
            shard = self._replace(step.places)
        with torch.inference_mode(shard.is_inference()), torch.no_grad():
            step.reader.read_values(shard)

    def write_quantized(self, step: Step, setting: Setting) -> None:
        old, reader = self.catalog.tensor_at(step.places[0]), step.reader
        held = local(old)
        quantized = reader.read_quantized(setting, old.dtype, self._device(step.places[0]))
        alike = isinstance(held, FP8Weight) and held.setting == setting
        if alike and not reader.encoding:  # As with `load_state_dict`.
            quantized = quantized._replace(input_scale=held.input_scale)
        if alike and not step.separates and not old.is_meta and _fits(held.quantized, quantized):
            write(held.quantized, quantized)
            if quantized.input_scale is not None:
                held.set_input_scale(quantized.input_scale)
        else:
            install(self.catalog, step.places, quantized, setting, old.dtype)

    def _device(self, place: Place) -> torch.device:
        tensor = self.catalog.tensor_at(place)
        if not tensor.is_meta:
            return tensor.device
        if is_sharded(tensor):
            return torch.device(meshes_of([tensor])[0].device_type)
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
    old_count, new_count = (0 if x.input_scale is None else len(x.input_scale) for x in (old, new))
    return old_count == new_count and old.can_take(new)
