"""`save` and `load`, for a model of any library."""

import os
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from fp8_fx.checkpoint import loading, saving
from fp8_fx.compat.dynamo import uncompiled
from fp8_fx.integrations import containers
from fp8_fx.integrations.methods import adapt

Model = TypeVar("Model", bound=nn.Module)


def save(
    model: nn.Module, path: str | os.PathLike[str], max_shard_size: int | str | None = None
) -> None:
    """Write `model` in the compressed-tensors format: to a folder, or to a `.safetensors` file.

    `max_shard_size` is bytes, or a text such as "5GB". A failure while writing leaves an earlier
    checkpoint at `path` as it was.
    """
    module, path = _module(model), Path(path).expanduser()
    if path.suffix != ".safetensors" and (backbone := containers.sentence_backbone(module)):
        containers.save_sentence(module, backbone, path, max_shard_size)
    else:
        saving.save(module, path, max_shard_size)


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Load a safetensors file or a folder into `model`, quantizing it if it is not yet.

    It follows the recipe from `configure`. All ranks of a sharded model must call it.
    """
    module, path = _module(model), Path(path).expanduser()
    if path.is_dir() and (backbone := containers.sentence_backbone(module)):
        containers.load_sentence(module, backbone, path)
    else:
        loading.load(module, path)
    adapt(module)
    return model


def _module(model: Any) -> nn.Module:
    if not isinstance(model := uncompiled(model), nn.Module):
        raise TypeError(
            f"A {type(model).__name__} is no module. Pass a pipeline's denoiser, or save all of it "
            "with its own save_pretrained."
        )
    return model
