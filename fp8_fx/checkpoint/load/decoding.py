"""Find out from the config how one entry is quantized, and what belongs to it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fp8_fx.checkpoint import packed_entry
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.names import PACKED, Aliases, beside, spellings
from fp8_fx.checkpoint.quant_config import Encoding, QuantConfig
from fp8_fx.checkpoint.scaled_entry import ScaledEntry, flip, with_scales

# A layer that does not quantize its inputs as they say has no use for these.
ABOUT_INPUTS = ("input_scale", "input_global_scale", "activation_scale", "input_zero_point")


class Decoded(NamedTuple):
    stored: ScaledEntry
    names: set[str]  # of the entries that are accounted for


def holds_codes(entry: Entry) -> bool:
    return entry.dtype.itemsize == 1 or entry.name.endswith(PACKED)


def encoding_of(entry: Entry, aliases: Aliases, quant: QuantConfig | None) -> Encoding:
    encoding = quant.encoding(aliases) if quant else None
    if encoding is None:
        why = " under 'targets' or 'quantized_layers'" if quant else ""
        raise ValueError(f"{entry} is quantized, and no quantization config covers it{why}.")
    return encoding


def decode(
    entry: Entry,
    encoding: Encoding,
    quant: QuantConfig,
    entries: Mapping[str, Entry],
    slices: Sequence[int] = (),
    flipped: bool = False,
) -> Decoded:
    """`slices` and `flipped` are as in `with_scales`."""
    if encoding.input_refusal:
        raise ValueError(f"{encoding.input_refusal} With weight_only=True, the weights load.")
    stored: ScaledEntry
    if encoding.packed and not encoding.packed.is_int8:
        stored = packed_entry.with_groups(entry, encoding.packed, entries)
    else:
        if encoding.packed and entry.dtype != torch.int8:
            entry = packed_entry.unpacked_int8(entry, encoding.packed, entries)
        entry = flip(entry) if flipped else entry
        stored = with_scales(entry, encoding, quant, entries, slices, flipped)
    names = {entry.name, *(scale.name for scale in stored.scales.values())}
    if encoding.packed:
        names.add(beside(entry.name, "weight_shape"))
    if encoding.setting.input_format is None:
        names.update(name for leaf in ABOUT_INPUTS for name in spellings(entry.name, leaf))
    return Decoded(stored, names)
