"""The kernels that get launched."""

import triton
import triton.language as tl

from fp8_fx.kernels.handshake import quantize_once
from fp8_fx.kernels.hopper import fence_before_tma, follow_previous_kernel
from fp8_fx.kernels.matmul import count_columns, multiply_tile
from fp8_fx.kernels.quantize import quantize_rows
from fp8_fx.kernels.routing import padded_tokens


@triton.jit(do_not_specialize=["tokens"])
def fp8_quantize(
    x: tl.tensor, x_codes: tl.tensor, x_scales: tl.tensor, x_blocks: tl.tensor, given: tl.tensor,
    tokens: tl.tensor, B: tl.constexpr,
) -> None:  # fmt: skip
    if B.hopper:
        follow_previous_kernel()
    quantize_rows(x, given, (x_codes, x_scales, x_blocks), tl.program_id(0), tokens, B)


@triton.jit(do_not_specialize=["tokens", "experts"])
def fp8_linear(
    x: tl.tensor, x_codes: tl.tensor, x_scales: tl.tensor, x_blocks: tl.tensor, given: tl.tensor,
    x_tiles: tl.tensor,
    weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor,
    output0: tl.tensor, output1: tl.tensor, output2: tl.tensor,
    scales: tl.tuple, biases: tl.tuple, widths: tl.tuple, residual: tl.tensor,
    blocks: tl.tuple, ends: tl.tensor, owners: tl.tensor, experts: tl.tensor,
    counters: tl.tensor, partials: tl.tensor, tokens: tl.tensor, B: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize `x` into `x_codes`, and multiply it with up to three weights.

    `x_tiles` is what the main loop reads: `x_codes`, or `x` for a weight-only layer. It, the
    weights and the outputs are pointers or TMA descriptors, as `B` says. What a scheme does not
    use is None.
    """
    if B.hopper:
        follow_previous_kernel()
    if B.regime == "decode":
        # Each program quantizes the token into scratch of its own, and so waits for no other.
        x_tiles += tl.program_id(0).to(tl.int64) * (B.depth * B.bits // 8)
        x_scales += tl.program_id(0)
        if B.block:
            x_blocks += tl.program_id(0) * B.blocks
        quantize_rows(x, given, (x_tiles, x_scales, x_blocks), 0, tokens, B)
    elif B.regime == "once":
        quantize_once(x, given, (x_codes, x_scales, x_blocks), counters, tokens, B)
    if B.regime != "product":
        if B.tma and B.hopper:
            fence_before_tma()
        tl.debug_barrier()

    inputs, routes = (x_tiles, x_scales, x_blocks), (ends, owners, experts)
    weights, outputs = (weight0, weight1, weight2), (output0, output1, output2)
    layers = (weights, scales, blocks, biases, outputs, widths)
    padded = padded_tokens(routes, tokens, B)
    works = tl.cdiv(padded, B.tokens) * count_columns(widths, B) * B.split_k
    if B.persistent:
        for work in tl.range(tl.program_id(0), works, tl.num_programs(0), flatten=B.flatten):
            multiply_tile(
                work, inputs, layers, routes, residual, counters, partials, tokens, padded, B
            )
    elif not B.grouped or tl.program_id(0) < works:  # The host knows only a bound for groups.
        work = tl.program_id(0)
        multiply_tile(work, inputs, layers, routes, residual, counters, partials, tokens, padded, B)
