"""The kernels that get launched. What a scheme or a call does not use is None."""

import triton
import triton.language as tl

from fp8_fx.kernels.triton.handshake import (
    begin_reading,
    finish_lazily,
    follow_previous_kernel,
    quantize_lazily,
    quantize_together,
)
from fp8_fx.kernels.triton.matmul import (
    Layers,
    count_columns,
    locate,
    multiply_tile,
    prefetch_weights,
)
from fp8_fx.kernels.triton.quantize import Source, Tokens, chunk, quantize_rows
from fp8_fx.kernels.triton.routing import Routing, padded_tokens


@triton.jit(do_not_specialize=["M", "experts", "sample_M"])
def fp8_quantize(
    x: tl.tensor,  # float [M, K]
    x_codes: tl.tensor,  # written: codes [M, K / packing]
    x_scales: tl.tensor,  # written: fp32 [M]
    x_block_scales: tl.tensor,  # written: [M, K / block size]
    tensor_scale: tl.tensor,  # fp32 [1] or [experts], the scale in a per-tensor format
    # These three are as in `fp8_linear`, and None unless each expert has a scale of its own.
    ends: tl.tensor,
    owners: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,  # int32
    norm_weight: tl.tensor,  # float [K], or [samples, K]
    norm_bias: tl.tensor,  # the same
    sample_M: tl.tensor,  # int32: the tokens of one sample
    CFG: tl.constexpr,
) -> None:
    if CFG.dependent_launch:
        follow_previous_kernel()
    scratch = Tokens(x_codes, x_scales, x_block_scales)
    routing = Routing(ends, owners, experts, M)
    source = Source(x, tensor_scale, norm_weight, norm_bias, sample_M, routing)
    quantize_rows(source, scratch, tl.program_id(0), M, CFG)


@triton.jit(do_not_specialize=["N"])
def fp8_dequantize(
    codes: tl.tensor,  # [N, K / packing]
    scales: tl.tensor,  # fp32 [N]
    block_scales: tl.tensor,  # [N / BLOCK_ROWS, K / block size]
    values: tl.tensor,  # written: float [N, K]
    N: tl.tensor,  # int32
    BLOCK_ROWS: tl.constexpr,
    CFG: tl.constexpr,
) -> None:
    if CFG.dependent_launch:
        follow_previous_kernel()
    CHUNKS: tl.constexpr = (CFG.K + CFG.COLUMNS - 1) // CFG.COLUMNS
    rows = tl.program_id(0) // CHUNKS * CFG.ROWS + tl.arange(0, CFG.ROWS)
    start = tl.program_id(0) % CHUNKS * CFG.COLUMNS
    sizes = None
    if block_scales is not None:
        height = tl.cdiv(N, BLOCK_ROWS)
        at, inside = chunk(
            block_scales, rows // BLOCK_ROWS, height, start, CFG.format.block_size, CFG
        )
        sizes = tl.load(at, inside, 0.0)
    at, inside = chunk(codes, rows, N, start, CFG.format.code.packing, CFG)
    decoded = CFG.decode(tl.load(at, inside, 0.0), sizes, CFG).to(tl.float32)
    decoded *= tl.load(scales + rows, rows < N, 0.0)[:, None]
    at, inside = chunk(values, rows, N, start, 1, CFG)
    tl.store(at, decoded.to(values.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["M", "experts", "sample_M"])
def fp8_linear(
    # The input, as in `fp8_quantize`. If this launch does not quantize, `x` is None.
    x: tl.tensor,
    x_codes: tl.tensor,
    x_scales: tl.tensor,
    x_block_scales: tl.tensor,
    tensor_scale: tl.tensor,
    # These seven are pointers or TMA descriptors, as `CFG` says.
    x_tiles: tl.tensor,  # what the main loop reads: `x_codes`, or floats in a weight-only scheme
    weight0: tl.tensor,  # codes [N, K / packing]. Experts are stacked along N.
    weight1: tl.tensor,
    weight2: tl.tensor,
    output0: tl.tensor,  # float [M, N]
    output1: tl.tensor,
    output2: tl.tensor,
    scales: tl.tuple,  # for each weight: fp32 [N]
    biases: tl.tuple,  # for each weight: float [N] or [experts, N]
    Ns: tl.tuple,  # for each output: int32
    residual: tl.tensor,  # float [M, N]
    block_scales: tl.tuple,  # for each weight: [N / block rows, K / block size]
    ends: tl.tensor,  # int32 [experts]: where each expert's tokens end, if they are sorted
    owners: tl.tensor,  # int32 [M]: each token's expert
    experts: tl.tensor,  # int32
    counters: tl.tensor,  # int32 [512], as `counter_layout.py` lays them out
    partials: tl.tensor,  # scratch for split K: fp32 [programs, BLOCK_M, BLOCK_N]
    M: tl.tensor,  # int32
    norm_weight: tl.tensor,  # float [K], or [samples, K]
    norm_bias: tl.tensor,  # the same
    sample_M: tl.tensor,  # int32: the tokens of one sample
    CFG: tl.constexpr,
) -> None:
    """Quantize `x`, multiply it with up to three weights, and apply the epilogue."""
    weights, outputs = (weight0, weight1, weight2), (output0, output1, output2)
    routing = Routing(ends, owners, experts, M)
    source = Source(x, tensor_scale, norm_weight, norm_bias, sample_M, routing)
    scratch = Tokens(x_codes, x_scales, x_block_scales)
    if CFG.prefetch:
        prefetch_weights(weights, Ns, M, CFG)
    if CFG.dependent_launch:
        follow_previous_kernel()
    if CFG.quantizers == "each":
        # Each program quantizes the token into scratch of its own, and so waits for no other.
        x_tiles += tl.program_id(0).to(tl.int64) * (CFG.K // CFG.x_packing)
        x_scales += tl.program_id(0)
        if x_block_scales is not None:
            x_block_scales += tl.program_id(0) * tl.cdiv(CFG.K, CFG.format.block_size)
        quantize_rows(source, Tokens(x_tiles, x_scales, x_block_scales), 0, M, CFG)
        begin_reading(CFG)
    elif CFG.quantizers == "all":
        quantize_together(source, scratch, counters, M, CFG)
        begin_reading(CFG)

    tokens = Tokens(x_tiles, x_scales, x_block_scales)
    layers = Layers(weights, scales, block_scales, biases, outputs, Ns, residual)
    padded_M = padded_tokens(routing, CFG)
    works = tl.cdiv(padded_M, CFG.BLOCK_M) * count_columns(Ns, CFG) * CFG.SPLIT_K
    if CFG.persistent:
        for work in tl.range(tl.program_id(0), works, tl.num_programs(0), flatten=CFG.flatten):
            if CFG.quantizers == "lazy":
                quantize_lazily(source, scratch, counters, locate(work, M, Ns, CFG)[0], M, CFG)
            multiply_tile(work, tokens, layers, routing, counters, partials, padded_M, CFG)
    elif not CFG.grouped or tl.program_id(0) < works:  # The host knows only a bound for groups.
        work = tl.program_id(0)
        if CFG.quantizers == "lazy":
            quantize_lazily(source, scratch, counters, locate(work, M, Ns, CFG)[0], M, CFG)
        multiply_tile(work, tokens, layers, routing, counters, partials, padded_M, CFG)
    if CFG.quantizers == "lazy":
        finish_lazily(counters)
