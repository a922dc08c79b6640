"""Tests that execute the compiled kernels, as PTX, on the CPU. This is not a run on a GPU.

`executor/` runs PTX, and `executor_tests/` tests it. `bridge.py` hands it Triton's builds of our
kernels, and `runs.py` says which.
"""
