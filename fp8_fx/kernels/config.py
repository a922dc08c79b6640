"""The compile-time constants of the kernels, which know them as `B`."""

from dataclasses import dataclass

import torch
import triton

from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.problem import Problem
from fp8_fx.kernels.tiles import Tile, count_tiles, decodes, quantizer_block

INTERPRETED = triton.knobs.runtime.interpret


@dataclass(frozen=True)
class Quantizing:
    """Those of the quantizer."""

    depth: int
    rows: int
    chunk: int
    bits: int
    block: int
    blocks: int  # in a row
    ue8m0: bool
    scale_ub: float | None
    fnuz: bool
    hopper: bool


@dataclass(frozen=True)
class Build(Quantizing):
    """Those of `fp8_linear`."""

    decodes: bool  # Tensor cores multiply 16-bit or 32-bit values, not codes.
    x_pack: int  # inputs in one element of what the main loop reads
    block_rows: int
    weights: int
    experts: int
    grouped: bool
    regime: str  # "decode", "once", or "product" where there is nothing to quantize
    tokens: int
    channels: int
    step: int
    span: int  # the part of K that one program covers
    split_k: int
    swap: bool
    tma: bool
    tma_store: bool
    store_halves: bool
    persistent: bool
    flatten: bool
    promote_every: int | None
    gain: float  # undoes a power of two by which the main loop shrinks its operands
    activation: str | None
    gated: bool


def quantizing(problem: Problem, gpu: GPU, warps: int, programs: int) -> Quantizing:
    scheme, setting = problem.scheme, problem.setting
    return Quantizing(
        problem.depth,
        *quantizer_block(problem, warps, programs),
        bits=scheme.bits,
        block=scheme.block,
        blocks=scheme.blocks_in(problem.depth),
        ue8m0=setting.ue8m0,
        scale_ub=setting.scale_ub,
        fnuz=gpu.arch == "gfx942",
        hopper=gpu.capability >= 90 and not INTERPRETED,
    )


def build_for(problem: Problem, gpu: GPU, tile: Tile) -> Build:
    scheme, widths = problem.scheme, problem.output_widths
    regime = "decode" if tile.decode else "once"
    if problem.prequantized or not scheme.quantizes_input:
        regime = "product"
    count = count_tiles(problem.tokens, widths, tile.tokens, tile.channels) * tile.split_k
    programs = min(count * max(problem.experts, 1), gpu.processors)
    shared = quantizing(problem, gpu, tile.warps, programs)
    if scheme.quantizes_input:
        gain = 4.0 if shared.fnuz and not decodes(problem, gpu) else 1.0
    else:  # Shrunken codes overflow the sum only where the result overflows.
        gain = 1.0 if problem.input_dtype == torch.float16 else 2.0**24
    aligned = all(width * problem.dtype.itemsize % 16 == 0 for width in widths)
    # Blockwise moves its sum to fp32 after each block in any case.
    precise = gpu.capability == 90 and not problem.setting.fast_accum and not scheme.block
    return Build(
        **vars(shared),
        decodes=decodes(problem, gpu),
        x_pack=8 // scheme.bits if scheme.quantizes_input else 1,
        block_rows=1 if problem.blocks_by_row else scheme.block_rows,
        weights=len(problem.widths),
        experts=problem.experts,
        grouped=problem.grouped,
        regime=regime,
        tokens=tile.tokens,
        channels=tile.channels,
        step=tile.step,
        span=-(-problem.depth // (tile.step * tile.split_k)) * tile.step,
        split_k=tile.split_k,
        swap=tile.swap,
        tma=tile.tma,
        # A residual's tile is staged in shared memory too, and both would not fit. A whole
        # tile would run into the next expert's tokens.
        tma_store=tile.persistent and aligned and not (problem.residual or problem.experts),
        store_halves=tile.channels * (2 if problem.gated else 1) > 128,
        persistent=tile.persistent,
        # Flattening lets a tile's loads overlap the previous tile's epilogue. With two
        # accumulators it would make the assembler serialize the MMAs.
        flatten=not (problem.gated or scheme.block),
        promote_every=min(tile.step, 128) if precise else None,
        gain=gain,
        activation=problem.activation,
        gated=problem.gated,
    )
