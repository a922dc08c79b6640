"""OpenAI's gpt-oss. Only its experts are quantized, and their inputs are not."""

from collections.abc import Mapping

from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.json_fields import Json
from fp8_fx.checkpoint.quant_config import Encoding, QuantConfig
from fp8_fx.formats.schemes import Setting

QUANT_METHOD = "mxfp4"


def read(config: Json) -> QuantConfig:
    encoding = Encoding(Setting("mxfp4_weight_only"), block_scales=("scales",), block_shape=(1, 32))
    targets = {r"re:.*experts\.(gate_up|down)_proj$": encoding}
    return QuantConfig(targets, oriented=True, adapt=_join_blocks)


def _join_blocks(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """`name_blocks` is [experts, outputs, blocks, 16]: the codes of `name`, block by block."""
    adapted = dict(entries)
    for key, entry in entries.items():
        if not key.endswith("_proj_blocks"):
            continue
        if len(entry.shape) != 4 or entry.shape[-1] != 16:
            raise ValueError(f"{entry} must be [experts, outputs, inputs / 32, 16].")
        name = key.removesuffix("_blocks")
        if name in entries:
            raise ValueError(f"Both {entry} and {entries[name]} hold {name!r}.")
        del adapted[key]
        adapted[name] = entry.then(lambda blocks: blocks.flatten(2))._replace(name=name)
    return adapted
