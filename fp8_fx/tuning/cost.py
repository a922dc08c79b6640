"""A roofline in the symbolic token count. Everything here is a prediction, not a measurement."""

import dataclasses
import functools
import math
from typing import NamedTuple

import sympy

from fp8_fx.formats.schemes import SCHEMES
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.problem import LARGEST_BUCKET, Problem
from fp8_fx.kernels.tiles import Tile, count_tiles

TOKENS = sympy.Symbol("tokens", positive=True, integer=True)

# Sustained bf16 FLOP/s of one multiprocessor. Only sm_90 is measured; the rest are 80% of the
# vendors' dense peaks. FP8 doubles them.
_RATE = {"sm_80": 2.3e12, "sm_90": 5.9e12, "sm_100": 12e12, "gfx942": 3.4e12, "gfx950": 7.8e12}
_OTHER_RATE = 1.0e12
# The share of that rate left beside decoding weight-only codes, as measured on an H200.
_DECODING_SHARE = 0.72
# Fitted on an H100: the share of peak bandwidth reached, and the fixed seconds of a call.
_BANDWIDTH_SHARE = 0.92
_LAUNCH = 3.5e-6
_HANDSHAKE = 1.0e-6


class Prediction(NamedTuple):
    """FP8 against bf16 for one layer."""

    card: str
    speedup_1: float  # at one token
    speedup_4096: float
    break_even: int | None  # tokens from which FP8 always wins; None if it does not pay off


def _rate(gpu: GPU, scheme: str | None) -> float:
    rate = _RATE.get(gpu.arch, _OTHER_RATE) * gpu.processors
    if scheme is None:
        return rate
    quantizes, bits = SCHEMES[scheme].quantizes_input, SCHEMES[scheme].bits
    return rate * (16 // bits if quantizes and (bits == 8 or gpu.has_fp4) else _DECODING_SHARE)


_DEPTH, _WIDTH = sympy.symbols("depth width", positive=True, integer=True)


def seconds(gpu: GPU, scheme: str | None) -> sympy.Expr:
    """The time of a linear in tokens, depth and width. A scheme of None means bf16."""
    quantizes = scheme is not None and SCHEMES[scheme].quantizes_input
    bandwidth = gpu.bandwidth * _BANDWIDTH_SHARE
    # Four-bit codes bring a byte of scale for each 16.
    weight = _DEPTH * _WIDTH * ({8: 1, 4: 9 / 16}[SCHEMES[scheme].bits] if scheme else 2)
    traffic = weight + TOKENS * (_DEPTH * (1 if quantizes else 2) + 2 * _WIDTH)
    work = 2 * TOKENS * _DEPTH * _WIDTH / _rate(gpu, scheme)
    # Quantizing reads two bytes and writes one before the product can start.
    before = _HANDSHAKE + 3 * TOKENS * _DEPTH / bandwidth if quantizes else 0
    return _LAUNCH + before + sympy.Max(traffic / bandwidth, work)


@functools.cache
def predict(gpu: GPU, scheme: str, width: int, depth: int) -> Prediction:
    ratio = (seconds(gpu, None) / seconds(gpu, scheme)).subs({_WIDTH: width, _DEPTH: depth})
    speedup = sympy.lambdify(TOKENS, ratio, "math")
    # The ratio is piecewise rational, so powers of two bracket its last crossing of 1.
    losing = [2**power for power in range(LARGEST_BUCKET.bit_length()) if speedup(2**power) < 1]
    break_even: int | None = 1
    if losing:
        beyond = range(losing[-1], min(2 * losing[-1], LARGEST_BUCKET) + 1)
        break_even = next((tokens for tokens in beyond if speedup(tokens) >= 1), None)
    return Prediction(gpu.name, speedup(1), speedup(4096), break_even)


def tiled_seconds(problem: Problem, gpu: GPU, tile: Tile) -> float:
    """The roofline for one tiling, in which padding and a partly filled last wave cost time."""
    if problem.experts:
        widths = tuple(width * problem.experts for width in problem.widths)
        problem = dataclasses.replace(problem, widths=widths, experts=0)
    count = count_tiles(problem.tokens, problem.output_widths, tile.tokens, tile.channels)
    occupied = math.ceil(count * tile.split_k / gpu.processors) * gpu.processors / tile.split_k
    width = sum(problem.widths)
    padded = occupied * tile.tokens * tile.channels * (2 if problem.gated else 1) / width
    work = 2 * padded * problem.depth * width / _rate(gpu, problem.setting.scheme)
    sizes = {TOKENS: problem.tokens, _DEPTH: problem.depth, _WIDTH: width}
    return max(float(seconds(gpu, problem.setting.scheme).subs(sizes)), _LAUNCH + work)
