"""A roofline in the symbolic token count. Everything here is a prediction, not a measurement."""

import dataclasses
import functools
import math
from typing import NamedTuple

import sympy

from fp8_fx.formats.schemes import SCHEMES
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launch.tiles import Tile, count_tiles
from fp8_fx.kernels.problem import LARGEST_BUCKET, Problem

M = sympy.Symbol("M", positive=True, integer=True)
_K, _N = sympy.symbols("K N", positive=True, integer=True)

# The share of the bf16 rate that is left beside dequantizing weights, as measured on an H200.
_DEQUANTIZED_SHARE = 0.72
# Fitted on an H100: the share of peak bandwidth reached, and the fixed seconds of a call.
_BANDWIDTH_SHARE = 0.92
_LAUNCH = 3.5e-6
_HANDSHAKE = 1.0e-6


class Prediction(NamedTuple):
    """A scheme against bf16 for one layer."""

    card: str
    speedup_1: float  # at one token
    speedup_4096: float
    break_even: int | None  # tokens from which the scheme always wins; None if it does not pay off


def _rate(gpu: GPU, scheme: str | None) -> float:
    """In FLOP/s."""
    rate = gpu.architecture.flops * gpu.processors
    if scheme is None:
        return rate
    format = SCHEMES[scheme].inputs
    if format is None or format.tensor_cores not in gpu.architecture.tensor_cores:
        return rate * _DEQUANTIZED_SHARE
    return rate * 2 * format.code.packing


def seconds(gpu: GPU, scheme: str | None) -> sympy.Expr:
    """The time of a linear in M, K and N. A scheme of None means bf16."""
    assert gpu.bandwidth is not None
    quantizes = scheme is not None and SCHEMES[scheme].inputs is not None
    bandwidth = gpu.bandwidth * _BANDWIDTH_SHARE
    weight_bytes = _K * _N * (SCHEMES[scheme].weights.bytes_per_value if scheme else 2)
    traffic = weight_bytes + M * (_K * (1 if quantizes else 2) + 2 * _N)
    work = 2 * M * _K * _N / _rate(gpu, scheme)
    # Quantizing reads two bytes and writes one before the product can start.
    quantizing = _HANDSHAKE + 3 * M * _K / bandwidth if quantizes else 0
    return _LAUNCH + quantizing + sympy.Max(traffic / bandwidth, work)


@functools.cache
def predict(gpu: GPU, scheme: str, N: int, K: int) -> Prediction | None:
    if gpu.bandwidth is None:
        return None
    ratio = (seconds(gpu, None) / seconds(gpu, scheme)).subs({_N: N, _K: K})
    speedup = sympy.lambdify(M, ratio, "math")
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
        Ns = tuple(N * problem.experts for N in problem.Ns)
        problem = dataclasses.replace(problem, Ns=Ns, experts=0)
    count = count_tiles(problem.M, problem.output_Ns, tile)
    occupied = math.ceil(count * tile.split_k / gpu.processors) * gpu.processors / tile.split_k
    N = sum(problem.Ns)
    padded = occupied * tile.BLOCK_M * tile.BLOCK_N * (2 if problem.gated else 1) / N
    work = 2 * padded * problem.K * N / _rate(gpu, problem.setting.scheme)
    sizes = {M: problem.M, _K: problem.K, _N: N}
    return max(float(seconds(gpu, problem.setting.scheme).subs(sizes)), _LAUNCH + work)
