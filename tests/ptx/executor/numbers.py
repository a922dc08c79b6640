"""PTX's number types. Floats travel as their bits, and are worked on as float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Float(NamedTuple):
    dtype: type  # of its bits
    mantissa_bits: int
    lowest_exponent: int  # of a normal number
    largest: float
    nan: int  # the bits of the NaN that instructions produce
    decode: Callable  # from bits to float64
    pack: Callable  # from float64 to bits, for values that it holds exactly

    def encode(self, values, toward_zero=False, saturate=False):
        """The bits of the nearest numbers. A tie goes to the even one."""
        if toward_zero:  # That never overflows.
            values = np.where(np.isinf(values), values, values.clip(-self.largest, self.largest))
        if saturate:
            values = values.clip(-self.largest, self.largest)
        if toward_zero or self is not F32:  # NumPy's own cast rounds to fp32, and is quicker.
            exponent = np.maximum(np.frexp(values)[1] - 1, self.lowest_exponent)
            step = np.ldexp(1.0, exponent - self.mantissa_bits)
            values = (np.trunc if toward_zero else np.rint)(values / step) * step
        bits = self.pack(values)
        bits[np.isnan(values)] = self.nan
        return bits

    def flush(self, values):
        """What `.ftz` does: subnormal numbers become zeros."""
        return np.where(np.abs(values) < 2.0**self.lowest_exponent, values * 0, values)


def _all_values(exponent_bits, mantissa_bits):
    """The value of each code of a small float type that has a sign and no infinity."""
    codes = np.arange(2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = np.divmod(codes, 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    significand = (exponent > 0) + mantissa / 2**mantissa_bits
    magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - bias)
    return np.concatenate([magnitudes, -magnitudes])


E2M1_VALUES = _all_values(2, 1)
E4M3_VALUES = _all_values(4, 3)
E4M3_VALUES[[0x7F, 0xFF]] = np.nan
E8M0_VALUES = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)


def _decode_f32(bits):
    return bits.view(np.float32).astype(np.float64)


def _pack_f32(values):
    return values.astype(np.float32).view(np.uint32)


def _decode_f16(bits):
    return bits.view(np.float16).astype(np.float64)


def _pack_f16(values):
    return values.astype(np.float16).view(np.uint16)


def _decode_bf16(bits):
    return _decode_f32(bits.astype(np.uint32) << 16)


def _pack_bf16(values):
    return (_pack_f32(values) >> 16).astype(np.uint16)


def _pack_e4m3(values):
    magnitudes = np.searchsorted(E4M3_VALUES[:0x7F], np.abs(values))
    return (magnitudes + 0x80 * np.signbit(values)).astype(np.uint8)


F32 = Float(np.uint32, 23, -126, (2 - 2**-23) * 2.0**127, 0x7FFFFFFF, _decode_f32, _pack_f32)
FLOATS = {
    "f32": F32,
    "f16": Float(np.uint16, 10, -14, 65504.0, 0x7FFF, _decode_f16, _pack_f16),
    "bf16": Float(np.uint16, 7, -126, (2 - 2**-7) * 2.0**127, 0x7FFF, _decode_bf16, _pack_bf16),
    "e4m3": Float(np.uint8, 3, -6, 448.0, 0x7F, E4M3_VALUES.take, _pack_e4m3),
}
# How each type is held. One that ends in "x2" is a pair in one register, the first in the low half.
DTYPES = {
    name: np.dtype(dtype)
    for name, dtype in {
        "pred": bool,
        **{f"{kind}{8 * size}": f"u{size}" for kind in "bu" for size in (1, 2, 4, 8)},
        **{f"s{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
        **{name: format.dtype for name, format in FLOATS.items()},
        **dict.fromkeys(("f16x2", "bf16x2", "s16x2", "u16x2"), np.uint32),
        "f32x2": np.uint64,
        "e4m3x2": np.uint16,
    }.items()
}


def width_of(type_name):
    """In bits."""
    return 8 * DTYPES[type_name].itemsize


def element_of(type_name):
    return type_name.removesuffix("x2")


def unpacked(bits, type_name):
    """The float64 numbers in registers. A pair's two follow each other."""
    format = FLOATS[element_of(type_name)]
    return format.decode(bits.view(format.dtype))


def fused_multiply_add(left, right, addend):
    """`left * right + addend`, such that a later rounding to fp32 is as good as the only one."""
    product = left * right  # Exact, for factors of up to 26 bits.
    total = product + addend
    addend_part = total - product
    error = (product - (total - addend_part)) + (addend - addend_part)
    # An inexact sum must not look like a tie. One whose last bit is odd cannot.
    moves = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(total, error * np.inf), total)
