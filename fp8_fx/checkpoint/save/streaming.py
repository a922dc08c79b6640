"""Write what a load would put into a model, one tensor at a time, without the model."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fp8_fx.checkpoint import extras, hub, names
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.load.decoding import ABOUT_INPUTS, decode, encoding_of, holds_codes
from fp8_fx.checkpoint.load.filler import Filler
from fp8_fx.checkpoint.load.planning import LoadPlan, Step
from fp8_fx.checkpoint.save import saving
from fp8_fx.checkpoint.scaled_entry import ScaledEntry
from fp8_fx.formats.format import Quantized
from fp8_fx.model.catalog import Place


@torch.no_grad()
def convert(
    plan: LoadPlan, folder: Path, max_shard_size: int | str, unused: Mapping[str, Entry]
) -> None:
    """`unused` is what `carried` gave."""
    model = plan.catalog.modules[""]
    total = sum(math.prod(step.reader.local_shape) for step in plan.steps)
    Filler(plan.catalog, None).prepare(plan)
    with tqdm(total=total, desc="Quantizing", unit=" weights", unit_scale=True) as bar:

        def read(step: Step, expert: int | None) -> Tensor | Quantized:
            dtype = plan.catalog.tensor_at(step.places[0]).dtype
            result = step.reader.read(step.setting, dtype, expert)
            bar.update(math.prod(result.shape))
            return result

        given: dict[Place, saving.Content] = {}
        for step in plan.steps:
            content = saving.Content(step.setting, functools.partial(read, step))
            given |= dict.fromkeys(step.places, content)
        companions = functools.partial(hub.copy_companions, model)
        saving.save(model, folder, max_shard_size, given, companions, unused)


def carried(plan: LoadPlan) -> dict[str, Entry]:
    """The tensors that the model lacks, as they are. Codes become values, for want of a config."""
    entries, quant = plan.extras
    kept = {name: entry for name, entry in entries.items() if not extras.is_cache_scale(name)}
    if quant is None:
        return kept
    dtype = next(plan.catalog.modules[""].parameters()).dtype
    for name, entry in entries.items():
        if holds_codes(entry) and name.removesuffix(names.PACKED).endswith(".weight"):
            aliases = names.Aliases([names.layer_of(entry)], ["Linear"])
            encoding = encoding_of(entry, aliases, quant).weight_only()
            stored, used = decode(entry, encoding, quant, entries)
            for part in used:
                kept.pop(part, None)
            plain = name.removesuffix(names.PACKED)
            read = functools.partial(_dequantized, stored, dtype)
            kept[plain] = Entry(plain, dtype, stored.shape, read)
    # What is left of these belongs to layers whose scales have changed.
    return {name: entry for name, entry in kept.items() if not name.endswith(ABOUT_INPUTS)}


def _dequantized(stored: ScaledEntry, dtype: torch.dtype) -> Tensor:
    return stored.values(None, [torch.arange(size) for size in stored.shape]).to(dtype)
