"""NVIDIA's ModelOpt: one algorithm for all layers, or one for each."""

from fp8_fx.checkpoint.json_fields import Json, choice, typed
from fp8_fx.checkpoint.quant_config import Encoding, QuantConfig, all_layers_except
from fp8_fx.formats.schemes import Setting

QUANT_METHOD = "modelopt"
_ALGORITHMS = {
    "FP8": Encoding(Setting("tensorwise"), scale=("weight_scale",), input_scale=("input_scale",)),
    "FP8_PER_CHANNEL_PER_TOKEN": Encoding(
        Setting("rowwise"), scale=("weight_scale",), per_row=True
    ),
    "NVFP4": Encoding(
        Setting("nvfp4"),
        scale=("weight_scale_2",),
        block_scales=("weight_scale",),
        input_scale=("input_scale",),
    ),
    "W4A16_NVFP4": Encoding(
        Setting("nvfp4_weight_only"), scale=("weight_scale_2",), block_scales=("weight_scale",)
    ),
}


def read(config: Json) -> QuantConfig:
    if choice(config, "quant_algo", [*_ALGORITHMS, "MIXED_PRECISION"]) in _ALGORITHMS:
        return all_layers_except(_encoding(config), config, "exclude_modules", "ignore")
    layers = typed(config, "quantized_layers", dict, of=dict)
    if not layers:
        raise ValueError("MIXED_PRECISION needs 'quantized_layers', with each layer's algorithm.")
    return QuantConfig({name: _encoding(fields) for name, fields in layers.items()})


def _encoding(fields: Json) -> Encoding:
    encoding = _ALGORITHMS[choice(fields, "quant_algo", _ALGORITHMS)]
    if block_size := encoding.format.block_size:
        choice(fields, "group_size", [block_size], block_size)
    return encoding
