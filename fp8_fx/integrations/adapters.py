"""A converted model under a PEFT adapter: the base's checkpoint, with the adapter inside it."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from fp8_fx.checkpoint import config_id, files, hub
from fp8_fx.checkpoint.load import loading
from fp8_fx.checkpoint.save import saving
from fp8_fx.weights.tensor import FP8Weight

_FOLDER = "adapter"  # also the key of our section of the config that says that it is there


def is_adapted(model: object) -> bool:
    host = sys.modules.get("peft")
    return host is not None and isinstance(model, host.PeftModel)


def can_save(model: Any) -> bool:
    """Whether it is a converted base with one adapter."""
    is_converted = any(isinstance(weight, FP8Weight) for weight in model.parameters())
    return is_converted and list(model.peft_config) == ["default"]


def has_adapter(folder: Path) -> bool:
    return _FOLDER in config_id.own_section(files.read_json(folder / files.CONFIG))


def save(model: Any, folder: Path, max_shard_size: int | str | None) -> None:
    with contextlib.ExitStack() as unwrapping:
        base = unwrapping.enter_context(_unwrapped(model))

        def add_the_rest(scratch: Path) -> None:
            unwrapping.close()  # The base is written by now.
            hub.copy_companions(base, scratch)
            model.save_pretrained(str(scratch / _FOLDER))
            config = files.read_json(scratch / files.CONFIG)
            config_id.own_section(config)[_FOLDER] = True
            files.write_json(scratch / files.CONFIG, config)

        saving.save(base, folder, max_shard_size, add_companions=add_the_rest)


def load(model: Any, folder: Path) -> None:
    with _unwrapped(model) as base:
        loading.load(base, folder)
    model.load_adapter(str(folder / _FOLDER), "default", is_trainable=model.training)


def add_adapter(base: nn.Module, folder: Path) -> nn.Module:
    import peft

    return peft.PeftModel.from_pretrained(base, folder / _FOLDER)


@contextlib.contextmanager
def _unwrapped(model: Any) -> Iterator[nn.Module]:
    """The base, with each of its own layers back in the place of PEFT's wrapper."""
    base, wrapped = model.get_base_model(), []
    if any(getattr(module, "merged", False) for module in base.modules()):
        raise ValueError("This adapter is merged into some layers. Call unmerge_adapter first.")
    for parent in base.modules():
        for name, child in parent.named_children():
            inner = getattr(child, "base_layer", getattr(child, "original_module", None))
            if inner is not None:
                wrapped.append((parent, name, child, inner))
    try:
        for parent, name, _, inner in wrapped:
            setattr(parent, name, inner.get_base_layer() if hasattr(inner, "base_layer") else inner)
        yield base
    finally:
        for parent, name, child, _ in wrapped:
            setattr(parent, name, child)
