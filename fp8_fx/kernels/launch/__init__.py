"""Launching the Triton kernels: one class for each way to compute a problem on a GPU.

Each decides what it can once, and does the rest on each call. `tiles.py` works without Triton.
"""
