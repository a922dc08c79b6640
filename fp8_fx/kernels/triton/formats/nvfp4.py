"""e2m1 codes with e4m3 block scales."""

import triton
import triton.language as tl

from fp8_fx.kernels.triton.formats.fp8 import encode as to_e4m3
from fp8_fx.kernels.triton.formats.fp8 import from_e4m3, in_blocks, magnitude, multiply_values
from fp8_fx.kernels.triton.formats.packed import exactly_to_bf16, unpack_e2m1


@triton.jit
def to_e2m1(scaled: tl.tensor) -> tl.tensor:
    """Two columns to a byte. Each threshold is a midpoint, and ties go to the even code."""
    size = tl.abs(scaled)
    index = tl.where(size > 0.25, 1, 0) + tl.where(size >= 0.75, 1, 0) + tl.where(size > 1.25, 1, 0)
    index += tl.where(size >= 1.75, 1, 0) + tl.where(size > 2.5, 1, 0)
    index += tl.where(size >= 3.5, 1, 0) + tl.where(size > 5.0, 1, 0)
    nibbles = index + tl.where(scaled < 0, 8, 0)
    even, odd = tl.split(tl.reshape(nibbles, [scaled.shape[0], scaled.shape[1] // 2, 2]))
    return (even | odd << 4).to(tl.uint8)


@triton.jit
def from_e2m1(pairs: tl.tensor) -> tl.tensor:
    """To fp16."""
    wide = pairs.to(tl.uint16)
    even = (wide & 0x07) << 9 | (wide & 0x08) << 12
    odd = (wide & 0x70) << 5 | (wide & 0x80) << 8
    # These fp16 bits are the value / 2**14.
    values = tl.join(even, odd).to(tl.uint16).to(tl.float16, bitcast=True) * 16384.0
    return tl.reshape(values, [pairs.shape[0], pairs.shape[1] * 2])


@triton.jit
def encode(values: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    amax = tl.max(in_blocks(magnitude(values), CFG), 2).to(tl.float32, bitcast=True)
    scales = to_e4m3(amax * (1 / CFG.format.code.largest), CFG)
    size = from_e4m3(scales).to(tl.float32)
    # A block whose scale rounds to zero keeps only its signs.
    scaled = in_blocks(values, CFG) * tl.div_rn(1.0, tl.where(size > 0, size, 1.0))[:, :, None]
    return to_e2m1(tl.reshape(scaled, values.shape)), scales


@triton.jit
def decode(pairs: tl.tensor, scales: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    values = from_e2m1(pairs)
    return tl.reshape(in_blocks(values, CFG) * from_e4m3(scales)[:, :, None], values.shape)


@triton.jit
def _factors(scales: tl.tensor, DTYPE: tl.constexpr, CFG: tl.constexpr) -> tl.tensor:
    """Block scales as 16-bit values, divided by `CFG.gain`, which the epilogue restores."""
    if tl.float16 == DTYPE:
        return from_e4m3(scales)
    else:  # These fp32 bits are the value / 2**120. As in a weight's codes, NaN reads as 480.
        bits = scales.to(tl.int8, bitcast=True).to(tl.int32) << 20 & -0x78100000
        return exactly_to_bf16(bits.to(tl.float32, bitcast=True) * (2.0**120 / CFG.gain))


@triton.jit
def multiply_scaled(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    """On tensor cores that apply block scales."""
    CODE: tl.constexpr = CFG.format.code.name
    if CFG.swap:
        return tl.dot_scaled(weight, scales, CODE, x.T, x_scales, CODE, total)
    else:
        return tl.dot_scaled(x, x_scales, CODE, weight.T, scales, CODE, total)


@triton.jit
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    if CFG.dequantizes:
        if x_scales is not None:
            x = decode(x, x_scales, CFG)
        if CFG.unpacks_pairs:
            return tl.dot(unpack_e2m1(weight, _factors(scales, x.dtype, CFG)), x.T, total)
        else:
            return multiply_values(x, decode(weight, scales, CFG), total, CFG)
    else:
        return multiply_scaled(x, x_scales, weight, scales, total, CFG)
