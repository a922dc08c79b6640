"""Single numbers to codes and back, on any card."""

import triton
import triton.language as tl

from fp8_fx.formats import schemes

E4M3_MAX = tl.constexpr(schemes.E4M3_MAX)
E2M1_MAX = tl.constexpr(schemes.E2M1_MAX)
FLOAT32_MAX = tl.constexpr(schemes.FLOAT32_MAX)


@triton.jit
def to_e4m3(scaled: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """As bytes. The cast rounds to nearest even, saturates and keeps NaN."""
    if B.fnuz:  # The same bits mean half as much in fnuz, which has its NaN at 0x80.
        scaled = tl.clamp(scaled, -E4M3_MAX, E4M3_MAX, propagate_nan=tl.PropagateNan.ALL)
        bits = (scaled * 0.5).to(tl.float8e4b8).to(tl.uint8, bitcast=True)
        return tl.where(bits == 0x80, 0x7F, bits).to(tl.uint8)
    else:
        return scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def as_fnuz(codes: tl.tensor) -> tl.tensor:
    """Read e4m3 as fnuz, where it has half the value, -0 would be NaN, and NaN would be 240."""
    bits = codes.to(tl.uint8, bitcast=True)
    bits = tl.where(bits == 0x80, 0, tl.where(bits & 0x7F == 0x7F, 0x80, bits))
    return bits.to(tl.uint8).to(tl.float8e4b8, bitcast=True)


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """To fp16. Bytes stand for e4m3 on a card that has none."""
    if codes.dtype == tl.uint8:  # These fp16 bits are the value / 256.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        bits = tl.where(bits & 0x3F80 == 0x3F80, 0x7E00, bits)  # NaN
        return bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0
    else:
        return codes.to(tl.float16)


@triton.jit
def to_e2m1_pairs(scaled: tl.tensor) -> tl.tensor:
    """Two columns to a byte. Each threshold is a midpoint, and ties go to the even code."""
    size = tl.abs(scaled)
    index = tl.where(size > 0.25, 1, 0) + tl.where(size >= 0.75, 1, 0) + tl.where(size > 1.25, 1, 0)
    index += tl.where(size >= 1.75, 1, 0) + tl.where(size > 2.5, 1, 0)
    index += tl.where(size >= 3.5, 1, 0) + tl.where(size > 5.0, 1, 0)
    nibbles = index + tl.where(scaled < 0, 8, 0)
    even, odd = tl.split(tl.reshape(nibbles, [scaled.shape[0], scaled.shape[1] // 2, 2]))
    return (even | odd << 4).to(tl.uint8)


@triton.jit
def from_nvfp4(pairs: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Codes times their block scales, which is exact in fp16 and in bf16."""
    wide = pairs.to(tl.uint16)
    even = (wide & 0x07) << 9 | (wide & 0x08) << 12
    odd = (wide & 0x70) << 5 | (wide & 0x80) << 8
    # These fp16 bits are the value / 2**14.
    values = tl.join(even, odd).to(tl.uint16).to(tl.float16, bitcast=True) * 16384.0
    values = tl.reshape(values, [blocks.shape[0], blocks.shape[1], 16])
    values *= from_e4m3(blocks)[:, :, None]
    return tl.reshape(values, [pairs.shape[0], pairs.shape[1] * 2])
