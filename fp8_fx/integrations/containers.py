"""Objects that hold models: diffusers' pipelines and SentenceTransformers."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from fp8_fx.checkpoint import files, loading, saving
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.weights.tensor import FP8Weight

_DENOISER = re.compile(r"(.*_)?(transformer|unet)(_.*)?|prior")


def is_pipeline(model: Any) -> bool:
    library = sys.modules.get("diffusers.pipelines.pipeline_utils")
    return library is not None and isinstance(model, library.DiffusionPipeline)


def denoisers(pipeline: Any) -> list[nn.Module]:
    components = getattr(pipeline, "components", {}).items()
    found = [x for name, x in components if _DENOISER.fullmatch(name) and isinstance(x, nn.Module)]
    if not found:
        raise TypeError(
            f"A {type(pipeline).__name__} is neither a module nor a pipeline with a transformer or "
            "a unet. Pass the module to convert."
        )
    return found


def sentence_backbone(model: Any) -> nn.Module | None:
    """The transformers model whose files a SentenceTransformer keeps at the top of its folder."""
    library = sys.modules.get("sentence_transformers")
    if library is None or not isinstance(model, library.SentenceTransformer):
        return None
    return next(filter(is_pretrained, model[0].children()), None)


def save_sentence(model: Any, backbone: Any, folder: Path, max_shard_size: Any) -> None:
    def add_the_rest(scratch: Path) -> None:
        with _all_but(backbone, model):
            model.save(str(scratch), create_model_card=False)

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
        vars(backbone).update({"save_pretrained": own} if own else {})
        for module, name, weight in converted:
            setattr(module, name, weight)
