"""Quantized weights and their lifetime."""

from fp8_fx.weights import bodies  # noqa: F401  # Importing it hooks into higher-order ops.
