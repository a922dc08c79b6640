"""e4m3 codes with fp32 block scales."""

import triton
import triton.language as tl

from fp8_fx.kernels.triton.formats.fp8 import (
    FLOAT32_MAX,
    from_e4m3,
    in_blocks,
    magnitude,
    scale_for,
)
from fp8_fx.kernels.triton.formats.fp8 import encode as to_e4m3
from fp8_fx.kernels.triton.formats.fp8 import multiply as multiply_codes


@triton.jit
def round_up_to_power_of_two(scales: tl.tensor) -> tl.tensor:
    bits = (scales.to(tl.int32, bitcast=True) + 0x007FFFFF) & 0x7F800000  # The mantissa carries.
    return tl.where(scales <= FLOAT32_MAX, bits.to(tl.float32, bitcast=True), scales)


@triton.jit
def encode(values: tl.tensor, CFG: tl.constexpr) -> tl.tuple:
    scales = scale_for(tl.max(in_blocks(magnitude(values), CFG), 2), CFG)
    if CFG.format.ue8m0:
        scales = round_up_to_power_of_two(scales)
    scaled = in_blocks(values, CFG) * tl.div_rn(1.0, scales)[:, :, None]
    return to_e4m3(tl.reshape(scaled, values.shape), CFG), scales


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    values = in_blocks(from_e4m3(codes).to(tl.float32), CFG) * scales[:, :, None]
    return tl.reshape(values, codes.shape)


@triton.jit
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    """Scales are columns. The weight's has one entry where the whole tile shares it."""
    part = multiply_codes(x, x_scales, weight, scales, tl.full(total.shape, 0, tl.float32), CFG)
    factor = scales if CFG.swap else scales.T
    if x_scales is not None:
        factor *= x_scales.T if CFG.swap else x_scales
        factor = tl.minimum(factor, FLOAT32_MAX, tl.PropagateNan.ALL)
    return total + part * factor
