"""Launchers: they decide what they can for a problem once, and do the rest on each call."""

from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8_fx.formats.format import Quantized, as_bytes
from fp8_fx.kernels.config import QuantizerConfig, config_for, quantizer_config
from fp8_fx.kernels.counters import counters_for
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.linear import fp8_linear, fp8_quantize
from fp8_fx.kernels.problem import MAX_SIBLINGS, Operands, Problem
from fp8_fx.kernels.tiles import Tile, count_tiles

VERSION = triton.__version__
# Triton reports a failed compiler pass or module load as a RuntimeError.
BUILD_ERRORS = (triton.TritonError, RuntimeError)


def _options(config: QuantizerConfig, **options: int) -> dict[str, int]:
    return {**options, "launch_pdl": True} if config.dependent_launch else options


def _scratch(problem: Problem, rows: int, device: torch.device) -> Quantized:
    assert problem.setting.input_format is not None
    return problem.setting.input_format.empty((rows, problem.K), device)


def _for_triton(tensor: Tensor | None, gpu: GPU) -> Any:
    """Triton refuses e4m3 pointers on GPUs whose FP8 is another format or absent."""
    refuses = gpu.architecture.fnuz or not gpu.has_fp8
    return as_bytes(tensor) if refuses and tensor is not None else tensor


class Quantizer:
    """The first launch of the `split` and `scaled_mm` paths."""

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        num_warps = 4 if problem.K <= 4096 else 8
        config = quantizer_config(problem, gpu, num_warps, problem.M)
        self.config = replace(config, ROWS=max(min(2048 // config.COLUMNS, 8), 1))
        self.problem, self.gpu, self.options = problem, gpu, _options(config, num_warps=num_warps)

    def __call__(self, operands: Operands) -> Operands:
        if self.problem.prequantized:
            return operands
        x, M = operands.x, operands.x.numel() // self.problem.K
        scratch = _scratch(self.problem, M, x.device)
        fp8_quantize[(-(-M // self.config.ROWS),)](
            x=x,
            x_codes=_for_triton(scratch.codes, self.gpu),
            x_scales=scratch.scale,
            x_block_scales=_for_triton(scratch.block_scales, self.gpu),
            tensor_scale=operands.x_scale,
            M=M,
            CFG=self.config,
            **self.options,
        )
        return operands.with_input(scratch._replace(codes=scratch.codes.view(*x.shape[:-1], -1)))


class Fused:
    """One launch. It quantizes too, unless the input is codes or the scheme leaves it alone."""

    def __init__(self, problem: Problem, gpu: GPU, tile: Tile) -> None:
        self.problem, self.gpu, self.tile = problem, gpu, tile
        self.config = config_for(problem, gpu, tile)
        self.options = _options(self.config, num_warps=tile.num_warps, num_stages=tile.num_stages)
        if problem.format.block_size and 0 < gpu.capability < 90:
            self.options["maxnreg"] = 255  # Left to itself, the assembler spills to gain occupancy.
        self.columns = count_tiles(1, problem.output_Ns, tile) * tile.split_k

    def __call__(self, operands: Operands) -> list[Tensor]:
        problem, config, gpu, x = self.problem, self.config, self.gpu, operands.x
        M = x.numel() // x.shape[-1]
        outputs = [x.new_empty((*x.shape[:-1], N), dtype=problem.dtype) for N in problem.output_Ns]
        rows, experts = -(-M // config.BLOCK_M), None
        if config.experts:  # Each expert with tokens may end in a partly filled tile.
            experts = len(operands.codes[0])
            rows = min(rows + experts - 1, M) if config.grouped else M
        works = rows * self.columns

        quantizes, quantized = config.quantizers != "none", operands
        if quantizes:
            scratch = _scratch(problem, works if config.quantizers == "each" else M, x.device)
            quantized = operands.with_input(scratch)
        x_codes = x_tiles = _for_triton(quantized.x, gpu)
        weights = operands.weights(problem.format)
        codes = [_for_triton(each.codes, gpu) for each in weights]
        stores: list[Any] = outputs
        if config.tma:
            x_tiles = _describe(x_codes, config.BLOCK_M, config.BLOCK_K // config.x_packing)
            step = config.BLOCK_K // problem.format.code.packing
            codes = [_describe(each, config.BLOCK_N, step) for each in codes]
        if config.tma_store:
            width = config.BLOCK_N // 2 if config.store_halves else config.BLOCK_N
            stores = [_describe(each, config.BLOCK_M, width) for each in outputs]
        splits, absent = config.SPLIT_K > 1, [None] * MAX_SIBLINGS
        partials = works * config.BLOCK_M * config.BLOCK_N
        fp8_linear[(min(works, gpu.processors) if config.persistent else works,)](
            x=x if quantizes else None,
            x_codes=x_codes,
            # A weight-only scheme may stand in for one that has a static scale.
            x_scales=None if problem.weight_only else quantized.x_scale,
            x_block_scales=_for_triton(quantized.x_block_scales, gpu),
            tensor_scale=operands.x_scale if quantizes else None,
            x_tiles=x_tiles,
            **dict(zip(("weight0", "weight1", "weight2"), codes + absent, strict=False)),
            **dict(zip(("output0", "output1", "output2"), stores + absent, strict=False)),
            scales=tuple(operands.scales),
            biases=tuple(operands.biases),
            Ns=problem.output_Ns,
            residual=operands.residual,
            block_scales=tuple(_for_triton(each.block_scales, gpu) for each in weights),
            ends=operands.ends,
            owners=operands.owners,
            experts=experts,
            counters=counters_for(x.device) if splits or config.quantizers == "all" else None,
            partials=x.new_empty(partials, dtype=torch.float32) if splits else None,
            M=M,
            CFG=config,
            **self.options,
        )
        return outputs


class Split:
    """Two launches from the same pieces, with no handshake: the fallback and the race oracle."""

    def __init__(self, problem: Problem, gpu: GPU, tile: Tile) -> None:
        self.quantize, self.tile = Quantizer(problem, gpu), tile
        self.multiply = Fused(replace(problem, input_dtype=problem.format.code.dtype), gpu, tile)

    def __call__(self, operands: Operands) -> list[Tensor]:
        return self.multiply(self.quantize(operands))


def _describe(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    width = tensor.shape[-1]
    return TensorDescriptor(tensor, [tensor.numel() // width, width], [width, 1], [rows, columns])
