"""Codes with power-of-two block scales, each stored as the byte of its exponent."""

import triton
import triton.language as tl

from fp8_fx.kernels.triton.formats.blockwise import round_up_to_power_of_two
from fp8_fx.kernels.triton.formats.fp8 import encode as to_e4m3
from fp8_fx.kernels.triton.formats.fp8 import (
    from_e4m3,
    in_blocks,
    magnitude,
    multiply_values,
    scale_for,
)
from fp8_fx.kernels.triton.formats.nvfp4 import from_e2m1, multiply_scaled, to_e2m1
from fp8_fx.kernels.triton.formats.packed import exactly_to_bf16, unpack_e2m1, unpack_e4m3


@triton.jit
def encode(values: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    scales = round_up_to_power_of_two(scale_for(tl.max(in_blocks(magnitude(values), CFG), 2), CFG))
    scaled = in_blocks(values, CFG) * tl.div_rn(1.0, scales)[:, :, None]
    exponents = (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    if CFG.format.code.name == "e2m1":
        return to_e2m1(tl.reshape(scaled, values.shape)), exponents
    else:
        return to_e4m3(tl.reshape(scaled, values.shape), CFG), exponents


@triton.jit
def _unpack(
    codes: tl.tensor, exponents: tl.tensor, DTYPE: tl.constexpr, CFG: tl.constexpr
) -> tl.tensor:
    """As `decode`, to 16 bits. The scale 2**-127 reads as zero, and NaN as infinity."""
    scales = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if tl.bfloat16 == DTYPE:
        factors = exactly_to_bf16(scales)
    elif CFG.format.code.name == "e2m1":
        factors = scales.to(DTYPE)
    else:
        factors = (scales * 256.0).to(DTYPE)
    if CFG.format.code.name == "e2m1":
        return unpack_e2m1(codes, factors)
    else:
        return unpack_e4m3(codes, factors)


@triton.jit
def decode(codes: tl.tensor, exponents: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """To fp32, in which the product is exact. So is a cast of it to bf16."""
    # The byte is an fp32 exponent. One mantissa bit makes 0 into 2**-127, and 255 into NaN.
    extreme = tl.where((exponents == 0) | (exponents == 255), 1 << 22, 0)
    scales = (exponents.to(tl.int32) << 23 | extreme).to(tl.float32, bitcast=True)
    halves = from_e2m1(codes) if CFG.format.code.name == "e2m1" else from_e4m3(codes)
    values = halves.to(tl.float32)
    return tl.reshape(in_blocks(values, CFG) * scales[:, :, None], values.shape)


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
            x = decode(x, x_scales, CFG).to(tl.bfloat16)
        if CFG.unpacks_pairs:
            return tl.dot(_unpack(weight, scales, x.dtype, CFG), x.T, total)
        else:
            return multiply_values(x, decode(weight, scales, CFG), total, CFG)
    else:
        return multiply_scaled(x, x_scales, weight, scales, total, CFG)
