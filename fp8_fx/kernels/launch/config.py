"""The compile-time constants of the kernels, which know them as `CFG`."""

import importlib
import math
from dataclasses import dataclass, field, replace

import torch
import triton

from fp8_fx.compat.inductor import source_hash
from fp8_fx.formats.format import Format, ceil_div
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launch.tiles import Tile, count_tiles, main_loop, quantizer_tile, stores_values
from fp8_fx.kernels.problem import Norm, Problem

INTERPRETED = triton.knobs.runtime.interpret


@dataclass(frozen=True, kw_only=True)
class QuantizerConfig:
    format: Format  # of the weights; each token gets that of one of their rows
    K: int
    ROWS: int  # A program quantizes ROWS × COLUMNS values at a time.
    COLUMNS: int
    scale_ub: float | None
    norm: Norm | None
    experts: int
    grouped: bool
    scale_by_expert: bool
    rotation: int  # inputs in a group; 1 for none
    shrink: int  # Rotated values come out divided by this.
    integer: bool  # Codes and their sums are whole numbers.
    fnuz: bool
    casts_in_ptx: bool  # On sm_89, Triton 3.6 casts to e4m3 through fp16, which rounds twice.
    dependent_launch: bool
    # How a quantized input differs from its format, where one launch writes and reads it.
    stores_values: bool = False  # 16-bit values in place of codes and block scales
    stores_fnuz: bool = False
    transposes_scales: bool = False  # Block scales are [K / block size, M].
    # The format's Triton functions. Triton's cache does not look inside them, hence `source`.
    decode: triton.JITFunction = field(compare=False, repr=False)
    encode: triton.JITFunction = field(compare=False, repr=False)
    multiply: triton.JITFunction = field(compare=False, repr=False)
    source: str


@dataclass(frozen=True, kw_only=True)
class Config(QuantizerConfig):
    # Who quantizes the input: "each" program for itself, "all" of them together before any tile,
    # each as its tiles need it ("lazy"), or "none".
    quantizers: str
    dequantizes: bool  # Tensor cores multiply 16-bit or 32-bit values, not codes.
    x_packing: int  # inputs in one element of what the main loop reads
    block_rows: int  # rows of a weight that share a block scale
    weights: int
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    SPAN_K: int  # the part of K that one program covers
    SPLIT_K: int
    swap: bool
    tma: bool
    tma_store: bool
    store_halves: bool
    persistent: bool
    flatten: bool
    promote_every: int | None  # FP8 tensor cores hand their sum over to fp32 after so many terms.
    promotes_steps: bool  # The same after each step, where the instruction cannot do it.
    unit_scaled_mma: bool  # FP8 codes go through the block-scaled instruction, with scales of one.
    unpacks_pairs: bool  # Weights become 16-bit values two at a time, in inline PTX.
    waits_for_stores: bool  # On AMD, a barrier does not wait for a wave's stores.
    scale_stages: int | None  # Block scales are pipelined too, not only what tensor cores read.
    prefetch: bool
    swizzled: bool
    gain: float  # undoes a power of two by which the main loop shrinks its operands
    activation: str | None
    gated: bool


def quantizer_config(problem: Problem, gpu: GPU, num_warps: int, programs: int) -> QuantizerConfig:
    steps = importlib.import_module(f"fp8_fx.kernels.triton.formats.{problem.format.kernels}")
    rows, columns = quantizer_tile(problem, num_warps, programs)
    rotation = problem.format.rotation(problem.K)
    shrink, scale_ub = math.isqrt(rotation), problem.setting.scale_ub
    return QuantizerConfig(
        format=problem.format,
        K=problem.K,
        ROWS=rows,
        COLUMNS=columns,
        scale_ub=None if scale_ub is None else scale_ub / shrink,
        rotation=rotation,
        shrink=shrink,
        integer=problem.format.code.is_integer and not problem.weight_only,
        norm=problem.norm,
        experts=problem.experts,
        grouped=problem.grouped,
        scale_by_expert=problem.scale_by_expert,
        fnuz=gpu.architecture.fnuz,
        casts_in_ptx=gpu.capability == 89 and not INTERPRETED,
        dependent_launch=gpu.architecture.dependent_launch and not INTERPRETED,
        decode=steps.decode,
        encode=steps.encode,
        multiply=steps.multiply,
        source=source_hash("kernels")[:16],
    )


def _who_quantizes(problem: Problem, tile: Tile) -> str:
    if not problem.quantizes:
        return "none"
    if tile.private_input:
        return "each"
    return "lazy" if tile.lazy_input else "all"


def _gain(problem: Problem, gpu: GPU) -> float:
    if problem.weight_only:  # Shrunken codes overflow the sum only where the result overflows.
        return 1.0 if problem.input_dtype == torch.float16 else problem.format.weight_only_gain
    # Read as fnuz, each of the two operands has half its value.
    reads_as_fnuz = gpu.architecture.fnuz and problem.format.tensor_cores == "fp8"
    return 4.0 if reads_as_fnuz else 1.0


def _unpacks_pairs(problem: Problem, gpu: GPU) -> bool:
    if gpu.capability < 80:
        return False
    if problem.format.is_microscaled:  # A quantized input is multiplied in 16 bits too.
        return not problem.weight_only or problem.input_dtype.itemsize == 2
    casts_quickly = gpu.has_fp8 and not problem.format.code.is_integer
    return problem.input_dtype.itemsize == 2 and not casts_quickly


def config_for(problem: Problem, gpu: GPU, tile: Tile) -> Config:
    format, architecture = problem.format, gpu.architecture
    loop, quantizers = main_loop(problem, gpu), _who_quantizes(problem, tile)
    works = count_tiles(problem.M, problem.output_Ns, tile) * tile.split_k
    programs = min(works * max(problem.experts, 1), gpu.processors)
    x_is_values = stores_values(problem, gpu)
    quantizer = replace(
        quantizer_config(problem, gpu, tile.num_warps, programs),
        stores_values=x_is_values,
        stores_fnuz=architecture.fnuz and problem.quantizes and not x_is_values,
        transposes_scales=loop == "blockwise" and quantizers in ("all", "lazy"),
    )
    outputs_are_aligned = all(N * problem.dtype.itemsize % 16 == 0 for N in problem.output_Ns)
    promotes = loop == "precise" and architecture.short_accumulator
    pipelines_scales = tile.swizzled or (loop == "blockwise" and architecture.async_mma)
    return Config(
        **vars(quantizer),
        quantizers=quantizers,
        dequantizes=loop == "dequantized",
        x_packing=1 if problem.weight_only or x_is_values else format.code.packing,
        block_rows=problem.block_rows,
        weights=len(problem.Ns),
        BLOCK_M=tile.BLOCK_M,
        BLOCK_N=tile.BLOCK_N,
        BLOCK_K=tile.BLOCK_K,
        SPAN_K=ceil_div(problem.K, tile.BLOCK_K * tile.split_k) * tile.BLOCK_K,
        SPLIT_K=tile.split_k,
        swap=tile.swap,
        tma=tile.tma,
        # A residual's tile is staged in shared memory too, and both would not fit. A whole
        # tile would run into the next expert's tokens.
        tma_store=(
            tile.persistent and outputs_are_aligned and not (problem.residual or problem.experts)
        ),
        store_halves=tile.BLOCK_N * (2 if problem.gated else 1) > 128,
        persistent=tile.persistent,
        # Flattening lets a tile's loads overlap the previous tile's epilogue. With two
        # accumulators it would make the assembler serialize the MMAs.
        flatten=not (problem.gated or format.block_size or tile.lazy_input),
        promote_every=min(tile.BLOCK_K, 128) if promotes else None,
        promotes_steps=promotes and not architecture.async_mma,
        unit_scaled_mma=architecture.prefers_scaled_mma,
        unpacks_pairs=_unpacks_pairs(problem, gpu),
        waits_for_stores=not gpu.capability and not INTERPRETED,
        scale_stages=tile.num_stages if pipelines_scales else None,
        prefetch=tile.prefetch,
        swizzled=tile.swizzled,
        gain=_gain(problem, gpu),
        activation=problem.activation,
        gated=problem.gated,
    )
