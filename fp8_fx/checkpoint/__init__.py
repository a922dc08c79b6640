"""Reading and writing checkpoints."""

from fp8_fx.checkpoint.loading import load
from fp8_fx.checkpoint.pretrained import from_pretrained
from fp8_fx.checkpoint.saving import save

__all__ = ["from_pretrained", "load", "save"]
