"""One step of the main loop for each scheme: add one tile's product to the accumulator."""

import triton
import triton.language as tl

from fp8_fx.kernels.codes import FLOAT32_MAX, as_fnuz, from_e4m3, from_nvfp4

E2M1 = tl.constexpr("e2m1")


@triton.jit
def _fp8_step(x: tl.tensor, weight: tl.tensor, total: tl.tensor, B: tl.constexpr) -> tl.tensor:
    if B.fnuz:
        x, weight = as_fnuz(x), as_fnuz(weight)
    if B.swap:
        left, right = weight, x
    else:
        left, right = x, weight
    return tl.dot(left, right.T, total, max_num_imprecise_acc=B.promote_every)


@triton.jit
def _decoded_step(x: tl.tensor, values: tl.tensor, total: tl.tensor, B: tl.constexpr) -> tl.tensor:
    if B.gain != 1:
        values = values.to(tl.float32) * (1 / B.gain)
    # The decoded weight is in registers, where only the left operand may be.
    return tl.dot(values.to(x.dtype), x.T, total, input_precision="ieee")


@triton.jit
def plain_step(x: tl.tensor, weight: tl.tensor, total: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """For schemes whose scales all wait for the epilogue."""
    if B.decodes:
        return _decoded_step(x, from_e4m3(weight), total, B)
    else:
        return _fp8_step(x, weight, total, B)


@triton.jit
def blockwise_step(
    x: tl.tensor, x_scale: tl.tensor, weight: tl.tensor, scale: tl.tensor, total: tl.tensor,
    B: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Scales are columns. The weight's has one entry where the whole tile shares it."""
    part = plain_step(x, weight, tl.full(total.shape, 0, tl.float32), B)
    factor = scale if B.swap else scale.T
    if x_scale is not None:
        factor *= x_scale.T if B.swap else x_scale
        factor = tl.minimum(factor, FLOAT32_MAX, tl.PropagateNan.ALL)
    return total + part * factor


@triton.jit
def nvfp4_step(
    x: tl.tensor, x_blocks: tl.tensor, weight: tl.tensor, blocks: tl.tensor, total: tl.tensor,
    B: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if B.decodes:
        if x_blocks is not None:
            x = from_nvfp4(x, x_blocks)
        return _decoded_step(x, from_nvfp4(weight, blocks), total, B)
    elif B.swap:
        return tl.dot_scaled(weight, blocks, E2M1, x.T, x_blocks, E2M1, total)
    else:
        return tl.dot_scaled(x, x_blocks, E2M1, weight.T, blocks, E2M1, total)
