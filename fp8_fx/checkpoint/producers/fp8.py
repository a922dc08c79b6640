"""The "fp8" method of DeepSeek, Qwen, transformers and vLLM: scales by block, or by tensor."""

from fp8_fx.checkpoint.json_fields import Json, choice
from fp8_fx.checkpoint.quant_config import Encoding, QuantConfig, all_layers_except, block_shape
from fp8_fx.formats.schemes import Setting

QUANT_METHOD = "fp8"
_SCALE_NAMES = ("weight_scale_inv", "weight_scale")  # Both multiply.


def read(config: Json) -> QuantConfig:
    choice(config, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    has_blocks = config.get("weight_block_size") is not None
    encoding = _by_block(config) if has_blocks else _by_tensor(config)
    return all_layers_except(encoding, config, "modules_to_not_convert", "ignored_layers")


def _by_tensor(config: Json) -> Encoding:
    is_static = choice(config, "activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    input_scale = ("input_scale", "activation_scale") if is_static else ()
    return Encoding(Setting("tensorwise"), scale=_SCALE_NAMES, input_scale=input_scale)


def _by_block(config: Json) -> Encoding:
    choice(config, "activation_scheme", ["dynamic"], "dynamic")
    ue8m0 = choice(config, "scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
    return Encoding(
        Setting("blockwise", ue8m0=ue8m0),
        block_scales=_SCALE_NAMES,
        block_shape=block_shape(config, "weight_block_size"),
    )
