"""The numerics in plain PyTorch. It is the CPU path and the oracle that kernels must match."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_fx.problem import E4M3, Operands, Problem
from fp8_fx.schemes import AMAX_FLOOR, E4M3_MAX, FLOAT32_MAX, SCHEMES

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def quantize(values: Tensor, scale_ub: float | None = None) -> tuple[Tensor, Tensor]:
    """Return e4m3 codes and one fp32 scale for each row, with a last dimension of 1."""
    values = values.float()
    amax = values.abs().amax(-1, keepdim=True)
    if scale_ub is not None:  # An infinite row must stay visibly broken, not saturate.
        amax = torch.where(amax < math.inf, amax.clamp(max=scale_ub), amax)
    # On a GPU, dividing by a Python number multiplies by its rounded reciprocal.
    scale = amax.clamp(min=AMAX_FLOOR) / amax.new_full((), E4M3_MAX)
    return (values * scale.reciprocal()).clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3), scale


def dequantize(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.float() * scale


def epilogue(products: Sequence[Tensor], activation: str | None, gated: bool) -> list[Tensor]:
    activate = ACTIVATIONS[activation] if activation else lambda y: y
    if gated:
        return [activate(products[0]) * products[1]]
    return [activate(y) for y in products]


@torch.no_grad()
def linear(problem: Problem, operands: Operands) -> list[Tensor]:
    x, x_scale = operands.x, operands.x_scale
    if x_scale is None and SCHEMES[problem.setting.scheme].quantizes_input:
        x, x_scale = quantize(x, problem.setting.scale_ub)
    x = x.float()
    products = []
    with torch.autocast(x.device.type, enabled=False):
        for codes, scale, bias in zip(
            operands.codes, operands.scales, operands.biases, strict=True
        ):
            if x_scale is None:
                y = x @ dequantize(codes, scale).T
            else:  # Scales meet first: either alone could overflow a result that is in range.
                y = (x @ codes.float().T).mul_((x_scale * scale[:, 0]).clamp_(max=FLOAT32_MAX))
            products.append(y if bias is None else y.add_(bias))
    outputs = epilogue(products, problem.activation, problem.gated)
    if operands.residual is not None:
        outputs[0] += operands.residual.view(outputs[0].shape)
    return [y.to(problem.dtype) for y in outputs]
