"""The straight-through gradient: that of the unquantized linear."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_fx.kernels import reference
from fp8_fx.kernels.problem import Operands, Problem
from fp8_fx.ops.dispatch import run


class _Launched(NamedTuple):
    """An output that is computed already, and what its gradient may need."""

    y: Tensor
    problem: Problem
    operands: Operands
    # The weight's codes and scales as they came, perhaps as bytes, until backward needs them.
    stored_weight: list[Tensor]


def run_with_gradient(
    problem: Problem, kernel: str, operands: Operands, weights: list[Tensor | None]
) -> list[Tensor]:
    """Launch once, and give each output a node of its own in the autograd graph.

    So siblings stay as independent as the linears that they came from.
    """
    if problem.activation or problem.gated:  # Backward needs their inputs, so they run apart.
        bare = dataclasses.replace(problem, activation=None, gated=False, residual=None)
        products = run_with_gradient(bare, kernel, operands._replace(residual=None), weights)
        outputs = reference.epilogue(products, problem.activation, problem.gated, operands.residual)
        return [y.to(problem.dtype) for y in outputs]
    with torch.no_grad():
        outputs = run(problem, kernel, operands)
    tracked = []
    for index, y in enumerate(outputs):
        stored_weight = [operands.codes[index], operands.scales[index]]
        if operands.block_scales:
            stored_weight.append(operands.block_scales[index])
        launched = _Launched(y, problem, operands, stored_weight)
        inputs = (operands.x, weights[index], operands.biases[index], operands.residual)
        tracked.append(_StraightThrough.apply(launched, *inputs))
    return tracked


class _StraightThrough(torch.autograd.Function):
    """Like eager's linear, it saves the input only for the weight's gradient, and the reverse."""

    @staticmethod
    def forward(
        ctx: Any,
        launched: _Launched,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
    ) -> Tensor:
        # As an argument of its own, the output would come back as a view that refuses writes.
        y, problem, operands, quantized = launched
        _, needs_x, needs_weight, _, _ = ctx.needs_input_grad
        ctx.shapes = x.shape, None if residual is None else residual.shape
        ctx.format = problem.format
        ctx.experts = len(quantized[0]) if problem.experts else 0
        if needs_weight and problem.prequantized:
            x = operands.quantized_input(problem.setting).dequantize()
        # An ordinary weight's copy may be requantized before backward, so it is not saved.
        stored = quantized if needs_x and weight is None else []
        ctx.save_for_backward(
            x.reshape(-1, problem.K).to(y.dtype) if needs_weight else None,
            weight if needs_x else None,
            operands.ends,
            operands.owners,
            *stored,
        )
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 5
        _, needs_x, needs_weight, needs_bias, needs_residual = ctx.needs_input_grad
        x, weight, ends, owners, *stored = ctx.saved_tensors
        x_shape, residual_shape = ctx.shapes
        experts = ctx.experts
        grad = grad.reshape(-1, grad.shape[-1])
        grad_x = grad_weight = None
        if needs_x:
            if stored:
                weight = ctx.format.wrap(*stored).dequantize()
            weight = weight.to(grad.dtype)
            grad_x = _through_experts(grad, weight, ends, owners) if experts else grad @ weight
            grad_x = grad_x.view(x_shape)
        if needs_weight:
            grad_weight = _into_experts(grad, x, ends, owners, experts) if experts else grad.T @ x
        grad_bias = _bias_gradient(grad, owners, experts) if needs_bias else None
        grad_residual = grad.reshape(residual_shape) if needs_residual else None
        return None, grad_x, grad_weight, grad_bias, grad_residual


def _bias_gradient(grad: Tensor, owners: Tensor | None, experts: int) -> Tensor:
    if owners is None:
        return grad.sum(0)
    sums = grad.new_zeros((experts, grad.shape[1]), dtype=torch.float32)
    return sums.index_add(0, owners, grad.float())


# Which tokens an expert has depends on values, so these two are opaque to tracing.
_READS_ON_HOST = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("fp8_fx::through_experts", mutates_args=(), tags=_READS_ON_HOST)
def _through_experts(
    grad: Tensor, weight: Tensor, ends: Tensor | None, owners: Tensor | None
) -> Tensor:
    result = grad.new_zeros((len(grad), weight.shape[2]))
    for expert, rows in reference.tokens_by_expert(ends, owners):
        result[rows] = grad[rows] @ weight[expert]
    return result


@torch.library.custom_op("fp8_fx::into_experts", mutates_args=(), tags=_READS_ON_HOST)
def _into_experts(
    grad: Tensor, x: Tensor, ends: Tensor | None, owners: Tensor | None, experts: int
) -> Tensor:
    result = grad.new_zeros((experts, grad.shape[1], x.shape[1]))
    for expert, rows in reference.tokens_by_expert(ends, owners):
        result[expert] = grad[rows].T @ x[rows]
    return result


_through_experts.register_fake(
    lambda grad, weight, ends, owners: grad.new_empty((grad.shape[0], weight.shape[2]))
)
_into_experts.register_fake(
    lambda grad, x, ends, owners, experts: grad.new_empty((experts, grad.shape[1], x.shape[1]))
)
