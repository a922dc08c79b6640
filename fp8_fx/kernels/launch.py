"""Launchers: everything that can be decided for a problem once, and the per-call rest."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8_fx.cards import Card
from fp8_fx.kernels.flags import flags_for
from fp8_fx.kernels.linear import fp8_linear, fp8_quantize
from fp8_fx.kernels.tiles import Tile, count_tiles, quantizer_block
from fp8_fx.problem import E4M3, MAX_SIBLINGS, Operands, Problem
from fp8_fx.schemes import SCHEMES

VERSION = triton.__version__
INTERPRETED = triton.knobs.runtime.interpret
# Triton reports a failed compiler pass or module load as a RuntimeError.
BUILD_ERRORS = (triton.TritonError, RuntimeError)


@dataclass(frozen=True)
class Quantizing:
    """The compile-time constants of the quantizer."""

    depth: int
    rows: int
    chunk: int
    scale_ub: float | None
    fnuz: bool
    hopper: bool


@dataclass(frozen=True)
class Build(Quantizing):
    """The compile-time constants of `fp8_linear`."""

    scheme: str
    weights: int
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
    promote_every: int | None
    gain: float  # undoes a power of two by which the main loop shrinks its operands
    activation: str | None
    gated: bool


def _quantizing(problem: Problem, card: Card, warps: int, programs: int) -> Quantizing:
    rows, chunk = quantizer_block(problem, warps, programs)
    hopper = card.capability >= 90 and not INTERPRETED
    fnuz = card.arch == "gfx942"
    return Quantizing(problem.depth, rows, chunk, problem.setting.scale_ub, fnuz, hopper)


def _options(constants: Quantizing, **options: int) -> dict[str, int]:
    return {**options, "launch_pdl": True} if constants.hopper else options


class Quantizer:
    """The first launch of the `split` and `scaled_mm` paths."""

    def __init__(self, problem: Problem, card: Card) -> None:
        warps = 4 if problem.depth <= 4096 else 8
        constants = _quantizing(problem, card, warps, problem.tokens)
        self.constants = replace(constants, rows=max(min(2048 // constants.chunk, 8), 1))
        self.options = _options(constants, num_warps=warps)

    def __call__(self, operands: Operands) -> Operands:
        x = operands.x
        if operands.x_scale is not None:
            return operands
        tokens = x.numel() // self.constants.depth
        codes = torch.empty_like(x, dtype=E4M3)
        scales = x.new_empty((tokens, 1), dtype=torch.float32)
        grid = (-(-tokens // self.constants.rows),)
        fp8_quantize[grid](x, codes, scales, tokens, self.constants, **self.options)
        return operands._replace(x=codes, x_scale=scales)


class Fused:
    """One launch. It quantizes too, unless the input is e4m3 or the scheme leaves it alone."""

    def __init__(self, problem: Problem, card: Card, tile: Tile) -> None:
        self.problem, self.card, self.tile = problem, card, tile
        self.widths = problem.output_widths
        quantizes = SCHEMES[problem.setting.scheme].quantizes_input
        regime = "decode" if tile.decode else "once"
        if problem.input_dtype == E4M3 or not quantizes:
            regime = "product"
        count = count_tiles(problem.tokens, self.widths, tile.tokens, tile.channels) * tile.split_k
        quantizing = _quantizing(problem, card, tile.warps, min(count, card.processors))
        if quantizes:
            gain = 4.0 if quantizing.fnuz else 1.0
        else:  # Shrunken codes overflow the sum only where the result overflows.
            gain = 1.0 if problem.input_dtype == torch.float16 else 2.0**24
        aligned = all(width * problem.dtype.itemsize % 16 == 0 for width in self.widths)
        precise = card.capability == 90 and not problem.setting.fast_accum
        self.build = Build(
            **vars(quantizing),
            scheme=problem.setting.scheme,
            weights=len(problem.widths),
            regime=regime,
            tokens=tile.tokens,
            channels=tile.channels,
            step=tile.step,
            span=-(-problem.depth // (tile.step * tile.split_k)) * tile.step,
            split_k=tile.split_k,
            swap=tile.swap,
            tma=tile.tma,
            # A residual's tile is staged in shared memory too, and both would not fit.
            tma_store=tile.persistent and aligned and problem.residual is None,
            store_halves=tile.channels * (2 if problem.gated else 1) > 128,
            persistent=tile.persistent,
            promote_every=min(tile.step, 128) if precise else None,
            gain=gain,
            activation=problem.activation,
            gated=problem.gated,
        )
        self.options = _options(quantizing, num_warps=tile.warps, num_stages=tile.stages)
        self.columns = count_tiles(1, self.widths, 1, tile.channels) * tile.split_k
        # Triton refuses e4m3 pointers on cards whose FP8 is another format or absent.
        self.as_bytes = quantizing.fnuz or not card.has_fp8

    def __call__(self, operands: Operands) -> list[Tensor]:
        x, codes, scales, biases, x_scales, residual = operands
        build = self.build
        tokens = x.numel() // build.depth
        leading = x.shape[:-1]
        outputs = [x.new_empty((*leading, n), dtype=self.problem.dtype) for n in self.widths]
        works = -(-tokens // build.tokens) * self.columns

        x_codes, flags, partials = x, None, None
        if build.regime != "product":
            rows = works if build.regime == "decode" else tokens
            x_codes = x.new_empty((rows, build.depth), dtype=E4M3)
            x_scales = x.new_empty(rows, dtype=torch.float32)
        if build.regime == "once" or build.split_k > 1:
            flags = flags_for(x.device)
        if build.split_k > 1:
            partials = x.new_empty(works * build.tokens * build.channels, dtype=torch.float32)
        if self.as_bytes:
            codes = [each.view(torch.uint8) for each in codes]
            if x_codes.dtype == E4M3:
                x_codes = x_codes.view(torch.uint8)

        x_tiles: Any = x_codes
        weights: list[Any] = list(codes)
        stores: list[Any] = outputs
        if build.tma:
            x_tiles = _describe(x_codes, build.tokens, build.step)
            weights = [_describe(each, build.channels, build.step) for each in codes]
        if build.tma_store:
            channels = build.channels // 2 if build.store_halves else build.channels
            stores = [_describe(each, build.tokens, channels) for each in outputs]
        absent = [None] * MAX_SIBLINGS
        fp8_linear[(min(works, self.card.processors) if build.persistent else works,)](
            x if build.regime != "product" else None, x_codes, x_scales, x_tiles,
            *weights, *absent[len(weights) :], *stores, *absent[len(stores) :],
            tuple(scales), tuple(biases), self.widths, residual, flags, partials, tokens, build,
            **self.options,
        )  # fmt: skip
        return outputs


class Split:
    """Two launches from the same pieces, with no handshake: the fallback and the race oracle."""

    def __init__(self, problem: Problem, card: Card, tile: Tile) -> None:
        self.quantize = Quantizer(problem, card)
        self.multiply = Fused(replace(problem, input_dtype=E4M3), card, tile)
        self.tile = tile

    def __call__(self, operands: Operands) -> list[Tensor]:
        return self.multiply(self.quantize(operands))


def _describe(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    width = tensor.shape[-1]
    return TensorDescriptor(tensor, [tensor.numel() // width, width], [width, 1], [rows, columns])
