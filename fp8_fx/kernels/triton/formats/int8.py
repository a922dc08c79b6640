"""int8 codes, and the rotation before them."""

import triton
import triton.language as tl

from fp8_fx.kernels.triton.formats.fp8 import multiply_unpacked, multiply_values


@triton.jit
def _partner(values: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """The value whose index differs in the bit DISTANCE: a renamed register, or one shuffle."""
    bits = values.to(tl.int32, bitcast=True)
    pairs = tl.reshape(bits, [values.numel // (2 * DISTANCE), 2, DISTANCE])
    pairs ^= tl.xor_sum(pairs, 1, keep_dims=True)
    return tl.reshape(pairs, values.shape).to(tl.float32, bitcast=True)


@triton.jit
def rotate_and_shrink(values: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """The rotation of fp32 values, divided by the square root of GROUP.

    In each stage, the first of a, b, c and d becomes (a + b) + (c - d), and the others likewise.
    """
    values *= 1 / GROUP
    for stage in tl.static_range(4):
        if 4**stage < GROUP:
            other = _partner(values, 4**stage)
            values = (values + other) + _partner(values - other, 2 * 4**stage)
    return values


@triton.jit
def encode(scaled: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """Adding 1.5 * 2**23 rounds to nearest even, and leaves the code in the lowest byte."""
    shifted = tl.clamp(scaled, -127.0, 127.0) + 12582912.0
    return shifted.to(tl.int32, bitcast=True).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    return codes.to(tl.float32)


def _unpacking(kind: str, base: int, minus_one: int) -> tl.constexpr:
    """PTX from four codes to two pairs of 16-bit floats. The cast instruction is far slower.

    A code is its low seven bits less its top bit. Each part goes into the low end of `base`, whose
    last place is worth one, and the difference of the two floats is the code. Table 234 of `lop3`
    is `x & y | z`.
    """
    pair = (
        "prmt.b32 t, w, 0, {1}; lop3.b32 a, t, {2}, {4}, 234; lop3.b32 b, t, {3}, {4}, 234;"
        " fma.rn.{5}x2 {0}, b, m, a;"
    )
    low, high = (
        pair.format(*x, 0x007F007F, 0x00800080, base * 0x10001, kind)
        for x in (("$0", 0x4140), ("$1", 0x4342))
    )
    constants = f"mov.b32 w, $2; mov.b32 m, {minus_one * 0x10001};"
    return tl.constexpr(f"{{ .reg .b32 w, t, a, b, m; {constants} {low} {high} }}")


TO_FP16 = _unpacking("f16", base=0x6400, minus_one=0xBC00)  # 2**10
TO_BF16 = _unpacking("bf16", base=0x3700, minus_one=0xBF80)  # 2**7, less the gain of 2**24


@triton.jit
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    if CFG.dequantizes and CFG.unpacks_pairs:
        return multiply_unpacked(x, weight, total, TO_FP16, TO_BF16)
    elif CFG.dequantizes:
        return multiply_values(x, decode(weight, scales, CFG), total, CFG)
    elif CFG.swap:
        return tl.dot(weight, x.T, total, out_dtype=tl.int32)
    else:
        return tl.dot(x, weight.T, total, out_dtype=tl.int32)
