"""int8 codes, and the rotation before them."""

import triton
import triton.language as tl

from fp8_fx.kernels.triton.formats.fp8 import multiply_unpacked, multiply_values


@triton.jit
def _butterfly(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return (a + b) + (c - d), (a + b) - (c - d), (c + d) + (a - b), (c + d) - (a - b)


@triton.jit
def _split4(values: tl.tensor) -> tl.tuple:
    """The four values along a last axis of that size, which Triton brings into one thread."""
    even, odd = tl.split(tl.reshape(values, [values.numel // 4, 2, 2]))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def _join4(fours: tl.tuple) -> tl.tensor:
    return tl.join(tl.join(fours[0], fours[2]), tl.join(fours[1], fours[3]))


@triton.jit
def _mix4(values: tl.tensor) -> tl.tensor:
    a, b, c, d = _split4(values)
    return _join4(_butterfly(a, b, c, d))


@triton.jit
def _mix(values: tl.tensor, SIZE: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """The rotation, unscaled, of each 4 or 16 values that lie STRIDE apart."""
    COUNT: tl.constexpr = values.numel // (SIZE * STRIDE)
    groups = tl.permute(tl.reshape(values, [COUNT, SIZE, STRIDE]), [0, 2, 1])
    if SIZE == 4:
        groups = _mix4(groups)
    else:
        a, b, c, d = _split4(groups)
        a, b, c, d = _butterfly(a, b, c, d)
        groups = _join4((_mix4(a), _mix4(b), _mix4(c), _mix4(d)))
    groups = tl.reshape(groups, [COUNT, STRIDE, SIZE])
    return tl.reshape(tl.permute(groups, [0, 2, 1]), values.shape)


@triton.jit
def rotate_and_shrink(values: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """The rotation of fp32 values, divided by the square root of GROUP."""
    values = _mix(values * (1 / GROUP), 16, 1)
    if GROUP > 16:
        values = _mix(values, GROUP // 16, 16)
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
