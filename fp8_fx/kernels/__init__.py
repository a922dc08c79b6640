"""What computes one launch: `problem.py` describes it, and `reference.py` says what is right.

`triton/` has the GPU kernels, `launch/` launches them, and `cpu/` has the CPU's kernels.
"""
