"""Quantized weights as compressed-tensors stores them."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8_fx.checkpoint.json_fields import Json
from fp8_fx.checkpoint.names import PACKED, beside
from fp8_fx.checkpoint.packed_entry import pack_int8
from fp8_fx.checkpoint.producers.compressed_tensors import (
    PACK_QUANTIZED,
    group_encoding,
    tensor_arguments,
)
from fp8_fx.checkpoint.quant_config import FORMAT_VERSION, OURS, Encoding
from fp8_fx.checkpoint.save.readers import StoredMatrix
from fp8_fx.checkpoint.scaled_entry import invert
from fp8_fx.formats.format import Quantized
from fp8_fx.formats.schemes import Setting


class CompressedWriter:
    """Hands tensors to `write`, and collects the config that describes them."""

    def __init__(self, write: Callable[[str, Tensor], None], packs_int8: bool) -> None:
        """`packs_int8` is for vLLM, which reads `int8_weight_only` only as packed words."""
        self.write, self.packs_int8 = write, packs_int8
        self.format_version = 1
        self.exact_scales: dict[str, list[float]] = {}
        self.matrices: dict[str, StoredMatrix] = {}  # by their layers' names in the checkpoint
        self.run_weight_only: list[str] = []  # by other readers, unlike here
        self._targets: dict[tuple[str, Setting], list[str]] = defaultdict(list)

    def add(
        self,
        like: StoredMatrix,
        matrices: Iterable[tuple[str, Quantized]],
        setting: Setting,
        targets: Sequence[str],
    ) -> None:
        """`matrices` are the parts of one weight, with the names to store them under."""
        parts = {}
        # The scales' layout depends on all parts. The codes need not stay in memory for that.
        for name, part in matrices:
            self._write_codes(name, part, setting)
            parts[name] = part.compact()._replace(codes=part.codes.to("meta"))
        is_packed = self._packs(next(iter(parts.values())), setting)
        group = _group(list(parts.values()), setting, is_packed)
        self._targets[json.dumps(group), setting] += targets
        encoding = group_encoding(group)
        if encoding.setting.scheme != setting.scheme:
            self.run_weight_only.append(like.layer)
        for name, part in parts.items():
            self._write_scales(name, part, encoding)
            has_one_scale = encoding.scale and not encoding.per_row
            self.matrices[name.removesuffix(".weight")] = like._replace(
                encoding=encoding,
                outputs=part.shape[-2],
                is_stack=len(part.shape) > 2,
                tensor_scales=_distinct(part.scale if has_one_scale else None),
                input_scales=_distinct(part.input_scale),
            )

    def _packs(self, part: Quantized, setting: Setting) -> bool:
        fills_words = len(part.shape) == 2 and part.shape[-1] % 4 == 0
        is_int8_weight_only = part.format.code.is_integer and setting.input_format is None
        return self.packs_int8 and fills_words and is_int8_weight_only

    def _write_codes(self, name: str, part: Quantized, setting: Setting) -> None:
        if self._packs(part, setting):
            self.format_version = FORMAT_VERSION
            self.write(name + PACKED, pack_int8(part.codes))
            self.write(beside(name, "weight_shape"), torch.tensor(part.shape, device="cpu"))
        else:
            self.write(name + (PACKED if part.format.code.packing > 1 else ""), part.codes)

    def _write_scales(self, name: str, part: Quantized, encoding: Encoding) -> None:
        if encoding.scale:
            is_single = not encoding.per_row and _is_uniform(part.scale)
            scale = part.scale[..., 0, :] if is_single else part.scale
            self._write_factor(beside(name, encoding.scale[0]), scale, encoding.inverted)
        block_scales = (part.by_row() if encoding.block_shape[0] == 1 else part).block_scales
        if encoding.block_scales and block_scales is not None:
            self.write(beside(name, encoding.block_scales[0]), block_scales)
        if encoding.input_scale and part.input_scale is not None:
            key = beside(name, encoding.input_scale[0])
            self._write_factor(key, part.input_scale, encoding.inverted)

    def _write_factor(self, key: str, factor: Tensor, inverted: bool) -> None:
        self.write(key, invert(factor.cpu()) if inverted else factor)
        if inverted:  # Inverting twice does not always give the same bits.
            self.exact_scales[key] = factor.flatten().tolist()

    def config(
        self,
        ignored: Sequence[str],
        kv_cache_scheme: Json | None,
        more_targets: Callable[[list[str]], list[str]],
    ) -> dict[str, Any] | None:
        if not self._targets:
            return None
        groups, settings = {}, {}
        for index, ((group, setting), targets) in enumerate(self._targets.items()):
            groups[f"group_{index}"] = {
                "targets": [*dict.fromkeys(targets), *more_targets(targets)],
                **json.loads(group),
            }
            settings[f"group_{index}"] = setting.as_dict()
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": list(dict.fromkeys(ignored)),
            **({"kv_cache_scheme": kv_cache_scheme} if kv_cache_scheme else {}),
            OURS: {"format_version": self.format_version, "settings": settings},
        }


def _is_uniform(scale: Tensor) -> bool:
    return torch.equal(scale.amin(-2), scale.amax(-2))


def _distinct(scales: Tensor | None) -> tuple[float, ...]:
    return () if scales is None else tuple(scales[scales.isfinite()].unique().tolist())


def _group(parts: Sequence[Quantized], setting: Setting, is_packed: bool) -> dict[str, Any]:
    format, static = setting.weight_format, parts[0].input_scale is not None
    if format.rotates and format.rotation(parts[0].shape[-1]) == 1:  # Others can read that.
        format = replace(setting, rotate=False).weight_format
    weights = tensor_arguments(format) | {"dynamic": False}
    if format.block_rows > 1 and any(part.shape[-2] > 1 and part.is_by_row for part in parts):
        weights["block_structure"] = [1, format.block_size]
    if weights["strategy"] == "tensor" and not all(_is_uniform(part.scale) for part in parts):
        weights["strategy"] = "channel"
    inputs: dict[str, Any] | None = None
    # The file cannot say that the global scale over an input's block scales is dynamic.
    if setting.input_format and (static or not format.has_global_scale):
        dynamic = "local" if format.has_global_scale else not static
        inputs = tensor_arguments(format, is_input=True) | {"dynamic": dynamic}
    name = f"{weights['type']}-quantized" if inputs else "naive-quantized"
    if is_packed:
        name = PACK_QUANTIZED
    if format.is_microscaled:
        packed = "-pack" if format.code.packing > 1 else ""
        family = "nv" if format.has_global_scale else "mx"
        name = f"{family}fp{weights['num_bits']}{packed}-quantized"
    return {"format": name, "weights": weights, "input_activations": inputs}
