"""`launch`: from a call's description to the kernel that was chosen for it."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_fx.formats.format import ceil_div
from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels.problem import ALIGNMENT, Norm, Operands, Problem, aligned, bucket
from fp8_fx.ops.usage import usage_of
from fp8_fx.tuning.probe import Size
from fp8_fx.tuning.select import Choice, choose
from fp8_fx.warning import warn

library = torch.library.Library("fp8_fx", "DEF")
# Each argument costs time on every call, so what only some schemes need comes last.
library.define(
    "launch(str call, Tensor x, Tensor[] codes, Tensor[] scales, Tensor?[] biases, "
    "Tensor? x_scale=None, Tensor? residual=None, Tensor[]? block_scales=None, "
    "Tensor? x_block_scales=None, Tensor? ends=None, Tensor? owners=None, "
    "Tensor? norm_weight=None, Tensor? norm_bias=None) -> Tensor[]",
    tags=[torch.Tag.needs_contiguous_strides],
)

# What serves each call, by the call's description, its bucket of tokens and its device.
choices: dict[tuple[str, int, torch.device], Choice] = {}


@functools.cache
def describe(problem: Problem, kernel: str) -> str:
    """One string is far cheaper to dispatch and to look up than a dozen arguments."""
    fields, defaults = dataclasses.asdict(problem), dataclasses.asdict(Problem(K=0, Ns=()))
    changed = {key: value for key, value in fields.items() if value != defaults[key] and key != "M"}
    return json.dumps([changed, kernel], default=str)


@functools.cache
def parse(call: str, M: int = 1) -> tuple[Problem, str]:
    """The problem and the kernel that `describe` was given."""
    fields, kernel = json.loads(call)
    fields = _from_json(fields)
    if "setting" in fields:
        fields["setting"] = Setting(**fields["setting"])
    if "norm" in fields:
        fields["norm"] = Norm(**fields["norm"])
    return Problem(M=M, **fields), kernel


def _from_json(value: object) -> Any:
    """Bring back the tuples and dtypes, which JSON lacks."""
    if isinstance(value, list):
        return tuple(map(_from_json, value))
    if isinstance(value, dict):
        return {key: _from_json(item) for key, item in value.items()}
    if isinstance(value, str) and value.startswith("torch."):
        return getattr(torch, value.removeprefix("torch."))
    return value


def run(problem: Problem, kernel: str, operands: Operands) -> list[Tensor]:
    return torch.ops.fp8_fx.launch.default(describe(problem, kernel), *map(_contiguous, operands))


def _contiguous(operand: Tensor | Sequence[Tensor | None] | None) -> object:
    """An empty list becomes None, which is cheaper to dispatch."""
    if isinstance(operand, Tensor):
        return operand.contiguous()
    return [_contiguous(tensor) for tensor in operand] if operand else None


def launch(call: str, x: Tensor, *arguments: Any) -> list[Tensor]:
    """`call` is what `describe` gave, and the rest are the fields of `Operands`."""
    tokens = x.numel() // x.shape[-1]
    if not tokens:
        return _empty_outputs(call, x)
    device = x.device
    if x.is_cuda and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(call, x, *arguments)
    operands = Operands(aligned(x), *arguments)
    given_codes = operands.codes
    for codes in given_codes:
        if codes.data_ptr() % ALIGNMENT and x.is_cuda:
            operands = _with_aligned_codes(operands)
            break
    tokens_per_weight = tokens
    if operands.ends is not None:
        tokens_per_weight = ceil_div(tokens, len(operands.ends))
    elif operands.owners is not None:
        tokens_per_weight = 1
    M = bucket(tokens_per_weight)
    key = (call, M, device)
    choice = choices.get(key)
    if choice is None:
        problem, kernel = parse(call, M)
        size = Size(tokens, len(operands.codes[0]) if problem.experts else 0)
        choice = choose(problem, size, device, kernel)
        if choice.final:
            choices[key] = choice
    outputs = choice.runner(operands)
    for codes in given_codes:
        usage_of(codes).launches[call, choice.name] = None
    return outputs


def _with_aligned_codes(operands: Operands) -> Operands:
    warn(
        f"fp8_fx: a weight's codes do not start at a multiple of {ALIGNMENT} bytes, so each call "
        "copies them. Give the weight memory of its own, for example with `weight.clone()`."
    )
    return operands._replace(codes=[aligned(codes) for codes in operands.codes])


def _empty_outputs(call: str, x: Tensor, *_: object) -> list[Tensor]:
    problem, _kernel = parse(call)
    return [x.new_empty((*x.shape[:-1], N), dtype=problem.dtype) for N in problem.output_Ns]


library.impl("launch", launch, "CompositeExplicitAutograd")
# `linear` brings the gradient. Falling through saves a boxed call on every launch.
library.impl("launch", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fp8_fx::launch", _empty_outputs, lib=library)
