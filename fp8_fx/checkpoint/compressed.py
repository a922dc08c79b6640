"""Quantized weights as compressed-tensors stores them."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_fx.checkpoint.producers import (
    FORMAT_VERSION,
    OURS,
    group_encoding,
    tensor_arguments,
)
from fp8_fx.checkpoint.stored import PACKED, beside, compact, invert
from fp8_fx.formats.format import Quantized
from fp8_fx.formats.int8 import PLAIN_INT8, ROTATED_INT8
from fp8_fx.formats.schemes import Setting

# compressed-tensors rejects a status that it does not know, and shows this one in its error.
_ONLY_OURS = "needs fp8_fx.from_pretrained"


class Compressed:
    """Hands tensors to `write`, and collects the config that describes them."""

    def __init__(self, write: Callable[[str, Tensor], None]) -> None:
        self.write = write
        self.exact: dict[str, list[float]] = {}
        # Layers, by what other readers do with them, and by what they would do wrong.
        self.notes: dict[str, list[str]] = defaultdict(list)
        self.misread: dict[str, list[str]] = defaultdict(list)
        self._targets: dict[tuple[str, Setting], list[str]] = defaultdict(list)

    def add(
        self,
        layer: str,
        matrices: Iterable[tuple[str, Quantized]],
        setting: Setting,
        targets: Sequence[str],
    ) -> None:
        """`matrices` are the parts of one weight, with the names to store them under."""
        parts = {}
        # The scales' layout depends on all parts. The codes need not stay in memory for that.
        for name, part in matrices:
            self.write(name + (PACKED if part.format.code.packing > 1 else ""), part.codes)
            parts[name] = compact(part)._replace(codes=part.codes.to("meta"))
        group = _group(list(parts.values()), setting)
        self._targets[json.dumps(group), setting] += targets
        encoding = group_encoding(group)
        if encoding.format == ROTATED_INT8:
            self.notes["refuse these rotated layers, and read them with rotate off"].append(layer)
        if encoding.setting.scheme != setting.scheme:
            self.notes["run these weight-only, as NVFP4 without calibration"].append(layer)
        for name, part in parts.items():
            scale = part.scale
            if not encoding.per_row and _is_uniform(scale):
                scale = scale[..., 0, :]
            elif not encoding.per_row:
                self.misread["expect one global scale in each of these"].append(layer)
            block_scales = (part.by_row() if encoding.block_shape[0] == 1 else part).block_scales
            for aliases, tensor, inverted in (
                (encoding.scale, scale, encoding.inverted),
                (encoding.block_scales, block_scales, False),
                (encoding.input_scale, part.input_scale, encoding.inverted),
            ):
                if aliases and tensor is not None:
                    key = beside(name, aliases[0])
                    self.write(key, invert(tensor.cpu()) if inverted else tensor)
                    if inverted:  # Inverting twice does not always give the same bits.
                        self.exact[key] = tensor.flatten().tolist()

    def config(self, ignored: Sequence[str], only_ours: bool) -> dict[str, Any] | None:
        if not self._targets:
            return None
        groups, settings = {}, {}
        for index, ((group, setting), targets) in enumerate(self._targets.items()):
            groups[f"group_{index}"] = {
                "targets": list(dict.fromkeys(targets)),
                **json.loads(group),
            }
            settings[f"group_{index}"] = setting.as_dict()
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": _ONLY_OURS if only_ours else "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": list(dict.fromkeys(ignored)),
            OURS: {"format_version": FORMAT_VERSION, "settings": settings},
        }


def _is_uniform(scale: Tensor) -> bool:
    return torch.equal(scale.amin(-2), scale.amax(-2))


def _group(parts: Sequence[Quantized], setting: Setting) -> dict[str, Any]:
    format, static = setting.weight_format, parts[0].input_scale is not None
    if format == ROTATED_INT8 and format.rotation(parts[0].shape[-1]) == 1:
        format = PLAIN_INT8
    weights = tensor_arguments(format) | {"dynamic": False}
    if format.block_rows > 1 and any(x.shape[-2] > 1 and x.is_by_row for x in parts):
        weights["block_structure"] = [1, format.block_size]
    if weights["strategy"] == "tensor" and not all(_is_uniform(each.scale) for each in parts):
        weights["strategy"] = "channel"
    inputs: dict[str, Any] | None = None
    # The file cannot say that the global scale over an input's block scales is dynamic.
    scaled_twice = format.per_tensor and format.block_size
    if setting.input_format and (static or not scaled_twice):
        dynamic = "local" if scaled_twice else not static
        inputs = tensor_arguments(format, is_input=True) | {"dynamic": dynamic}
    name = f"{weights['type']}-quantized" if inputs else "naive-quantized"
    if format.is_microscaled:
        packed = "-pack" if format.code.packing > 1 else ""
        name = f"{'nv' if format.per_tensor else 'mx'}fp{weights['num_bits']}{packed}-quantized"
    return {"format": name, "weights": weights, "input_activations": inputs}
