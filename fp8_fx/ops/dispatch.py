"""`launch`: from a call's description to the kernel that was chosen for it."""

import dataclasses
import functools
import json
import warnings
from typing import Any

import torch
from torch import Tensor

from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels.problem import ALIGNMENT, Norm, Operands, Problem, aligned, bucket
from fp8_fx.ops.usage import usage_of
from fp8_fx.tuning.probe import Size
from fp8_fx.tuning.select import Choice, choose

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
    fields, defaults = (dataclasses.asdict(x) for x in (problem, Problem(K=0, Ns=())))
    changed = {key: value for key, value in fields.items() if value != defaults[key] and key != "M"}
    return json.dumps([changed, kernel], default=str)


@functools.cache
def parse(call: str, M: int = 1) -> tuple[Problem, str]:
    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(restored, value))
        if isinstance(value, dict):
            return (Setting if "scheme" in value else Norm)(
                **{k: restored(x) for k, x in value.items()}
            )
        is_dtype = isinstance(value, str) and value.startswith("torch.")
        return getattr(torch, value.removeprefix("torch.")) if is_dtype else value

    fields, kernel = json.loads(call)
    return Problem(M=M, **{key: restored(value) for key, value in fields.items()}), kernel


def run(problem: Problem, kernel: str, operands: Operands) -> list[Tensor]:
    def dense(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [dense(each) for each in value] or None
        return None if value is None else value.contiguous()

    return torch.ops.fp8_fx.launch.default(describe(problem, kernel), *dense(operands))


def launch(call: str, x: Tensor, *arguments: Any) -> list[Tensor]:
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
    share = tokens
    if operands.ends is not None:
        share = -(-tokens // len(operands.ends))
    elif operands.owners is not None:
        share = 1
    key = (call, bucket(share), device)
    choice = choices.get(key)
    if choice is None:
        problem, kernel = parse(call, key[1])
        size = Size(tokens, len(operands.codes[0]) if problem.experts else 0)
        choice = choose(problem, size, device, kernel)
        if choice.final:
            choices[key] = choice
    outputs = choice.runner(operands)
    for codes in given_codes:
        usage_of(codes).launches[call, choice.name] = None
    return outputs


def _with_aligned_codes(operands: Operands) -> Operands:
    warnings.warn(
        f"fp8_fx: a weight's codes do not start at a multiple of {ALIGNMENT} bytes, so each call "
        "copies them. Give the weight memory of its own, for example with `weight.clone()`.",
        stacklevel=2,
    )
    return operands._replace(codes=[aligned(codes) for codes in operands.codes])


def _empty_outputs(call: str, x: Tensor, *_: Any) -> list[Tensor]:
    problem, _kernel = parse(call)
    return [x.new_empty((*x.shape[:-1], n), dtype=problem.dtype) for n in problem.output_Ns]


library.impl("launch", launch, "CompositeExplicitAutograd")
# `linear` brings the gradient. Falling through saves a boxed call on every launch.
library.impl("launch", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fp8_fx::launch", _empty_outputs, lib=library)
