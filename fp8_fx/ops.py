"""The `torch.ops.fp8_fx` operators.

`linear` is what a rewritten graph shows. It checks its arguments, brings the gradient, and
decomposes into `launch`, the opaque op that Inductor's code calls. `quantize` decomposes into
ATen ops, so that Inductor can fuse it with whatever comes before.

Graphs pass a weight's codes as bytes, because `opcheck` cannot compare e4m3 tensors.
"""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_fx import reference
from fp8_fx.choice.select import Choice, choose
from fp8_fx.problem import E4M3, FLOATS, KERNELS, MAX_SIBLINGS, Operands, Problem, bucket
from fp8_fx.schemes import SCHEMES, Setting

_library = torch.library.Library("fp8_fx", "DEF")
_library.define("quantize(Tensor x, float? scale_ub=None) -> (Tensor, Tensor)")
_library.define(
    "linear(Tensor x, Tensor[] codes, Tensor[] scales, Tensor?[] biases, Tensor?[] weights, "
    "Tensor? x_scale=None, Tensor? residual=None, *, ScalarType? dtype=None, "
    "str scheme='rowwise', float? scale_ub=None, bool fast_accum=True, str? activation=None, "
    "bool gated=False, str kernel='auto') -> Tensor[]"
)
_library.define(
    "launch(Tensor x, Tensor[] codes, Tensor[] scales, Tensor?[] biases, Tensor? x_scale, "
    "Tensor? residual, str call) -> Tensor[]",
    tags=[torch.Tag.needs_contiguous_strides],
)

# What serves each call, by the call's description, its bucket of tokens and its device.
choices: dict[tuple[str, int, torch.device], Choice] = {}


@functools.cache
def describe(problem: Problem, kernel: str) -> str:
    """One string is far cheaper to dispatch and to look up than a dozen arguments."""
    return json.dumps([dataclasses.astuple(problem)[1:], kernel], default=str)


@functools.cache
def parse(call: str, tokens: int = 1) -> tuple[Problem, str]:
    def as_dtype(name: str | None) -> Any:
        return name and getattr(torch, name.removeprefix("torch."))

    fields, kernel = json.loads(call)
    depth, widths, input_dtype, dtype, setting, biases, activation, gated, residual = fields
    return Problem(
        tokens, depth, tuple(widths), as_dtype(input_dtype), as_dtype(dtype), Setting(*setting),
        tuple(map(as_dtype, biases)), activation, gated, as_dtype(residual),
    ), kernel  # fmt: skip


def _launch(
    x: Tensor, codes: list[Tensor], scales: list[Tensor], biases: list[Tensor | None],
    x_scale: Tensor | None, residual: Tensor | None, call: str,
) -> list[Tensor]:  # fmt: skip
    tokens = x.numel() // x.shape[-1]
    if not tokens:
        return _empty_outputs(x, codes, scales, biases, x_scale, residual, call)
    device = x.device
    if x.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _launch(x, codes, scales, biases, x_scale, residual, call)
    key = (call, bucket(tokens), device)
    choice = choices.get(key)
    if choice is None:
        problem, kernel = parse(call, key[1])
        choice = choose(problem, device, kernel)
        if choice.final:
            choices[key] = choice
    if x.storage_offset() * x.itemsize % 16:  # TMA needs an aligned start.
        x = x.clone()
    codes = [each.view(E4M3) for each in codes]
    return choice.runner(Operands(x, codes, scales, biases, x_scale, residual))


def _empty_outputs(x: Tensor, *arguments: Any) -> list[Tensor]:
    problem, _ = parse(arguments[-1])
    return [x.new_empty((*x.shape[:-1], n), dtype=problem.dtype) for n in problem.output_widths]


def _linear(
    x: Tensor, codes: list[Tensor], scales: list[Tensor], biases: list[Tensor | None],
    weights: list[Tensor | None], x_scale: Tensor | None = None, residual: Tensor | None = None,
    *, dtype: torch.dtype | None = None,
    scheme: str = "rowwise", scale_ub: float | None = None, fast_accum: bool = True,
    activation: str | None = None, gated: bool = False, kernel: str = "auto",
) -> list[Tensor]:  # fmt: skip
    """`activation(x @ w.T + bias) + residual` for each weight; `weights` serve the gradient."""
    if x.dtype == E4M3:
        if x_scale is None:
            x_scale = x.new_ones((), dtype=torch.float32)
        x_scale = x_scale.float().expand(*x.shape[:-1], 1)
    problem = Problem(
        0,
        int(x.shape[-1]),
        tuple(int(each.shape[0]) for each in codes),
        x.dtype,
        dtype or (torch.bfloat16 if x.dtype == E4M3 else x.dtype),
        Setting(scheme, scale_ub, fast_accum),
        tuple(None if bias is None else bias.dtype for bias in biases),
        activation,
        gated,
        None if residual is None else residual.dtype,
    )
    operands = Operands(x, codes, scales, biases, x_scale, residual)
    _validate(problem, operands, weights, kernel)
    differentiable = [x, residual, *biases, *weights]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in differentiable):
        constants = [x_scale, *codes, *scales]
        return list(_StraightThrough.apply(problem, kernel, *differentiable, *constants))
    return _run(problem, kernel, operands)


def _run(problem: Problem, kernel: str, operands: Operands) -> list[Tensor]:
    def dense(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [dense(each) for each in value]
        return None if value is None else value.contiguous()

    return torch.ops.fp8_fx.launch.default(*dense(operands), describe(problem, kernel))


def _validate(problem: Problem, operands: Operands, weights: Sequence[Any], kernel: str) -> None:
    """Kernels index by the problem's sizes, so a tensor that disagrees must not reach them."""

    def require(condition: Any, rule: str) -> None:
        if not condition:
            raise ValueError(f"fp8_fx.linear: {rule}")

    x, codes, scales, biases, x_scale, residual = operands
    widths, depth = problem.widths, problem.depth
    require(kernel in KERNELS, f"kernel must be one of {KERNELS}")
    require(problem.setting.scheme in SCHEMES, f"scheme must be one of {tuple(SCHEMES)}")
    require(problem.activation in (None, *reference.ACTIVATIONS), "unknown activation")
    require(x.dtype in (*FLOATS, E4M3) and problem.dtype in FLOATS, "unsupported dtype")
    require(1 <= len(widths) <= MAX_SIBLINGS, f"it takes 1 to {MAX_SIBLINGS} weights")
    require(len(scales) == len(biases) == len(weights) == len(widths), "lists must be equally long")
    require(depth and all(widths), "weights must not be empty")
    require(not problem.gated or widths == widths[:1] * 2, "a gate needs two equal weights")
    require((x_scale is None) == (x.dtype != E4M3), "x_scale goes with an e4m3 input")
    require(
        x.dtype != E4M3 or SCHEMES[problem.setting.scheme].quantizes_input,
        "a weight-only layer takes no e4m3 input",
    )
    for width, weight, scale, bias in zip(widths, codes, scales, biases, strict=True):
        require(
            weight.dtype in (E4M3, torch.uint8) and weight.shape == (width, depth),
            "codes must be e4m3 [N, K]",
        )
        require(scale.dtype == torch.float32 and scale.shape == (width, 1), "scales are f32 [N, 1]")
        require(bias is None or bias.shape == (width,), "a bias must be [N]")
    if residual is not None:
        require(len(problem.output_widths) == 1, "a residual needs a single output")
        require(residual.numel() * depth == x.numel() * widths[0], "residual and output must match")
    tensors = [*codes, *scales, *biases, x_scale, residual]
    require(all(t is None or t.device == x.device for t in tensors), "tensors must share a device")


class _StraightThrough(torch.autograd.Function):
    """The gradient of the unquantized linear. An activation's input is computed again."""

    @staticmethod
    def _unpack(tensors: Sequence[Any], count: int) -> tuple[Operands, Sequence[Tensor | None]]:
        x, residual, *rest = tensors
        biases, weights, (x_scale, *stored) = (
            rest[:count],
            rest[count : 2 * count],
            rest[2 * count :],
        )
        return Operands(x, stored[:count], stored[count:], biases, x_scale, residual), weights

    @staticmethod
    def forward(ctx: Any, problem: Problem, kernel: str, *tensors: Any) -> tuple[Tensor, ...]:
        operands, _ = _StraightThrough._unpack(tensors, len(problem.widths))
        ctx.problem, ctx.kernel = problem, kernel
        ctx.residual_shape = None if operands.residual is None else operands.residual.shape
        ctx.save_for_backward(tensors[0], None, *tensors[2:])
        outputs, count = _run(problem, kernel, operands), len(problem.widths)
        needs_x, _, *needs = ctx.needs_input_grad[2:]
        if len(outputs) > 1 and not needs_x:  # A frozen layer stays so beside a trained sibling.
            frozen = [y for i, y in enumerate(outputs) if not (needs[i] or needs[count + i])]
            ctx.mark_non_differentiable(*frozen)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        problem, count = ctx.problem, len(ctx.problem.widths)
        operands, weights = _StraightThrough._unpack(ctx.saved_tensors, count)
        needs_x, needs_residual, *needs = ctx.needs_input_grad[2:]
        grad_residual = grads[0].reshape(ctx.residual_shape) if needs_residual else None
        if problem.activation or problem.gated:
            bare = dataclasses.replace(problem, activation=None, gated=False, residual=None)
            products = _run(bare, ctx.kernel, operands)
            grads = _epilogue_gradient(problem, products, grads)

        x = operands.x
        if operands.x_scale is not None:
            x = reference.dequantize(x, operands.x_scale)
        rows = x.reshape(-1, problem.depth).to(problem.dtype)
        grad_x, grad_biases, grad_weights = None, [], []
        for index, (grad, weight) in enumerate(zip(grads, weights, strict=True)):
            grad = grad.reshape(-1, problem.widths[index])
            if needs_x:
                if weight is None:
                    codes = operands.codes[index].view(E4M3)
                    weight = reference.dequantize(codes, operands.scales[index])
                part = (grad @ weight.to(grad.dtype)).view(x.shape)
                grad_x = part if grad_x is None else grad_x + part
            grad_biases.append(grad.sum(0) if needs[index] else None)
            grad_weights.append(grad.T @ rows if needs[count + index] else None)
        constants = [None] * (1 + 2 * count)
        return None, None, grad_x, grad_residual, *grad_biases, *grad_weights, *constants


def _epilogue_gradient(
    problem: Problem, products: list[Tensor], grads: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in products]
        outputs = reference.epilogue(leaves, problem.activation, problem.gated)
    return torch.autograd.grad(outputs, leaves, grads)


_library.impl("quantize", reference.quantize, "CompositeImplicitAutograd")
_library.impl("linear", _linear, "CompositeImplicitAutograd")
_library.impl("launch", _launch, "CompositeExplicitAutograd")
# `linear` brings the gradient. Falling through saves a boxed call on every launch.
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fp8_fx::launch", _empty_outputs, lib=_library)

linear = torch.ops.fp8_fx.linear.default
quantize = torch.ops.fp8_fx.quantize.default
