"""Quantized weights and their lifetime."""
