"""Measure the error of quantization on real inputs, and reduce it."""
