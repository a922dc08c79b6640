"""One step of the main loop for each scheme: add one tile's product to the accumulator."""

import triton
import triton.language as tl


@triton.jit
def _as_fnuz(codes: tl.tensor) -> tl.tensor:
    """Read e4m3 as fnuz, where it has half the value, -0 would be NaN, and NaN would be 240."""
    bits = codes.to(tl.uint8, bitcast=True)
    bits = tl.where(bits == 0x80, 0, tl.where(bits & 0x7F == 0x7F, 0x80, bits))
    return bits.to(tl.uint8).to(tl.float8e4b8, bitcast=True)


@triton.jit
def rowwise_step(x: tl.tensor, weight: tl.tensor, total: tl.tensor, B: tl.constexpr) -> tl.tensor:
    if B.fnuz:
        x, weight = _as_fnuz(x), _as_fnuz(weight)
    if B.swap:
        left, right = weight, x
    else:
        left, right = x, weight
    return tl.dot(left, right.T, total, max_num_imprecise_acc=B.promote_every)


@triton.jit
def weight_only_step(
    x: tl.tensor, weight: tl.tensor, total: tl.tensor, B: tl.constexpr
) -> tl.tensor:
    if weight.dtype == tl.uint8:  # No e4m3 on this card. These fp16 bits are the value / 256.
        bits = weight.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        values = bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0
    else:
        values = weight.to(tl.float16)
    if B.gain != 1:
        values = values.to(tl.float32) * (1 / B.gain)
    # The decoded weight is in registers, where only the left operand may be.
    return tl.dot(values.to(x.dtype), x.T, total, input_precision="ieee")
