"""A launch in plain PyTorch: the oracle that kernels must match, and shares no code with them."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_fx.formats.format import FLOAT32, Quantized
from fp8_fx.kernels.problem import Norm, Operands, Problem

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


def epilogue(
    products: Sequence[Tensor], activation: str | None, gated: bool, residual: Tensor | None
) -> list[Tensor]:
    activate = ACTIVATIONS[activation] if activation else lambda y: y
    outputs = [activate(products[0]) * products[1]] if gated else [activate(y) for y in products]
    if residual is None:
        return outputs
    (y,) = outputs
    return [y + residual.reshape(y.shape)]


def tokens_by_expert(
    ends: Tensor | None, owners: Tensor | None
) -> Iterator[tuple[int, slice | Tensor]]:
    """Each expert that has tokens, and an index of them. It reads the tensors on the host."""
    if ends is not None:
        stops = ends.tolist()
        for expert, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
            if start < stop:
                yield expert, slice(start, stop)
    elif owners is not None:
        for expert in owners.unique().tolist():
            yield expert, owners == expert


def expert_of_each_token(tokens: int, ends: Tensor | None, owners: Tensor | None) -> Tensor:
    """Tokens past the last end get the last expert."""
    if ends is None:
        assert owners is not None
        return owners
    rows = torch.arange(tokens, device=ends.device)
    return (rows[:, None] >= ends[:-1]).sum(1)


def normalized(norm: Norm | None, operands: Operands) -> Tensor:
    """The input after a fused norm, in fp32 and not rounded."""
    x, weight, bias = operands.x.float(), operands.norm_weight, operands.norm_bias
    if norm is None:
        return x
    # On a GPU, `mean` multiplies by a rounded reciprocal, and the kernels divide.
    K = x.new_full((), x.shape[-1])
    if norm.centered:
        x = x - x.sum(-1, keepdim=True) / K
    x = x * (x.square().sum(-1, keepdim=True) / K + norm.eps).sqrt().reciprocal()
    samples = len(weight) if norm.batched and weight is not None else 1
    x = x.view(samples, -1, x.shape[-1])
    if weight is not None:
        x = x * (weight.float().unsqueeze(-2) + norm.offset)
    if bias is not None:
        x = x + bias.unsqueeze(-2)
    return x.view(operands.x.shape)


def _product(x: Tensor, x_scale: Tensor | None, weight: Quantized) -> Tensor:
    if x_scale is None:
        return x @ weight.dequantize().T
    # Scales meet first: either alone could overflow a result that is in range.
    scales = (x_scale * weight.scale[:, 0]).clamp_(max=FLOAT32.largest)
    return (x @ weight.unscaled().T).mul_(scales)


@torch.no_grad()
def linear(problem: Problem, operands: Operands) -> list[Tensor]:
    setting, format = problem.setting, problem.setting.input_format
    if format is None:
        x, x_scale = normalized(problem.norm, operands), None
    else:
        if problem.prequantized:
            quantized = operands.quantized_input(setting)
        else:
            x = normalized(problem.norm, operands)
            scale = operands.x_scale
            if problem.scale_by_expert and scale is not None:
                scale = scale[expert_of_each_token(len(x), operands.ends, operands.owners), None]
            quantized = format.quantize(x, scale=scale, scale_ub=setting.scale_ub)
        x, x_scale = quantized.unscaled(), quantized.scale
    products = []
    with torch.autocast(x.device.type, enabled=False):
        for weight, bias in zip(operands.weights(problem.format), operands.biases, strict=True):
            if problem.experts:  # Tokens past the last end belong to none.
                y = x.new_zeros((len(x), weight.shape[-2]))
                for expert, rows in tokens_by_expert(operands.ends, operands.owners):
                    scale = None if x_scale is None else x_scale[rows]
                    y[rows] = _product(x[rows], scale, weight.expert(expert))
                bias = None if bias is None else bias[operands.owners]
            else:
                y = _product(x, x_scale, weight)
            products.append(y if bias is None else y.add_(bias))
    outputs = epilogue(products, problem.activation, problem.gated, operands.residual)
    return [y.to(problem.dtype) for y in outputs]


def add_rms_norm(
    y: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    residual_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The normed value, and the new residual from which it is computed."""
    biased = y.float() if bias is None else y.float() + bias
    total = (biased + residual).to(residual_dtype)
    normed = F.rms_norm(total.float(), y.shape[-1:], eps=eps)
    return (normed if weight is None else normed * weight).to(dtype), total
