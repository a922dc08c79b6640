"""Objects that hold models: diffusers' pipelines and SentenceTransformers."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from fp8_fx.checkpoint import files
from fp8_fx.checkpoint.load import loading
from fp8_fx.checkpoint.save import saving
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.weights.tensor import FP8Weight

_DENOISER = re.compile(r"(.*_)?(transformer|unet)(_.*)?|prior")


def is_pipeline(model: object) -> bool:
    host = sys.modules.get("diffusers.pipelines.pipeline_utils")
    return host is not None and isinstance(model, host.DiffusionPipeline)


def denoisers(pipeline: object) -> list[nn.Module]:
    components = getattr(pipeline, "components", {}).items()
    found = [
        part
        for name, part in components
        if _DENOISER.fullmatch(name) and isinstance(part, nn.Module)
    ]
    if not found:
        raise TypeError(
            f"A {type(pipeline).__name__} is neither a module nor a pipeline with a transformer or "
            "a unet. Pass the module to convert."
        )
    return found


def sentence_backbone(model: Any) -> nn.Module | None:
    """The transformers model whose files a SentenceTransformer keeps at the top of its folder."""
    host = sys.modules.get("sentence_transformers")
    if host is None or not isinstance(model, host.SentenceTransformer):
        return None
    return next(filter(is_pretrained, model[0].children()), None)


def save_sentence(
    model: Any, backbone: nn.Module, folder: Path, max_shard_size: int | str | None
) -> None:
    def add_the_rest(scratch: Path) -> None:
        with _all_but(backbone, model):
            model.save(str(scratch), create_model_card=False)
        config = files.read_json(scratch / files.CONFIG)
        if quantization := config.get("quantization_config"):
            # Otherwise transformers decodes them in a hook that sentence-transformers bypasses.
            quantization["dequantize"] = True
            files.write_json(scratch / files.CONFIG, config)

    saving.save(backbone, folder, max_shard_size, add_companions=add_the_rest)


def load_sentence(model: Any, backbone: nn.Module, folder: Path) -> None:
    with files.open_checkpoint(folder) as (entries, _):
        is_flat = not entries.keys().isdisjoint(model.state_dict())
    if is_flat:  # All modules are in one checkpoint, as any other model's are.
        loading.load(model, folder)
        return
    loading.load(backbone, folder)
    for index, module in enumerate(model):
        if index and module.state_dict():
            loading.load(module, folder / f"{index}_{type(module).__name__}")


@contextlib.contextmanager
def _all_but(backbone: Any, model: nn.Module) -> Iterator[None]:
    """Make `model.save` skip the backbone, and write the other weights as plain values.

    sentence-transformers reads its own small modules itself, and knows no scales.
    """
    converted = [
        (module, name, weight)
        for module in set(model.modules()) - set(backbone.modules())
        for name, weight in module.named_parameters(recurse=False)
        if isinstance(weight, FP8Weight)
    ]
    own = vars(backbone).get("save_pretrained")
    try:
        backbone.save_pretrained = lambda *args, **kwargs: None
        for module, name, weight in converted:
            values = weight.quantized.dequantize().to(weight.dtype)
            setattr(module, name, nn.Parameter(values, False))
        yield
    finally:
        del backbone.save_pretrained
        if own:
            vars(backbone)["save_pretrained"] = own
        for module, name, weight in converted:
            setattr(module, name, weight)
