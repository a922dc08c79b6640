"""int8 codes, and the rotation before them."""

import triton
import triton.language as tl

from fp8_fx.kernels.formats.fp8 import multiply_values


@triton.jit
def _butterflies(values: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """One factor of the rotation, on each four values that lie STRIDE apart."""
    fours = tl.reshape(values * 0.25, [values.numel // (4 * STRIDE), 2, 2, STRIDE])
    even, odd = tl.split(tl.permute(fours, [0, 3, 1, 2]))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    even = tl.join((a + b) + (c - d), (c + d) + (a - b))
    odd = tl.join((a + b) - (c - d), (c + d) - (a - b))
    return tl.reshape(tl.permute(tl.join(even, odd), [0, 2, 3, 1]), values.shape)


@triton.jit
def rotate_and_shrink(values: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """The rotation of fp32 values, divided by the square root of GROUP."""
    values = _butterflies(_butterflies(values, 1), 4)
    if GROUP >= 64:
        values = _butterflies(values, 16)
    if GROUP >= 256:
        values = _butterflies(values, 64)
    return values


@triton.jit
def encode(scaled: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """Adding 1.5 * 2**23 rounds to nearest even, and leaves the code in the lowest byte."""
    shifted = tl.minimum(tl.maximum(scaled, -127.0), 127.0) + 12582912.0
    return shifted.to(tl.int32, bitcast=True).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    return codes.to(tl.float32)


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
        return multiply_values(x, decode(weight, scales, CFG), total, CFG)
    elif CFG.swap:
        return tl.dot(weight, x.T, total, out_dtype=tl.int32)
    else:
        return tl.dot(x, weight.T, total, out_dtype=tl.int32)
