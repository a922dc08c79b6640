"""Run a model's linear layers in FP8: `torch.compile(model, backend="fp8_fx")`."""

from typing import TYPE_CHECKING, Any

from fp8_fx.accuracy.comparison import Comparison
from fp8_fx.api import (
    compare,
    configure,
    dequantize_,
    explain,
    quantize_,
    refresh,
    report,
    suggest_recipe,
)
from fp8_fx.integrations.generation import compile_generate
from fp8_fx.integrations.pretrained import from_pretrained
from fp8_fx.integrations.storage import load, save
from fp8_fx.reporting.report import Report

if TYPE_CHECKING:
    from fp8_fx.integrations.quantizer import FP8FxConfig as FP8FxConfig

__version__ = "0.1.0"
# `FP8FxConfig` is public too. Here it would make `import *` need transformers.
__all__ = [
    "Comparison",
    "Report",
    "compare",
    "compile_generate",
    "configure",
    "dequantize_",
    "explain",
    "from_pretrained",
    "load",
    "quantize_",
    "refresh",
    "report",
    "save",
    "suggest_recipe",
]


def __getattr__(name: str) -> Any:
    if name != "FP8FxConfig":
        raise AttributeError(f"module 'fp8_fx' has no attribute {name!r}")
    from fp8_fx.integrations.quantizer import FP8FxConfig

    return FP8FxConfig
