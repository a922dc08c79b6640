"""The launch of `fp8_add_rms_norm`."""

from typing import NamedTuple

import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from fp8_fx.kernels.triton.norm import fp8_add_rms_norm


class NormTensors(NamedTuple):
    """The kernel's first parameters. All are contiguous."""

    y: Tensor
    bias: Tensor | None
    residual: Tensor
    weight: Tensor | None
    normed: Tensor
    total: Tensor


def launch_norm(tensors: NormTensors, eps: float, only_compile: bool = False) -> CompiledKernel:
    width = tensors.y.shape[-1]
    # Rows that are not aligned are loaded an element at a time, which takes more registers.
    chunk = min(triton.next_power_of_2(width), 2048 if width % 16 else 8192)
    return fp8_add_rms_norm.run(
        *tensors,
        eps,
        width,
        chunk,
        grid=(tensors.y.numel() // width,),
        warmup=only_compile,
        num_warps=8 if chunk > 1024 else 4,
        enable_fp_fusion=True,
    )
