"""e4m3 codes with row scales, and the pieces that other formats build on.

Each format has two functions. `encode` turns fp32 values of [ROWS, COLUMNS], already divided by
their row scales, into bytes, and into block scales too if it has any. `multiply` is one step of
the main loop: it adds the product of a tile of the input and a tile of the weight to `total`.
"""

import triton
import triton.language as tl

from fp8_fx.formats import format

E4M3_MAX = tl.constexpr(format.E4M3.largest)
FLOAT32_MAX = tl.constexpr(format.FLOAT32.largest)
AMAX_FLOOR = tl.constexpr(format.AMAX_FLOOR)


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
        return tl.where(bits == 0x80, 0x7F, bits).to(tl.uint8)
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
    if CFG.dequantizes:
        return multiply_values(x, from_e4m3(weight), total, CFG)
    else:
        if CFG.fnuz:
            x, weight = _as_fnuz(x), _as_fnuz(weight)
        if CFG.swap:
            left, right = weight, x
        else:
            left, right = x, weight
        return tl.dot(left, right.T, total, max_num_imprecise_acc=CFG.promote_every)
