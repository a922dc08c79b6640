"""The "fp8" method of DeepSeek, Qwen, transformers and vLLM: scales by block, or by tensor."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch

from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.json_fields import Json, choice
from fp8_fx.checkpoint.producers import mxfp8
from fp8_fx.checkpoint.quant_config import Encoding, QuantConfig, all_layers_except, block_shape
from fp8_fx.formats.schemes import Setting

QUANT_METHOD = "fp8"
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")  # All multiply.
_ROUTED_EXPERT = r".*\.experts\.\d+\."
# DeepSeek-V4 gives these FP8 inputs, which no scheme pairs with four-bit weights.
_FP4_EXPERTS = Encoding(
    Setting("mxfp4_weight_only"), block_scales=_SCALE_NAMES, block_shape=(1, 32)
)


def read(config: Json) -> QuantConfig:
    choice(config, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    if config.get("weight_block_size") == mxfp8.BLOCK_SHAPE:
        return mxfp8.read(config)
    has_blocks = config.get("weight_block_size") is not None
    encoding = _by_block(config) if has_blocks else _by_tensor(config)
    quant = all_layers_except(encoding, config, "modules_to_not_convert", "ignored_layers")
    if choice(config, "expert_dtype", ["fp8", "fp4"], "fp8") == "fp8":
        return quant
    targets = {f"re:{_ROUTED_EXPERT}": _FP4_EXPERTS, **quant.targets}
    return replace(quant, targets=targets, adapt=_pairs_as_bytes)


def _by_tensor(config: Json) -> Encoding:
    input_scale = ("input_scale", "activation_scale") if _is_static(config) else ()
    return Encoding(Setting("tensorwise"), scale=_SCALE_NAMES, input_scale=input_scale)


def _by_block(config: Json) -> Encoding:
    ue8m0 = choice(config, "scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
    refusal = "With a 'weight_block_size', fp8_fx reads only the 'activation_scheme' 'dynamic'."
    return Encoding(
        Setting("blockwise", ue8m0=ue8m0),
        block_scales=_SCALE_NAMES,
        block_shape=block_shape(config, "weight_block_size"),
        input_refusal=refusal if _is_static(config) else None,
    )


def _is_static(config: Json) -> bool:
    return choice(config, "activation_scheme", ["dynamic", "static"], "dynamic") == "static"


def _pairs_as_bytes(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Each pair of four-bit codes is stored as one int8."""
    adapted = dict(entries)
    for name, entry in entries.items():
        if entry.dtype == torch.int8 and re.match(_ROUTED_EXPERT, name):
            adapted[name] = entry.then(lambda pairs: pairs.view(torch.uint8))
    return adapted
