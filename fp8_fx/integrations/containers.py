"""Objects that hold models: diffusers' pipelines and SentenceTransformers."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from fp8_fx.checkpoint import files, loading, writing
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.weights.tensor import FP8Weight

_DENOISERS = ("transformer", "transformer_2", "unet", "prior", "decoder")
_MODULES = "modules.json"


def models_of(target: Any) -> list[nn.Module]:
    """A pipeline stands for its denoisers, and a model for itself."""
    if isinstance(target, nn.Module):
        return [target]
    components = getattr(target, "components", {})
    found = [components[x] for x in _DENOISERS if isinstance(components.get(x), nn.Module)]
    if not found:
        raise TypeError(
            f"A {type(target).__name__} is neither a module nor a pipeline with one of "
            f"{_DENOISERS}. Pass the module to convert."
        )
    return found


def is_sentence_transformer(model: nn.Module) -> bool:
    library = sys.modules.get("sentence_transformers")
    return library is not None and isinstance(model, library.SentenceTransformer)


@contextlib.contextmanager
def _only_backbones_converted(model: nn.Module) -> Iterator[None]:
    """sentence-transformers reads the weights of its own small modules, and knows no scales."""
    inside = {part for each in model.modules() if is_pretrained(each) for part in each.modules()}
    converted = [
        (module, name, weight)
        for module in set(model.modules()) - inside
        for name, weight in module.named_parameters(recurse=False)
        if isinstance(weight, FP8Weight)
    ]
    try:
        for module, name, weight in converted:
            values = weight.quantized.dequantize().to(weight.dtype)
            setattr(module, name, nn.Parameter(values, False))
        yield
    finally:
        for module, name, weight in converted:
            setattr(module, name, weight)
