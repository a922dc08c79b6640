"""`save` and `load`, for a model of any library."""

import os
from pathlib import Path
from typing import TypeVar

from torch import nn

from fp8_fx.checkpoint.load import loading
from fp8_fx.checkpoint.save import saving
from fp8_fx.compat.dynamo import uncompiled
from fp8_fx.integrations import adapters, sentences
from fp8_fx.integrations.methods import adapt
from fp8_fx.warning import warn

Model = TypeVar("Model", bound=nn.Module)
_PICKLES = (".pt", ".pth", ".bin", ".ckpt")


def save(
    model: nn.Module, path: str | os.PathLike[str], max_shard_size: int | str | None = None
) -> None:
    """Write a model as safetensors in the compressed-tensors format.

    A failure while writing leaves an earlier checkpoint at `path` as it was.

    Args:
        model: Usually a converted one. A transformers model takes its config and tokenizer along,
            and a PEFT model its adapter.
        path: A folder, or a file that ends in `.safetensors`.
        max_shard_size: In bytes, or a text such as "5GB". None writes one file.

    Raises:
        ValueError: The model is sharded or on the meta device, or shards are asked of one file.
        TypeError: `model` is no module.

    Example:
        >>> fp8_fx.save(fp8_fx.quantize_(nn.Linear(64, 8)), "layer.safetensors")
    """
    module, path = _module(model), Path(path).expanduser()
    is_folder = path.suffix != ".safetensors"
    if path.suffix in _PICKLES and not path.is_dir():
        warn(f"fp8_fx.save makes {path} a folder. For one file, end its name in .safetensors.")
    if is_folder and sentences.backbone_of(module):
        sentences.save(module, path, max_shard_size, create_model_card=False)
    elif is_folder and adapters.is_adapted(module) and adapters.can_save(module):
        adapters.save(module, path, max_shard_size)
    else:
        if is_folder and adapters.is_adapted(module):
            warn(
                "fp8_fx saves this PEFT model under PEFT's names, which only fp8_fx.load reads, "
                "into an equal model. For other readers, convert its base and keep one adapter."
            )
        saving.save(module, path, max_shard_size)


def load(model: Model, path: str | os.PathLike[str]) -> Model:
    """Fill a model from a checkpoint, and quantize what is not quantized yet.

    It follows the recipe from `configure`. Everything is checked before the model changes.

    Args:
        model: It may be on the meta device. If it is sharded, all ranks must call this.
        path: A safetensors file, an index of shards, or a folder with either.

    Returns:
        `model`.

    Raises:
        FileNotFoundError: There is no safetensors file.
        ValueError: The checkpoint does not fit the model, or cannot be read rightly.
        TypeError: `model` is no module.

    Example:
        >>> fp8_fx.save(fp8_fx.quantize_(nn.Linear(64, 8), "nvfp4"), "layer.safetensors")
        >>> layer = fp8_fx.load(nn.Linear(64, 8, device="meta"), "layer.safetensors")
        >>> layer.weight
        FP8Weight(nvfp4, [8, 64], torch.float32, cpu)
    """
    module, path = _module(model), Path(path).expanduser()
    if path.is_dir() and (backbone := sentences.backbone_of(module)):
        sentences.load(module, backbone, path)
    elif path.is_dir() and adapters.is_adapted(module) and adapters.has_adapter(path):
        adapters.load(module, path)
    else:
        if path.is_dir() and adapters.has_adapter(path):
            warn(f"fp8_fx.load leaves out the adapter in {path}. fp8_fx.from_pretrained adds it.")
        loading.load(module, path)
    adapt(module)
    return model


def _module(model: object) -> nn.Module:
    model = uncompiled(model)
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"A {type(model).__name__} is no module. Pass a pipeline's denoiser, or save all of it "
            "with its own save_pretrained."
        )
    return model
