"""Launchers: they decide what they can for a problem once, and do the rest on each call."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fp8_fx.compat.tensors import allocator
from fp8_fx.kernels.config import config_for, quantizer_config
from fp8_fx.kernels.counters import counters_for
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launcher import Launcher, Pointer, descriptor
from fp8_fx.kernels.linear import fp8_linear, fp8_quantize
from fp8_fx.kernels.problem import MAX_SIBLINGS, Operands, Problem, output_layouts
from fp8_fx.kernels.tiles import Tile, count_tiles

VERSION = triton.__version__
# Triton reports a failed compiler pass or module load as a RuntimeError.
BUILD_ERRORS = (triton.TritonError, RuntimeError)


class Quantizer(Launcher):
    """The first launch of the `split` and `scaled_mm` paths."""

    kernel = fp8_quantize

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        num_warps = 4 if problem.K <= 4096 else 8
        config = quantizer_config(problem, gpu, num_warps, problem.M)
        self.config = replace(config, ROWS=max(min(2048 // config.COLUMNS, 8), 1))
        super().__init__(problem, gpu, num_warps=num_warps)

    def __call__(self, operands: Operands) -> Operands:
        return (
            operands if self.problem.prequantized else self.joined(operands, self.launch(operands))
        )

    def joined(self, operands: Operands, written: Sequence[Any]) -> Operands:
        return operands._replace(x=written[0], x_scale=written[1], x_block_scales=written[2])

    def allocate(self, operands: Operands) -> tuple[int, Sequence[Any]]:
        format, x = self.problem.setting.input_format, operands.x
        assert format is not None
        quantized = format.empty(x.shape if x.ndim > 1 else (1, *x.shape), x.device)
        return x.numel() // self.problem.K, quantized[1:4]

    def arguments(self, operands: Operands, made: Any, pointer: Pointer) -> tuple[int, list[Any]]:
        M, (codes, scales, block_scales) = made
        return -(-M // self.config.ROWS), [
            pointer(operands.x),
            pointer(codes, self.code),
            pointer(scales),
            None if block_scales is None else pointer(block_scales, self.block_scale),
            None if operands.x_scale is None else pointer(operands.x_scale),
            M,
            *self.norm_arguments(operands, M, pointer),
            self.config,
        ]


class _Plan(NamedTuple):
    """The sizes of a launch with M tokens."""

    M: int
    programs: int
    experts: int | None
    # Where the row scales, the block scales and split K's parts start in scratch, and its size.
    offsets: tuple[int, int, int, int]


class Fused(Launcher):
    """One launch. It quantizes too, unless the input is codes or the scheme leaves it alone."""

    kernel = fp8_linear

    def __init__(self, problem: Problem, gpu: GPU, tile: Tile) -> None:
        config = self.config = config_for(problem, gpu, tile)
        super().__init__(problem, gpu, num_warps=tile.num_warps, num_stages=tile.num_stages)
        self.tile, self.Ns, self.quantizes = tile, problem.output_Ns, config.quantizers != "none"
        self.cooperates = config.SPLIT_K > 1 or config.quantizers in ("all", "lazy")
        # What the main loop reads the input as.
        self.x_dtype = problem.input_dtype if problem.weight_only else self.code
        self.x_dtype = problem.format.exact_dtype if config.stores_values else self.x_dtype
        self.x_has_blocks = problem.format.block_size and not (
            problem.weight_only or config.stores_values
        )
        self.plan = functools.lru_cache(1024)(self._plan)

    def __call__(self, operands: Operands) -> list[Tensor]:
        return self.launch(operands)[2:]  # type: ignore[return-value]

    def _plan(
        self, shape: torch.Size, device: torch.device, experts: int | None
    ) -> tuple[Any, ...]:
        """For an input of `shape`, with what it takes to allocate scratch and the outputs."""
        config, K, M = self.config, self.problem.K, math.prod(shape[:-1])
        rows = -(-M // config.BLOCK_M)
        if experts:  # Each expert with tokens may end in a partly filled tile.
            rows = min(rows + experts - 1, M) if config.grouped else M
        works = rows * count_tiles(1, self.Ns, self.tile) * config.SPLIT_K
        tokens = {"none": 0, "each": works}.get(config.quantizers, M)
        sizes = (
            tokens * K // config.x_packing * self.x_dtype.itemsize,
            tokens * 4,
            tokens * self.problem.format.blocks_in(K) * self.block_scale.itemsize,
            works * config.BLOCK_M * config.BLOCK_N * 4 if config.SPLIT_K > 1 else 0,
        )
        offsets: Any = tuple(itertools.accumulate(-(-size // 256) * 256 for size in sizes))
        programs = min(works, self.gpu.processors) if config.persistent else works
        scratch = ((offsets[3],), (1,), torch.uint8) if offsets[3] else None
        plan, outputs = _Plan(M, programs, experts, offsets), output_layouts(self.problem, shape)
        return plan, device, allocator(device.type), scratch, outputs

    def allocate(self, operands: Operands) -> tuple[_Plan, list[Any]]:
        """Scratch, counters, and then the outputs."""
        x = operands.x
        experts = operands.codes[0].shape[0] if self.problem.experts else None
        plan, device, empty, scratch, outputs = self.plan(x.shape, x.device, experts)
        written = [scratch and empty(*scratch), counters_for(device) if self.cooperates else None]
        for layout in outputs:
            written.append(empty(*layout))
        return plan, written

    def arguments(self, operands: Operands, made: Any, pointer: Pointer) -> tuple[int, list[Any]]:
        (M, programs, experts, offsets), (scratch, counters, *outputs) = made
        x, codes, scales, biases, x_scale, residual, block_scales, x_blocks, ends, owners, *_ = (
            operands
        )
        config, code, block_scale = self.config, self.code, self.block_scale
        # A weight-only scheme may stand in for one that has a static scale.
        x_scale = None if x_scale is None or self.problem.weight_only else pointer(x_scale)
        if self.quantizes:
            inputs = [
                pointer(x),
                pointer(scratch, self.x_dtype),
                pointer(scratch, torch.float32, offsets[0]),
                pointer(scratch, block_scale, offsets[1]) if self.x_has_blocks else None,
                x_scale,
            ]
        else:
            x_blocks = None if x_blocks is None else pointer(x_blocks, block_scale)
            inputs = [None, pointer(x, self.x_dtype), x_scale, x_blocks, None]
        x_tiles, weights = inputs[1], [pointer(each, code) for each in codes]
        stores = [pointer(each) for each in outputs]
        if config.tma:
            K, step, packing = config.K, config.BLOCK_K, config.x_packing
            x_tiles = descriptor(
                x_tiles, self.x_dtype, M, K // packing, config.BLOCK_M, step // packing
            )
            packing = config.format.code.packing
            weights = [
                descriptor(
                    each, code, N * (experts or 1), K // packing, config.BLOCK_N, step // packing
                )
                for each, N in zip(weights, self.problem.Ns, strict=True)
            ]
        if config.tma_store:
            width = config.BLOCK_N // 2 if config.store_halves else config.BLOCK_N
            stores = [
                descriptor(each, self.problem.dtype, M, N, config.BLOCK_M, width)
                for each, N in zip(stores, self.Ns, strict=True)
            ]
        absent = [None] * MAX_SIBLINGS
        return programs, [
            *inputs,
            x_tiles,
            *(weights + absent)[:MAX_SIBLINGS],
            *(stores + absent)[:MAX_SIBLINGS],
            tuple(map(pointer, scales)),
            tuple([None if each is None else pointer(each) for each in biases]),
            self.Ns,
            None if residual is None else pointer(residual),
            tuple(
                [pointer(each, block_scale) for each in block_scales] if block_scales else absent
            ),
            None if ends is None else pointer(ends),
            None if owners is None else pointer(owners),
            experts,
            None if counters is None else pointer(counters),
            pointer(scratch, torch.float32, offsets[2]) if config.SPLIT_K > 1 else None,
            M,
            *self.norm_arguments(operands, M, pointer),
            config,
        ]


class Split:
    """Two launches from the same pieces, with no handshake: the fallback and the race oracle."""

    def __init__(self, problem: Problem, gpu: GPU, tile: Tile) -> None:
        self.quantize, self.tile = Quantizer(problem, gpu), tile
        quantized = replace(problem, input_dtype=problem.format.code.dtype, norm=None)
        self.multiply = Fused(quantized, gpu, tile)

    def __call__(self, operands: Operands) -> list[Tensor]:
        outputs = self.multiply(self._arranged(self.quantize(operands)))
        return outputs if operands.x.ndim > 1 else [y.view(-1) for y in outputs]

    def build(self, operands: Operands) -> list[Any]:
        if self.quantize.problem.prequantized:
            return self.multiply.build(self._arranged(operands))
        quantized = self._arranged(
            self.quantize.joined(operands, self.quantize.allocate(operands)[1])
        )
        return self.quantize.build(operands) + self.multiply.build(quantized)

    def _arranged(self, operands: Operands) -> Operands:
        if not self.tile.swizzled:
            return operands
        assert operands.x_block_scales is not None
        return operands._replace(
            block_scales=[_swizzle(each, self.tile) for each in operands.block_scales],
            x_block_scales=_swizzle(operands.x_block_scales, self.tile),
        )


def _swizzle(scales: Tensor, tile: Tile) -> Tensor:
    """Block scales in the pieces of 128 × 4 that sm_100 copies straight into tensor memory."""
    rows = scales.view(torch.uint8).view(-1, scales.shape[-1])
    rows = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % max(tile.BLOCK_M, tile.BLOCK_N)))
    return rows.view(-1, 4, 32, rows.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).contiguous()
