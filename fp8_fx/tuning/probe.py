"""Made-up operands on which to check and time kernels, in little more memory than a real call."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.formats.format import Quantized, ceil_div
from fp8_fx.kernels.problem import Norm, Operands, Problem
from fp8_fx.kernels.reference import expert_of_each_token

# Elements that are worked on at a time, so that temporaries stay small.
PIECE = 2**22
# Kernels take the number of experts at run time, so a few stand for a stack of any size.
_MOST_EXPERTS = 8
# What a probe may spend on tokens beyond the real call's, to be timed at its bucket's size.
_SPARE_BYTES = 32 * 2**20


class Size(NamedTuple):
    """What a `Problem` holds only rounded up."""

    tokens: int
    experts: int = 0


def probe_size(problem: Problem, real: Size) -> Size:
    experts = min(real.experts, _MOST_EXPERTS)
    per_token = 6 * problem.K + 8 * sum(problem.Ns)  # at most, with scratch and residual
    affordable = real.tokens + _SPARE_BYTES // per_token
    return Size(min(problem.M * max(experts, 1), affordable), experts)


def fill(tensor: Tensor, make: Callable[[int, int], Tensor]) -> Tensor:
    """Write `make(rows, columns)` into a contiguous tensor, a piece at a time."""
    columns = tensor.shape[-1]
    for piece in tensor.view(-1, columns).split(max(PIECE // columns, 1)):
        piece.copy_(make(len(piece), columns))
    return tensor


def seeded_generator(device: torch.device, seed: int) -> torch.Generator | None:
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed)


class _Random:
    """Random tensors that leave the user's own generator as it was."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device = device
        self.generator = seeded_generator(device, seed)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.empty(torch.float32, *shape).uniform_(low, high, generator=self.generator)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.half) -> Tensor:
        return self.empty(dtype, *shape).random_(low, high + 1, generator=self.generator)


def exact_operands(problem: Problem, size: Size, device: torch.device, seed: int = 0) -> Operands:
    """Random operands whose sums are exact even in a tensor core's short accumulator.

    FP8 input codes are 64 times a whole number up to 7, and most weight codes are -1, 0 or 1. So
    a kernel must match the reference to the output's rounding, and a single wrong term shows.
    """
    random = _Random(device, seed)
    tokens, experts = size
    stack = [experts] if experts else []
    operands = _exact_input(problem, tokens, random)
    ends = owners = residual = None
    if problem.grouped:  # Expert 1 gets no tokens.
        owners = random.integers(0, experts - 1, tokens, dtype=torch.int32)
        owners = owners.where(owners != 1, 0).sort().values
        ends = (owners <= torch.arange(experts, device=device)[:, None]).sum(1, dtype=torch.int32)
        owners = owners if any(problem.biases) else None
    elif experts:
        owners = random.integers(0, experts - 1, tokens, dtype=torch.int32)
    if problem.scale_by_expert and operands.x_scale is not None:
        # Each token grows with its expert's scale, so its codes stay exact. With a smaller scale
        # than its own they would saturate.
        factors = 4.0 ** (torch.arange(experts, device=device) % 3)
        operands.x.mul_(factors[expert_of_each_token(tokens, ends, owners), None])
        operands = operands._replace(x_scale=operands.x_scale * factors)
    if problem.residual:
        residual = random.empty(problem.residual, tokens, problem.Ns[0])
        fill(residual, lambda *shape: random.uniform(-1, 1, *shape))
    biases = [
        random.uniform(-1, 1, *stack, width).to(dtype) if dtype else None
        for width, dtype in zip(problem.Ns, problem.biases, strict=True)
    ]
    operands = operands._replace(biases=biases, residual=residual, ends=ends, owners=owners)
    return operands.with_weights([_exact_weight(problem, stack, N, random) for N in problem.Ns])


def _exact_input(problem: Problem, M: int, random: _Random) -> Operands:
    setting, K = problem.setting, problem.K
    scale = random.empty(torch.float32, 1).fill_(2.0**-8) if setting.has_tensor_scale else None
    if problem.norm:
        return _exact_norm(problem, problem.norm, M, random)._replace(x_scale=scale)
    if not (problem.prequantized and setting.input_format):
        x = random.empty(problem.input_dtype, M, K)
        fill(x, lambda rows, _: _exact_values(problem, rows, random))
        return Operands(x=x, x_scale=scale)
    quantized, height = setting.input_format.empty((M, K), random.device), max(PIECE // K, 1)
    for start in range(0, M, height):
        values = _exact_values(problem, min(height, M - start), random)
        piece = quantized.format.quantize(values, scale=scale, scale_ub=setting.scale_ub)
        for name, tensor in quantized.tensors.items():
            tensor[start : start + height] = getattr(piece, name)
    return Operands(x=quantized.codes).with_input(quantized)


def _exact_norm(problem: Problem, norm: Norm, M: int, random: _Random) -> Operands:
    """An input that the norm turns into signs, and vectors that turn those into exact values."""
    K, half = problem.K, problem.K // 2

    def signs(rows: int, _: int) -> Tensor:
        first = random.integers(0, 1, rows, half).float() * 2 - 1
        odd_one = first.new_full((rows, K % 2), 0 if norm.centered else 1)
        balanced = torch.cat([first, -first, odd_one], 1)
        mean = 3 if norm.centered else 0
        size = 2 ** random.integers(2, 5, rows, 1).float()
        return (balanced + mean) * size

    samples = next(n for n in (3, 2, 1) if M % n == 0) if norm.batched else 1
    values = _exact_values(problem, samples, random, noisy=False)
    values = values if norm.batched else values[0]
    from_bias = random.integers(0, 1, *values.shape) > (0 if norm.bias else 1)
    weight = values.where(~from_bias, 0) - norm.offset
    bias = values.where(from_bias & bool(norm.weight), 0)
    return Operands(
        x=fill(random.empty(problem.input_dtype, M, K), signs),
        norm_weight=weight.to(norm.weight).contiguous() if norm.weight else None,
        norm_bias=bias.to(norm.bias).contiguous() if norm.bias else None,
    )


def _exact_values(problem: Problem, M: int, random: _Random, noisy: bool = True) -> Tensor:
    """Whole numbers times a power of two, in which each run that shares a scale has a peak."""
    format, K, static = problem.format, problem.K, problem.setting.has_tensor_scale
    run = format.block_size or K
    shape = (M, ceil_div(K, run))
    # Four bits hold all whole numbers only up to 4. Sums of int8 codes are exact in any case.
    largest, peak = (4, 6.0) if format.code.packing > 1 else (7, 7.0)
    x = random.integers(-largest, largest, *shape, run).float()
    if noisy and not problem.weight_only:  # Noise that rounding must remove.
        x *= random.uniform(0.99, 1, *x.shape)
    peaks = random.integers(0, (K - 1) % run, *shape, 1, dtype=torch.int64)
    smallest = -2 if static and not format.block_size else -4
    x = x.scatter_(2, peaks, peak) * 2 ** random.integers(smallest, -2, *shape, 1).float()
    if problem.setting.scale_ub is not None and not static:  # Keep the peak below the bound.
        x *= 2.0 ** min(math.floor(math.log2(problem.setting.scale_ub / 2)), 0)
    return x.flatten(1)[:, :K]


def _exact_weight(problem: Problem, stack: list[int], N: int, random: _Random) -> Quantized:
    format = replace(problem.format, block_rows=problem.block_rows)
    weight = format.empty((*stack, N, problem.K), random.device)
    # Scales of few bits keep the reference exact where the user has turned TF32 on.
    weight.scale.copy_(
        random.integers(8, 15, *stack, N, 1) / 2 ** (3 + problem.K.bit_length() // 2)
    )
    if format.code.packing > 1:
        weight.codes.random_(0, 256, generator=random.generator)
    else:
        fill(weight.codes, lambda *shape: random.integers(-1, 1, *shape))
        _plant_every_code(weight, random)
    if format.block_scale and weight.block_scales is not None:
        encode = format.block_scale.encode
        low, high = (1, 4) if format.is_microscaled else (2, 8)
        fill(
            weight.block_scales,
            lambda *shape: encode(random.integers(low, high, *shape).float() / 8),
        )
    return weight


def _plant_every_code(weight: Quantized, random: _Random) -> None:
    """Give up to 16 rows of an 8-bit weight 16 codes each, among zeros: together, all 256.

    The codes of a row share their four bits below the sign, which in e4m3 are the exponent. So few
    terms of one size keep the sum exact.
    """
    N, K = weight.shape[-2:]
    row_count, column_count = min(N // 4, 16), min(K, 16)
    if not row_count:
        return
    device, code = random.device, weight.format.code
    first_exponent = random.integers(0, 15, 1, 1, dtype=torch.int64)
    exponents = (first_exponent + torch.arange(row_count, device=device)[:, None]) % 16
    place = torch.arange(column_count, device=device)
    bits = (place // 8 * 128 + exponents * 8 + place % 8).to(torch.uint8)
    values = code.decode(bits.view(code.dtype)).nan_to_num(0, 0, 0)
    bits = bits.where(
        values != 0, 0
    )  # Stored weights have only finite codes, and on some cards no -0.

    spacing = K // column_count
    columns = place * spacing + random.integers(0, spacing - 1, *bits.shape, dtype=torch.int64)
    rows = slice(0, N // row_count * row_count, N // row_count)
    planted = bits.new_zeros(row_count, K).scatter_(1, columns, bits)
    weight.codes.view(torch.uint8)[..., rows, :] = planted
    # A power of two that makes the largest code about one, so that the smallest show too.
    largest = values.abs().amax(1, keepdim=True).clamp(min=2.0**-9)
    power_of_two = (largest.view(torch.int32) & 0x7F800000).view(torch.float32)  # the exponent
    weight.scale[..., rows, :] = 0.5 / power_of_two
