"""The "mxfp8" method of MiniMax: e4m3 codes, and a byte of exponent for each 32."""

from fp8_fx.checkpoint.json_fields import Json, choice
from fp8_fx.checkpoint.quant_config import Encoding, QuantConfig, all_layers_except
from fp8_fx.formats.schemes import Setting

QUANT_METHOD = "mxfp8"
BLOCK_SHAPE = [1, 32]
ENCODING = Encoding(
    Setting("mxfp8"), block_scales=("weight_scale_inv", "weight_scale"), block_shape=(1, 32)
)


def read(config: Json) -> QuantConfig:
    choice(config, "weight_block_size", [BLOCK_SHAPE], BLOCK_SHAPE)
    choice(config, "activation_scheme", ["dynamic"], "dynamic")
    return all_layers_except(ENCODING, config, "modules_to_not_convert", "ignored_layers")
