"""The straight-through gradient: that of the unquantized linear."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_fx import reference
from fp8_fx.ops.dispatch import run, typed
from fp8_fx.problem import Operands, Problem


class StraightThrough(torch.autograd.Function):
    """`tensors` are the input, the residual, the biases and the unquantized weights."""

    @staticmethod
    def forward(
        ctx: Any, problem: Problem, kernel: str, operands: Operands, *tensors: Any
    ) -> tuple[Tensor, ...]:
        x, residual, *rest = tensors
        ctx.problem, ctx.kernel, ctx.constants = problem, kernel, operands._asdict()
        ctx.constants |= {"x": None, "biases": None, "residual": None}
        ctx.residual_shape = None if residual is None else residual.shape
        ctx.save_for_backward(x, *rest)
        outputs, count = run(problem, kernel, operands), len(problem.widths)
        needs_x, _, *needs = ctx.needs_input_grad[3:]
        if len(outputs) > 1 and not needs_x:  # A frozen layer stays so beside a trained sibling.
            frozen = [y for i, y in enumerate(outputs) if not (needs[i] or needs[count + i])]
            ctx.mark_non_differentiable(*frozen)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        problem, count = ctx.problem, len(ctx.problem.widths)
        x, *rest = ctx.saved_tensors
        operands = Operands(**ctx.constants | {"x": x, "biases": rest[:count]})
        needs_x, needs_residual, *needs = ctx.needs_input_grad[3:]
        grad_residual = grads[0].reshape(ctx.residual_shape) if needs_residual else None
        if problem.activation or problem.gated:  # Its input is computed again.
            bare = dataclasses.replace(problem, activation=None, gated=False, residual=None)
            grads = _epilogue_gradient(problem, run(bare, ctx.kernel, operands), grads)

        if problem.prequantized and operands.x_scale is not None:
            x = reference.dequantize(x, operands.x_scale, operands.x_blocks)
        rows = x.reshape(-1, problem.depth).to(problem.dtype)
        routing, experts = (operands.ends, operands.owners), len(operands.codes[0])
        grad_x, grad_biases, grad_weights = None, [], list[Tensor | None]()
        for index, (grad, weight) in enumerate(zip(grads, rest[count:], strict=True)):
            grad = grad.reshape(-1, problem.widths[index])
            if needs_x:
                if weight is None:
                    weight = reference.dequantize(*typed(*operands).weights[index])
                weight = weight.to(grad.dtype)
                part = (
                    _through_experts(grad, weight, *routing) if problem.experts else grad @ weight
                )
                grad_x = part.view(x.shape) if grad_x is None else grad_x + part.view(x.shape)
            grad_biases.append(
                _bias_gradient(grad, operands.owners, experts) if needs[index] else None
            )
            if not needs[count + index]:
                grad_weights.append(None)
            elif problem.experts:
                grad_weights.append(_into_experts(grad, rows, *routing, experts))
            else:
                grad_weights.append(grad.T @ rows)
        return None, None, None, grad_x, grad_residual, *grad_biases, *grad_weights


def _epilogue_gradient(
    problem: Problem, products: list[Tensor], grads: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in products]
        outputs = reference.epilogue(leaves, problem.activation, problem.gated)
    return torch.autograd.grad(outputs, leaves, grads)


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
