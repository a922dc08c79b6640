"""Write what a load would put into a model, one tensor at a time, without the model."""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor
from tqdm.auto import tqdm

from fp8_fx.checkpoint import hub
from fp8_fx.checkpoint.load.filler import Filler
from fp8_fx.checkpoint.load.planning import LoadPlan, Step
from fp8_fx.checkpoint.save import saving
from fp8_fx.formats.format import Quantized
from fp8_fx.model.catalog import Place


@torch.no_grad()
def convert(plan: LoadPlan, folder: Path, max_shard_size: int | str) -> None:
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
        saving.save(model, folder, max_shard_size, given, companions)
