"""Run a model's linear layers in FP8: `torch.compile(model, backend="fp8_fx")`."""

from fp8_fx.api import configure, explain, quantize_, refresh, report, suggest_recipe
from fp8_fx.checkpoint.loading import load
from fp8_fx.checkpoint.saving import save
from fp8_fx.integrations.pretrained import from_pretrained
from fp8_fx.reporting.report import Report

__version__ = "0.1.0"
__all__ = [
    "Report",
    "configure",
    "explain",
    "from_pretrained",
    "load",
    "quantize_",
    "refresh",
    "report",
    "save",
    "suggest_recipe",
]
