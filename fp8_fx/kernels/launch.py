"""Launchers: they decide what they can for a problem once, and do the rest on each call."""

from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8_fx.kernels.config import Quantizing, build_for, quantizing
from fp8_fx.kernels.counters import counters_for
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.linear import fp8_linear, fp8_quantize
from fp8_fx.kernels.problem import E2M1_PAIRS, E4M3, MAX_SIBLINGS, Operands, Problem
from fp8_fx.kernels.tiles import Tile, count_tiles

VERSION = triton.__version__
# Triton reports a failed compiler pass or module load as a RuntimeError.
BUILD_ERRORS = (triton.TritonError, RuntimeError)


def _options(constants: Quantizing, **options: int) -> dict[str, int]:
    return {**options, "launch_pdl": True} if constants.hopper else options


def _scratch(x: Tensor, rows: int, constants: Quantizing) -> tuple[Tensor, Tensor, Tensor | None]:
    """Room for the codes, scales and block scales of `rows` tokens."""
    codes, blocks = (E2M1_PAIRS, E4M3) if constants.bits == 4 else (E4M3, torch.float32)
    return (
        x.new_empty((rows, constants.depth * constants.bits // 8), dtype=codes),
        x.new_empty((rows, 1), dtype=torch.float32),
        x.new_empty((rows, constants.blocks), dtype=blocks) if constants.block else None,
    )


def _as_bytes(tensor: Any) -> Any:
    """Triton refuses e4m3 pointers on cards whose FP8 is another format or absent."""
    return tensor.view(torch.uint8) if tensor is not None and tensor.dtype == E4M3 else tensor


class Quantizer:
    """The first launch of the `split` and `scaled_mm` paths."""

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        warps = 4 if problem.depth <= 4096 else 8
        constants = quantizing(problem, gpu, warps, problem.tokens)
        self.constants = replace(constants, rows=max(min(2048 // constants.chunk, 8), 1))
        self.options = _options(constants, num_warps=warps)
        self.needless = problem.prequantized

    def __call__(self, operands: Operands) -> Operands:
        x, constants = operands.x, self.constants
        if self.needless:
            return operands
        tokens = x.numel() // constants.depth
        scratch = codes, scales, blocks = _scratch(x, tokens, constants)
        fp8_quantize[(-(-tokens // constants.rows),)](
            x, *(map(_as_bytes, scratch) if constants.fnuz else scratch), operands.x_scale,
            tokens, constants, **self.options,
        )  # fmt: skip
        return operands._replace(x=codes.view(*x.shape[:-1], -1), x_scale=scales, x_blocks=blocks)


class Fused:
    """One launch. It quantizes too, unless the input is codes or the scheme leaves it alone."""

    def __init__(self, problem: Problem, gpu: GPU, tile: Tile) -> None:
        self.problem, self.gpu, self.tile = problem, gpu, tile
        self.widths = problem.output_widths
        self.build = build_for(problem, gpu, tile)
        self.options = _options(self.build, num_warps=tile.warps, num_stages=tile.stages)
        if self.build.block and 0 < gpu.capability < 90:
            self.options["maxnreg"] = 255  # Left to itself, the assembler spills to gain occupancy.
        self.columns = count_tiles(1, self.widths, 1, tile.channels) * tile.split_k
        self.as_bytes = self.build.fnuz or not gpu.has_fp8
        self.weight_only = not problem.scheme.quantizes_input

    def __call__(self, operands: Operands) -> list[Tensor]:
        x, codes, scales, biases, x_scales, residual, blocks, x_blocks, ends, owners = operands
        build = self.build
        tokens = x.numel() // x.shape[-1]
        leading = x.shape[:-1]
        outputs = [x.new_empty((*leading, n), dtype=self.problem.dtype) for n in self.widths]
        heights, experts = -(-tokens // build.tokens), None
        if build.experts:  # Each expert with tokens may end in a partly filled tile.
            experts = len(codes[0])
            heights = min(heights + experts - 1, tokens) if build.grouped else tokens
        works = heights * self.columns

        x_codes, given, counters, partials = x, None, None, None
        if self.weight_only:  # It may stand in for a scheme that has a static scale.
            x_scales = None
        elif build.regime != "product":
            given, rows = x_scales, works if build.regime == "decode" else tokens
            x_codes, x_scales, x_blocks = _scratch(x, rows, build)
        if build.regime == "once" or build.split_k > 1:
            counters = counters_for(x.device)
        if build.split_k > 1:
            partials = x.new_empty(works * build.tokens * build.channels, dtype=torch.float32)
        if self.as_bytes:
            codes, blocks = [*map(_as_bytes, codes)], [*map(_as_bytes, blocks)]
            x_codes, x_blocks = _as_bytes(x_codes), _as_bytes(x_blocks)

        x_tiles: Any = x_codes
        weights: list[Any] = list(codes)
        stores: list[Any] = outputs
        if build.tma:
            x_tiles = _describe(x_codes, build.tokens, build.step // build.x_pack)
            step = build.step * build.bits // 8
            weights = [_describe(each, build.channels, step) for each in codes]
        if build.tma_store:
            channels = build.channels // 2 if build.store_halves else build.channels
            stores = [_describe(each, build.tokens, channels) for each in outputs]
        absent = [None] * MAX_SIBLINGS
        fp8_linear[(min(works, self.gpu.processors) if build.persistent else works,)](
            x if build.regime != "product" else None, x_codes, x_scales, x_blocks, given, x_tiles,
            *weights, *absent[len(weights) :], *stores, *absent[len(stores) :],
            tuple(scales), tuple(biases), self.widths, residual, tuple(blocks or absent),
            ends, owners, experts, counters, partials, tokens, build, **self.options,
        )  # fmt: skip
        return outputs


class Split:
    """Two launches from the same pieces, with no handshake: the fallback and the race oracle."""

    def __init__(self, problem: Problem, gpu: GPU, tile: Tile) -> None:
        self.quantize = Quantizer(problem, gpu)
        codes = E2M1_PAIRS if problem.scheme.bits == 4 else E4M3
        self.multiply = Fused(replace(problem, input_dtype=codes), gpu, tile)
        self.tile = tile

    def __call__(self, operands: Operands) -> list[Tensor]:
        return self.multiply(self.quantize(operands))


def _describe(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    width = tensor.shape[-1]
    return TensorDescriptor(tensor, [tensor.numel() // width, width], [width, 1], [rows, columns])
