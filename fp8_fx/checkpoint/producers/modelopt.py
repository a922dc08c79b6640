"""NVIDIA's ModelOpt: one algorithm for all layers, or one for each."""

from collections.abc import Mapping
from dataclasses import replace

from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.json_fields import Json, choice, typed
from fp8_fx.checkpoint.quant_config import (
    Encoding,
    QuantConfig,
    all_layers_except,
    encoding_or_refusal,
)
from fp8_fx.formats.schemes import Setting

QUANT_METHOD = "modelopt"
_BLOCKS = Encoding(
    Setting("blockwise"), block_scales=("weight_scale_inv", "weight_scale"), block_shape=(128, 128)
)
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
    "MXFP8": Encoding(Setting("mxfp8"), block_scales=("weight_scale",), block_shape=(1, 32)),
    "FP8_BLOCK_SCALES": _BLOCKS,
    "FP8_PB_WO": _BLOCKS.weight_only(),
}
_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}


def read(config: Json) -> QuantConfig:
    if choice(config, "quant_algo", [*_ALGORITHMS, "MIXED_PRECISION"]) in _ALGORITHMS:
        quant = all_layers_except(_encoding(config), config, "exclude_modules", "ignore")
    elif layers := typed(config, "quantized_layers", dict, of=dict):
        quant = QuantConfig(
            {name: encoding_or_refusal(_encoding, fields) for name, fields in layers.items()}
        )
    else:
        raise ValueError("MIXED_PRECISION needs 'quantized_layers', with each layer's algorithm.")
    # hf_quant_config.json says it in the first way, and config.json in the second.
    cache = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme")
    has_fp8_cache = cache == "FP8" or (isinstance(cache, dict) and cache.get("num_bits") == 8)
    return replace(quant, adapt=_flat_scales, kv_cache_scheme=_FP8_CACHE if has_fp8_cache else None)


def _flat_scales(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Scales of blocks may be stored as [down, 1, across, 1], and a lone one as a scalar."""
    adapted = dict(entries)
    for name, entry in entries.items():
        if not name.endswith("weight_scale"):
            continue
        if not entry.shape:
            adapted[name] = entry.then(lambda scale: scale.view(1, 1))
        elif len(entry.shape) == 4 and entry.shape[1::2] == (1, 1):
            adapted[name] = entry.then(lambda scales: scales[:, 0, :, 0])
    return adapted


def _encoding(fields: Json) -> Encoding:
    encoding = _ALGORITHMS[choice(fields, "quant_algo", _ALGORITHMS)]
    if block_size := encoding.format.block_size:
        choice(fields, "group_size", [block_size], block_size)
    return encoding
