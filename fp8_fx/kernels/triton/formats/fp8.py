"""e4m3 codes with row scales, and the pieces that other formats build on.

Each format has three functions:

- `encode` turns fp32 values of [ROWS, COLUMNS], already divided by their row scales, into bytes,
  and into block scales too if it has any;
- `decode` turns such codes and block scales back into values;
- `multiply` is one step of the main loop. It adds the product of two tiles to `total`.
"""

import triton
import triton.language as tl

from fp8_fx.formats import format

E4M3_MAX = tl.constexpr(format.E4M3.largest)
FLOAT32_MAX = tl.constexpr(format.FLOAT32.largest)
AMAX_FLOOR = tl.constexpr(format.AMAX_FLOOR)
TO_E4M3 = tl.constexpr("cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;")


@triton.jit
def magnitude(values: tl.tensor) -> tl.tensor:
    """As integers, magnitudes keep their order and NaN is the largest, so a max keeps it."""
    return values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """The scale that maps a `magnitude` to the largest code."""
    amax = largest.to(tl.float32, bitcast=True)
    if CFG.scale_ub is not None:
        amax = tl.where(amax <= FLOAT32_MAX, tl.minimum(amax, CFG.scale_ub), amax)
    FLOOR: tl.constexpr = AMAX_FLOOR * CFG.format.code.largest / E4M3_MAX
    return tl.div_rn(tl.where(amax < FLOOR, FLOOR, amax), CFG.format.code.largest)


@triton.jit
def in_blocks(values: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = CFG.format.block_size
    return tl.reshape(values, [values.shape[0], values.shape[1] // SIZE, SIZE])


@triton.jit
def encode(scaled: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """The cast rounds to nearest even, saturates and keeps NaN."""
    if CFG.fnuz:  # The same bits mean half as much in fnuz, which has its NaN at 0x80.
        scaled = tl.clamp(scaled, -E4M3_MAX, E4M3_MAX, propagate_nan=tl.PropagateNan.ALL)
        bits = (scaled * 0.5).to(tl.float8e4b8).to(tl.uint8, bitcast=True)
        return bits if CFG.stores_fnuz else tl.where(bits == 0x80, 0x7F, bits).to(tl.uint8)
    elif CFG.casts_in_ptx and scaled.numel == 1:  # The instruction takes two values.
        twice = tl.inline_asm_elementwise(TO_E4M3, "=h,r,r", [scaled, scaled], tl.uint16, True, 1)
        return twice.to(tl.uint8)
    elif CFG.casts_in_ptx:
        return tl.inline_asm_elementwise(TO_E4M3, "=h,r,r", [scaled], tl.uint8, True, 2)
    else:
        return scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def _as_fnuz(codes: tl.tensor) -> tl.tensor:
    """Read e4m3 as fnuz, where it has half the value, -0 would be NaN, and NaN would be 240."""
    bits = codes.to(tl.uint8, bitcast=True)
    bits = tl.where(bits == 0x80, 0, tl.where(bits & 0x7F == 0x7F, 0x80, bits))
    return bits.to(tl.uint8).to(tl.float8e4b8, bitcast=True)


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """To fp16. Bytes stand for e4m3 on a GPU that has none."""
    if codes.dtype == tl.uint8:  # These fp16 bits are the value / 256.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        bits = tl.where(bits & 0x3F80 == 0x3F80, 0x7E00, bits)  # NaN
        return bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0
    else:
        return codes.to(tl.float16)


@triton.jit
def decode(codes: tl.tensor, scales: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    return from_e4m3(codes)


def _unpacking(kind: str, shift: int, mask: int, factor: int) -> tl.constexpr:
    """PTX from four e4m3 codes to two pairs of 16-bit floats. It turns NaN into 480.

    `prmt` extends two codes to 16 bits by their signs. Shifted and masked, those are the values
    but for the exponent's bias, which a product with `factor` restores. The addend is -0.
    """
    pair = "prmt.b32 t, w, 0, {1}; shl.b32 t, t, {2}; and.b32 t, t, {3}; fma.rn.{4}x2 {0}, t, f, z;"
    low, high = (
        pair.format(*x, shift, mask * 0x10001, kind) for x in (("$0", 0x9180), ("$1", 0xB3A2))
    )
    constants = f"mov.b32 w, $2; mov.b32 f, {factor * 0x10001}; mov.b32 z, {0x80008000};"
    return tl.constexpr(f"{{ .reg .b32 w, t, f, z; {constants} {low} {high} }}")


TO_FP16 = _unpacking("f16", shift=7, mask=0xBF80, factor=0x5C00)  # 2**8
TO_BF16 = _unpacking("bf16", shift=4, mask=0x87F0, factor=0x6F80)  # 2**120, less the gain of 2**24


@triton.jit
def multiply_unpacked(
    x: tl.tensor, codes: tl.tensor, total: tl.tensor, FP16: tl.constexpr, BF16: tl.constexpr
) -> tl.tensor:
    """FP16 and BF16 are the PTX that turns four codes into values of that type."""
    PTX: tl.constexpr = FP16 if x.dtype == tl.float16 else BF16
    values = tl.inline_asm_elementwise(PTX, "=r,=r,r", [codes], x.dtype, is_pure=True, pack=4)
    return tl.dot(values, x.T, total)


@triton.jit
def multiply_values(
    x: tl.tensor, values: tl.tensor, total: tl.tensor, CFG: tl.constexpr
) -> tl.tensor:
    """For a weight that was dequantized in registers, where only the left operand may be."""
    if CFG.gain != 1:
        values = values.to(tl.float32) * (1 / CFG.gain)
    return tl.dot(values.to(x.dtype), x.T, total, input_precision="ieee")


@triton.jit
def multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    """These are block scales, or None. Row scales wait for the epilogue."""
    if CFG.unpacks_pairs:
        return multiply_unpacked(x, weight, total, TO_FP16, TO_BF16)
    elif CFG.dequantizes:
        if x.dtype == tl.uint8:  # The input came as codes, to a GPU that has no FP8.
            x = from_e4m3(x)
        return multiply_values(x, from_e4m3(weight), total, CFG)
    else:
        if CFG.fnuz:  # Weights on such a GPU hold no -0, so their bits are valid as they are.
            weight = weight.to(tl.float8e4b8, bitcast=True)
            x = x.to(tl.float8e4b8, bitcast=True) if CFG.stores_fnuz else _as_fnuz(x)
        if CFG.swap:
            left, right = weight, x
        else:
            left, right = x, weight
        if CFG.unit_scaled_mma:
            left_ones = tl.full([left.shape[0], CFG.BLOCK_K // 32], 127, tl.uint8)
            right_ones = tl.full([right.shape[0], CFG.BLOCK_K // 32], 127, tl.uint8)
            return tl.dot_scaled(left, left_ones, "e4m3", right.T, right_ones, "e4m3", total)
        elif CFG.promotes_steps:  # The keyword keeps Triton from folding the sum into the product.
            return total + tl.dot(left, right.T, max_num_imprecise_acc=CFG.promote_every)
        else:
            return tl.dot(left, right.T, total, max_num_imprecise_acc=CFG.promote_every)
