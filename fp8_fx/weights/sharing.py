"""Siblings that a server fuses share their per-tensor scale, because it keeps only one."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from fp8_fx.compat.sharding import local
from fp8_fx.formats.format import Format
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place
from fp8_fx.model.siblings import fused_groups
from fp8_fx.weights.packing import tensor_scale
from fp8_fx.weights.tensor import FP8Weight


def values_of(weight: Tensor) -> Tensor:
    """This rank's part, dequantized if it is converted."""
    held = local(weight)
    return held.dequantize() if isinstance(held, FP8Weight) else held


def sharing_groups(catalog: Catalog, settings: Mapping[Place, Setting]) -> list[list[Place]]:
    """Of the weights that are about to be quantized, those that share a scale."""
    by_format: dict[Format, dict[str, Place]] = defaultdict(dict)
    for place, setting in settings.items():
        if setting.weight_format.per_tensor and catalog.tensor_at(place).ndim == 2:
            by_format[setting.weight_format][place.layer] = place
    return [
        [places[layer] for layer in group]
        for places in by_format.values()
        for group in fused_groups(places)
    ]


def shared_scales(catalog: Catalog, settings: Mapping[Place, Setting]) -> dict[Place, Tensor]:
    """The scale of each weight that shares one."""
    scales: dict[Place, Tensor] = {}
    for group in sharing_groups(catalog, settings):
        matrices = (values_of(catalog.tensor_at(place)) for place in group)
        scales |= dict.fromkeys(group, tensor_scale(matrices, settings[group[0]].weight_format))
    return scales
