"""What a checkpoint holds beyond the model, and another reader may want: a save carries it over.

Scales of the KV cache are small, so a loaded model keeps them. The rest, such as layers for
multi-token prediction, only `fp8-fx quantize` copies.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.json_fields import Json
from fp8_fx.checkpoint.quant_config import QuantConfig

# ModelOpt keeps them in the projections, and compressed-tensors in the attention module.
_CACHE_SCALE = re.compile(
    r"(.*?)(?:\.(?:[kv]|qkv)_proj)?(\.(?:[qkv]|kv|prob)_(?:scale|zero_point))"
)
_KEPT = "_fp8_fx_cache_scales"


class Extras(NamedTuple):
    entries: Mapping[str, Entry]
    quant: QuantConfig | None


class CacheScales(NamedTuple):
    tensors: Mapping[str, Tensor]
    scheme: Json | None


def is_cache_scale(name: str) -> bool:
    return _CACHE_SCALE.fullmatch(name) is not None


def remember_cache_scales(model: nn.Module, extras: Extras) -> None:
    tensors = {
        match.expand(r"\1\2"): torch.atleast_1d(entry.read()).clone()
        for name, entry in extras.entries.items()
        if (match := _CACHE_SCALE.fullmatch(name))
    }
    vars(model).pop(_KEPT, None)
    if tensors:
        vars(model)[_KEPT] = tensors, extras.quant and extras.quant.kv_cache_scheme


def cache_scales_of(model: nn.Module) -> CacheScales:
    return CacheScales(*vars(model).get(_KEPT, ({}, None)))
