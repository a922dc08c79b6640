"""Load the tensors of a checkpoint without its config, as `Trainer` hands them over.

The config is taken to be the one that the model would save now. The dtypes and shapes of codes and
scales then show nearly every other scheme.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fp8_fx.checkpoint import extras
from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.load import loading
from fp8_fx.checkpoint.load.planning import LoadPlan
from fp8_fx.checkpoint.save import saving
from fp8_fx.compat.sharding import local


def load_own_tensors(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    entries = {name: Entry(name, x.dtype, tuple(x.shape), x.cpu) for name, x in state.items()}
    try:
        plan = loading.plan(model, entries, saving.config_of(model))
        _check(plan)
    except ValueError as error:
        raise ValueError(
            f"This state dict has codes and scales, but not as this model saves them. {error} "
            "Load a quantized checkpoint with fp8_fx.load(model, path)."
        ) from None
    loading.run(plan)


def _check(plan: LoadPlan) -> None:
    for name in (
        plan.extras.entries.keys() - extras.cache_scales_of(plan.catalog.modules[""]).tensors.keys()
    ):
        raise ValueError(f"The model has no use for {name!r}.")
    for step in plan.steps:
        # Only the config says whether integers are rotated, so they must be the model's own.
        if step.setting and step.reader.encoding and step.setting.weight_format.code.is_integer:
            held = local(plan.catalog.tensor_at(step.places[0]))
            stored = step.reader.read_quantized(step.setting, held.dtype, held.device)
            if not torch.equal(stored.codes, held.codes):
                raise ValueError(f"{step.places[0].layer!r} has other int8 codes.")
