"""From accumulators to stored outputs: scales, bias, activation, gate and residual, in fp32."""

import triton
import triton.language as tl

from fp8_fx.kernels.triton.formats.fp8 import FLOAT32_MAX


@triton.jit
def _normal_cdf(y: tl.tensor) -> tl.tensor:
    """Abramowitz and Stegun 26.2.17: within 7.5e-8, in half the instructions of `erf`."""
    t = 1.0 / (1.0 + 0.2316419 * tl.abs(y))
    series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
    series = t * (0.319381530 + t * (-0.356563782 + t * series))
    tail = 0.3989422804014327 * tl.exp(-0.5 * y * y) * series
    return tl.where(y < 0, tail, 1.0 - tail)


@triton.jit
def activate(y: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    if CFG.activation == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif CFG.activation == "silu":
        y = y * tl.sigmoid(y)
    elif CFG.activation == "gelu":
        y = y * _normal_cdf(y)
    elif CFG.activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        y = y * tl.sigmoid(1.5957691216057308 * y * (1.0 + 0.044715 * y * y))
    return y


@triton.jit
def scale_and_bias(
    total: tl.tensor,
    x_scale: tl.tensor,
    scales: tl.tensor,
    biases: tl.tuple,
    owners: tl.tensor,
    which: tl.tensor,
    columns: tl.tensor,
    N: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    """Dequantize the product with weight number `which`, and add that weight's bias.

    Of a stack of biases, each token gets the row that `owners` names.
    """
    inside = columns < N
    scale = x_scale[:, None] * tl.load(scales + columns, inside, 0.0)[None, :]
    # Each bias may be absent or have its own dtype, so they are masked rather than picked.
    bias = tl.zeros(columns.shape if owners is None else total.shape, tl.float32)
    for index in tl.static_range(tl.constexpr(CFG.weights)):
        if biases[index] is not None:
            wanted = columns < tl.where(which == index, N, 0)
            if owners is None:
                bias += tl.load(biases[index] + columns, wanted, 0.0).to(tl.float32)
            else:
                at = biases[index] + owners * N + columns[None, :]
                bias += tl.load(at, wanted[None, :], 0.0).to(tl.float32)
    y = total * tl.minimum(scale, FLOAT32_MAX, tl.PropagateNan.ALL)
    if CFG.gain != 1:
        y *= CFG.gain
    return y + (bias[None, :] if owners is None else bias)


@triton.jit
def halves(total: tl.tensor) -> tl.tuple:
    """The left and right columns. This only renames registers."""
    pairs = tl.reshape(total, [total.shape[0], 2, total.shape[1] // 2])
    return tl.split(tl.permute(pairs, [0, 2, 1]))
