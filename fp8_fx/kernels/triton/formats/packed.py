"""Microscaled codes to 16-bit values, two at a time, in inline PTX.

Each piece takes a word of codes and their block scales, and gives their products. Triton's own
casts would take a code at a time through fp32, and several times as many instructions.
"""

import triton
import triton.language as tl

_MINUS_ZEROS = 0x80008000  # As the addend of `fma`, it changes no product.


def _table(*entries: int) -> str:
    """Eight bytes, as the two words from which `prmt` picks."""
    low, high = (int.from_bytes(bytes(entries[at : at + 4]), "little") for at in (0, 4))
    return f"{low}, {high}"


def _from_e2m1(kind: str, high_bytes: str, low_bytes: str | None) -> tl.constexpr:
    """From eight codes in $4, and a pair of scales for each two in $5 to $8, to $0 to $3.

    `prmt` takes four nibbles, so the codes themselves pick their values' bytes from a table. A
    code's sign is the top bit of a byte of the word, or of the word shifted by a nibble. Table 248
    of `lop3` is `a | b & c`.
    """
    lines = [
        ".reg .b32 sizes, shifted, signs, high, low, z, p0, p1, p2, p3",
        f"mov.b32 z, {_MINUS_ZEROS}",
        f"and.b32 sizes, $4, {0x77777777}",
        "shl.b32 shifted, $4, 4",
    ]
    for first, bytes_of_signs in ((0, 0x5140), (2, 0x7362)):
        if first:
            lines.append("shr.u32 sizes, sizes, 16")
        lines += [
            f"prmt.b32 high, {high_bytes}, sizes",
            f"prmt.b32 low, {low_bytes}, sizes" if low_bytes else "mov.b32 low, 0",
            f"prmt.b32 signs, shifted, $4, {bytes_of_signs}",
            f"lop3.b32 high, high, signs, {0x80808080}, 248",
        ]
        for pair, interleaving in ((first, 0x5140), (first + 1, 0x7362)):
            lines.append(f"prmt.b32 p{pair}, low, high, {interleaving}")
            lines.append(f"fma.rn.{kind}x2 p{pair}, p{pair}, ${5 + pair}, z")
    # Results come last, because one may share its register with an operand.
    lines += [f"mov.b32 ${pair}, p{pair}" for pair in range(4)]
    return tl.constexpr(f"{{ {'; '.join(lines)}; }}")


def _from_e4m3(kind: str, shift: int, mask: int, bias: int | None) -> tl.constexpr:
    """From four codes in $2, and their scales in $3 and $4, to $0 and $1. NaN reads as 480.

    As in `fp8.py`, shifted and masked codes are their values but for the exponent's `bias`.
    """
    lines = [".reg .b32 z, bias, p0, p1", f"mov.b32 z, {_MINUS_ZEROS}"]
    if bias:
        lines.append(f"mov.b32 bias, {bias * 0x10001}")
    for pair, extension in enumerate((0x9180, 0xB3A2)):
        lines += [
            f"prmt.b32 p{pair}, $2, 0, {extension}",
            f"shl.b32 p{pair}, p{pair}, {shift}",
            f"and.b32 p{pair}, p{pair}, {mask * 0x10001}",
        ]
        if bias:
            lines.append(f"fma.rn.{kind}x2 p{pair}, p{pair}, bias, z")
        lines.append(f"fma.rn.{kind}x2 p{pair}, p{pair}, ${3 + pair}, z")
    lines += ["mov.b32 $0, p0", "mov.b32 $1, p1"]
    return tl.constexpr(f"{{ {'; '.join(lines)}; }}")


# The bytes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
E2M1_TO_FP16 = _from_e2m1("f16", _table(0, 0x38, 0x3C, 0x3E, 0x40, 0x42, 0x44, 0x46), None)
E2M1_TO_BF16 = _from_e2m1(
    "bf16",
    high_bytes=_table(0, 0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40),
    low_bytes=_table(0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0),
)
# In fp16 the bias of 2**8 goes into the scales, of which small ones would underflow without it.
E4M3_TO_FP16 = _from_e4m3("f16", shift=7, mask=0xBF80, bias=None)
E4M3_TO_BF16 = _from_e4m3("bf16", shift=4, mask=0x87F0, bias=0x7B80)  # 2**120


@triton.jit
def exactly_to_bf16(values: tl.tensor) -> tl.tensor:
    """For fp32 values that need no rounding."""
    high_bits = values.to(tl.uint32, bitcast=True) >> 16
    return high_bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _for_each_byte(scales: tl.tensor, codes: tl.tensor) -> tl.tensor:
    REPEATS: tl.constexpr = codes.shape[1] // scales.shape[1]
    repeated = tl.broadcast_to(scales[:, :, None], [scales.shape[0], scales.shape[1], REPEATS])
    return tl.reshape(repeated, codes.shape)


@triton.jit
def unpack_e2m1(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The values, in the 16-bit type of `scales`."""
    PTX: tl.constexpr = E2M1_TO_FP16 if scales.dtype == tl.float16 else E2M1_TO_BF16
    twice = scales.to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001
    words = tl.inline_asm_elementwise(
        PTX, "=r,=r,=r,=r,r,r,r,r,r", [pairs, _for_each_byte(twice, pairs)], tl.uint32, True, 4
    )
    values = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return tl.reshape(values.to(scales.dtype, bitcast=True), [pairs.shape[0], 2 * pairs.shape[1]])


@triton.jit
def unpack_e4m3(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The values, in the 16-bit type of `scales`. In fp16, those must be 2**8 times too large."""
    PTX: tl.constexpr = E4M3_TO_FP16 if scales.dtype == tl.float16 else E4M3_TO_BF16
    operands = [codes.to(tl.uint8, bitcast=True), _for_each_byte(scales, codes)]
    return tl.inline_asm_elementwise(PTX, "=r,=r,r,r,r", operands, scales.dtype, True, 4)
