"""The kernels that get launched."""

import triton
import triton.language as tl

from fp8_fx.kernels.hopper import fence_before_tma, follow_previous_kernel
from fp8_fx.kernels.product import count_columns, multiply_tile
from fp8_fx.kernels.quantize import quantize_once, quantize_rows


@triton.jit(do_not_specialize=["tokens"])
def fp8_quantize(
    x: tl.tensor, x_codes: tl.tensor, x_scales: tl.tensor, tokens: tl.tensor, B: tl.constexpr
) -> None:
    if B.hopper:
        follow_previous_kernel()
    quantize_rows(x, x_codes, x_scales, tl.program_id(0), tokens, B)


@triton.jit(do_not_specialize=["tokens"])
def fp8_linear(
    x: tl.tensor, x_codes: tl.tensor, x_scales: tl.tensor, x_tiles: tl.tensor,
    weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    output0: tl.tensor, output1: tl.tensor, output2: tl.tensor,
    scales: tl.tuple, biases: tl.tuple, widths: tl.tuple, residual: tl.tensor,
    flags: tl.tensor, partials: tl.tensor, tokens: tl.tensor, B: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize `x` into `x_codes`, and multiply it with up to three weights.

    `x_tiles` is what the main loop reads: `x_codes`, or `x` for a weight-only layer. It, the
    weights and the outputs are pointers or TMA descriptors, as `B` says.
    """
    if B.hopper:
        follow_previous_kernel()
    if B.regime == "decode":
        # Each program quantizes the token into scratch of its own, and so waits for no other.
        x_tiles += tl.program_id(0).to(tl.int64) * B.depth
        x_scales += tl.program_id(0)
        quantize_rows(x, x_tiles, x_scales, 0, tokens, B)
    elif B.regime == "once":
        quantize_once(x, x_codes, x_scales, flags, tokens, B)
    if B.regime != "product":
        if B.tma and B.hopper:
            fence_before_tma()
        tl.debug_barrier()

    layers = ((weight0, weight1, weight2), scales, biases, (output0, output1, output2), widths)
    works = tl.cdiv(tokens, B.tokens) * count_columns(widths, B) * B.split_k
    if B.persistent:
        # Flattening lets a tile's loads overlap the previous tile's epilogue. With two
        # accumulators it would make the assembler serialize the MMAs.
        for work in tl.range(tl.program_id(0), works, tl.num_programs(0), flatten=not B.gated):
            multiply_tile(work, x_tiles, x_scales, layers, residual, flags, partials, tokens, B)
    else:
        work = tl.program_id(0)
        multiply_tile(work, x_tiles, x_scales, layers, residual, flags, partials, tokens, B)
