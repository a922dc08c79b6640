"""Compute a problem with the C++ kernels."""

import functools
from ctypes import byref, c_int64

import torch
from torch import Tensor

from fp8_fx.compat.tensors import allocator, integer_mm
from fp8_fx.formats.format import round_up
from fp8_fx.kernels import reference
from fp8_fx.kernels.cpu import build
from fp8_fx.kernels.cpu.structs import CCall, call_struct, problem_struct
from fp8_fx.kernels.problem import Operands, Problem, Runner, output_layouts

_empty = allocator("cpu")
_FEW_TOKENS = 64  # Up to this, our own loops beat any product of PyTorch.
_PIECE = 2**19  # weights that PyTorch multiplies at a time: 2 MB in fp32, which stay in the caches


def cpu_runner(problem: Problem, flags: tuple[str, ...] = build.FLAGS) -> Runner:
    return Experts(problem, flags) if problem.experts else Dense(problem, flags)


class Dense:
    """One call of C++. With many tokens, PyTorch multiplies where it has better instructions."""

    def __init__(self, problem: Problem, flags: tuple[str, ...]) -> None:
        self.problem = problem
        self.kernels = build.load_kernels(problem.format, flags)
        self.problem_pointer = byref(problem_struct(problem))
        self.layouts = functools.lru_cache(1024)(functools.partial(output_layouts, problem))
        self.scale_field = "tensor_scale" if problem.setting.has_tensor_scale else None
        if problem.prequantized:
            self.scale_field = "x_scales"
        instructions = build.instructions(self.kernels)
        is_integer = problem.format.code.is_integer and not problem.weight_only
        self.uses_amx = is_integer and "amx" in instructions
        self.uses_pytorch = self.uses_amx or "portable" in instructions

    def __call__(self, operands: Operands) -> list[Tensor]:
        outputs = [_empty(*layout) for layout in self.layouts(operands.x.shape)]
        if self.scale_field == "x_scales":
            values = operands.quantized_input(self.problem.setting).unscaled()
            operands = operands._replace(x=values.contiguous())
        call = call_struct(operands, outputs, self.scale_field)
        if self.uses_pytorch and call.M > _FEW_TOKENS:
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                self._through_pytorch(operands, call)
        else:
            self.kernels.linear(self.problem_pointer, byref(call))
        return outputs

    def _through_pytorch(self, operands: Operands, call: CCall) -> None:
        def run(function: str, *arguments: int | Tensor) -> None:
            words = [c_int64(x.data_ptr() if isinstance(x, Tensor) else x) for x in arguments]
            getattr(self.kernels, function)(self.problem_pointer, byref(call), *words)

        problem, M = self.problem, call.M
        K = self.kernels.padded_size(c_int64(problem.K))
        empty = functools.partial(operands.x.new_empty, dtype=torch.float32)
        x, x_scales = empty((M, K)), empty(M)
        run("prepare_tokens", x, x_scales)
        if self.uses_amx:
            x = x[:, : problem.K].to(torch.int8)

        def product(which: int, first: int, count: int) -> Tensor:
            if self.uses_amx:
                return integer_mm(x, operands.codes[which][first : first + count].T).float()
            values = empty((count, K))
            run("decode_rows", which, first, count, values)
            return x @ values.T

        # The product packs the tokens anew for each piece, so with many of them pieces are larger.
        height = round_up(max(_PIECE // K, min(M, 1024)), 16)
        for output, N in enumerate(problem.output_Ns):
            for first in range(0, N, height):
                count = min(height, N - first)
                sums = product(output, first, count)
                up = product(1, first, count) if problem.gated else sums
                run("finish_rows", output, first, count, x_scales, sums, up)


class Experts:
    """The dense kernel for each expert that has tokens."""

    def __init__(self, problem: Problem, flags: tuple[str, ...]) -> None:
        self.problem = problem
        one_expert = Problem(
            K=problem.K,
            Ns=problem.Ns,
            input_dtype=problem.input_dtype,
            dtype=torch.float32,
            setting=problem.setting,
            biases=(None,) * len(problem.Ns),
            scales_by_row=problem.scales_by_row,
        )
        self.dense = Dense(one_expert, flags)

    def __call__(self, operands: Operands) -> list[Tensor]:
        problem, x = self.problem, operands.x
        products = [x.new_zeros((len(x), N), dtype=torch.float32) for N in problem.Ns]
        for expert, rows in reference.tokens_by_expert(operands.ends, operands.owners):
            own = self._operands_of(expert, rows, operands)
            for y, part in zip(products, self.dense(own), strict=True):
                y[rows] = part
        for y, bias in zip(products, operands.biases, strict=True):
            if bias is not None:
                y += bias.detach()[operands.owners]
        outputs = reference.epilogue(products, problem.activation, problem.gated, operands.residual)
        return [y.detach().to(problem.dtype) for y in outputs]

    def _operands_of(self, expert: int, rows: slice | Tensor, operands: Operands) -> Operands:
        weights = [stack.expert(expert) for stack in operands.weights(self.problem.format)]
        scale = operands.x_scale
        if self.problem.scale_by_expert and scale is not None:
            scale = scale[expert : expert + 1]
        own = Operands(operands.x[rows], biases=[None] * len(weights), x_scale=scale)
        if self.problem.prequantized:
            own = own.with_input(operands.quantized_input(self.problem.setting).expert(rows))
        return own.with_weights(weights)
