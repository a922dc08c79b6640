"""Quantized weights as compressed-tensors stores them."""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_fx.checkpoint.producers import BLOCK, FORMAT_VERSION, OURS, group_encoding
from fp8_fx.checkpoint.stored import PACKED, beside, compact, invert
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels.problem import BLOCK_ROWS, Packed

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
_FP4 = _FP8 | {
    "num_bits": 4,
    "strategy": "tensor_group",
    "group_size": SCHEMES["nvfp4"].block,
    "scale_dtype": "torch.float8_e4m3fn",
}


class Compressed:
    """Collects tensors, and the config that describes them."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.exact: dict[str, list[float]] = {}
        self.notes: dict[str, list[str]] = defaultdict(list)  # layers, by the warning about them
        self._targets: dict[tuple[str, Setting], list[str]] = defaultdict(list)

    def add(
        self, layer: str, matrices: Mapping[str, Packed], setting: Setting, targets: Sequence[str]
    ) -> None:
        """`matrices` are the parts of one weight, by the names to store them under."""
        parts = {name: compact(each) for name, each in matrices.items()}
        group = _group(list(parts.values()), setting)
        self._targets[json.dumps(group), setting] += targets
        encoding = group_encoding(group)
        if encoding.setting.scheme != setting.scheme:
            self.notes["run these weight-only, as NVFP4 without calibration"].append(layer)
        for name, part in parts.items():
            self.tensors[name + (PACKED if encoding.inverted else "")] = part.codes
            scale = part.scale
            if not encoding.per_row and _is_uniform(scale):
                scale = scale[..., 0, :]
            elif not encoding.per_row:
                self.notes["cannot read these, which have several global scales"].append(layer)
            blocks = (part.by_row() if encoding.block_shape[0] == 1 else part).blocks
            for aliases, tensor, inverted in (
                (encoding.scale, scale, encoding.inverted),
                (encoding.blocks, blocks, False),
                (encoding.input_scale, part.input_scale, encoding.inverted),
            ):
                if aliases and tensor is not None:
                    key = beside(name, aliases[0])
                    self.tensors[key] = invert(tensor.cpu()) if inverted else tensor
                    if inverted:  # Inverting twice does not always give the same bits.
                        self.exact[key] = tensor.flatten().tolist()

    def config(self, ignored: Sequence[str]) -> dict[str, Any] | None:
        if not self._targets:
            return None
        groups, settings = {}, {}
        for index, ((group, setting), targets) in enumerate(self._targets.items()):
            groups[f"group_{index}"] = {
                "targets": list(dict.fromkeys(targets)),
                **json.loads(group),
            }
            settings[f"group_{index}"] = dataclasses.asdict(setting)
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": list(dict.fromkeys(ignored)),
            OURS: {"format_version": FORMAT_VERSION, "settings": settings},
        }


def any_expert(layer: str) -> str:
    """The target for one expert's layer and those of its siblings."""
    before, after = re.split(r"\.\d+(?=(?:\.[^.\d][^.]*)*$)", layer)
    return rf"re:{re.escape(before)}\.\d+{re.escape(after)}$"


def _is_uniform(scale: Tensor) -> bool:
    return torch.equal(scale.amin(-2), scale.amax(-2))


def _group(parts: Sequence[Packed], setting: Setting) -> dict[str, Any]:
    scheme, static = SCHEMES[setting.scheme], parts[0].input_scale is not None
    inputs: dict[str, Any] | None
    if scheme.bits == 4:
        # The format cannot say that the input's global scale is dynamic.
        weights, inputs = _FP4, _FP4 | {"dynamic": "local"} if static else None
    elif scheme.block:
        by_row = any(each.shape[-2] > 1 and each.is_by_row for each in parts)
        shape = [1 if by_row else BLOCK_ROWS, BLOCK]
        weights = _FP8 | {"strategy": "block", "block_structure": shape}
        inputs = _FP8 | {"strategy": "group", "group_size": BLOCK, "dynamic": True}
    elif scheme.per_tensor:
        uniform = all(_is_uniform(each.scale) for each in parts)
        weights = _FP8 | {"strategy": "tensor" if uniform else "channel"}
        inputs = _FP8 | {"strategy": "tensor", "dynamic": not static}
    else:
        weights = _FP8 | {"strategy": "channel"}
        inputs = _FP8 | {"strategy": "token", "dynamic": True}
    inputs = inputs if scheme.quantizes_input else None
    eight_bits = "float-quantized" if inputs else "naive-quantized"
    quant = "nvfp4-pack-quantized" if scheme.bits == 4 else eight_bits
    return {"format": quant, "weights": weights, "input_activations": inputs}
