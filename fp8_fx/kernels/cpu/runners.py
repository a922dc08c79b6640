"""Compute a problem with the C++ kernels."""

import functools
from ctypes import byref, c_int64
from dataclasses import replace

import torch
from torch import Tensor

from fp8_fx.compat.tensors import allocator
from fp8_fx.formats.format import round_up
from fp8_fx.kernels import reference
from fp8_fx.kernels.cpu import build
from fp8_fx.kernels.cpu.structs import CCall, call_struct, problem_struct
from fp8_fx.kernels.problem import Operands, Problem, Runner, output_layouts

FEW_TOKENS = 64  # With more, PyTorch's matrix product is faster.
_PIECE = 2**19  # weights that are decoded at a time: 2 MB, which stay in the caches
_empty = allocator("cpu")


def cpu_runner(problem: Problem, flags: tuple[str, ...] = build.FLAGS) -> Runner:
    return Experts(problem, flags) if problem.experts else Dense(problem, flags)


class Dense:
    """One call of C++ for few tokens. For more, PyTorch multiplies decoded pieces."""

    def __init__(self, problem: Problem, flags: tuple[str, ...]) -> None:
        self.problem = problem
        self.kernels = build.load_kernels(problem.format, flags)
        self.problem_pointer = byref(problem_struct(problem))
        self.layouts = functools.lru_cache(1024)(functools.partial(output_layouts, problem))
        self.has_few_tokens = not problem.prequantized and problem.M <= FEW_TOKENS
        self.has_tensor_scale = problem.setting.has_tensor_scale and not problem.prequantized

    def __call__(self, operands: Operands) -> list[Tensor]:
        outputs = [_empty(*layout) for layout in self.layouts(operands.x.shape)]
        call = call_struct(operands, outputs, self.has_tensor_scale)
        if self.has_few_tokens:
            self.kernels.linear(self.problem_pointer, byref(call))
        else:
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                self._many_tokens(operands, call)
        return outputs

    def _many_tokens(self, operands: Operands, call: CCall) -> None:
        def run(function: str, *arguments: int | Tensor) -> None:
            words = [c_int64(x.data_ptr() if isinstance(x, Tensor) else x) for x in arguments]
            getattr(self.kernels, function)(self.problem_pointer, byref(call), *words)

        problem, M, K = self.problem, call.M, round_up(self.problem.K, 16)
        empty = functools.partial(operands.x.new_empty, dtype=torch.float32)
        x, x_scales = empty((M, K)), empty(M)
        if problem.prequantized:
            quantized = operands.quantized_input(problem.setting)
            x.zero_()[:, : problem.K] = quantized.unscaled().view(M, -1)
            x_scales.copy_(quantized.scale.flatten())
        else:
            run("quantize_tokens", x, x_scales)
        # The product packs the tokens anew for each piece, so with many of them pieces are larger.
        height = max(_PIECE // K // 16 * 16, min(M, 1024), 16)
        values = empty((min(height, max(problem.Ns)), K))
        for output, N in enumerate(problem.output_Ns):
            for first in range(0, N, height):
                count, sums = min(height, N - first), []
                for which in (0, 1) if problem.gated else (output,):
                    run("decode_rows", which, first, count, values)
                    sums.append(x @ values[:count].T)
                run("finish_rows", output, first, count, x_scales, sums[0], sums[-1])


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
        self.for_few_tokens = Dense(replace(one_expert, M=FEW_TOKENS), flags)
        self.for_many_tokens = Dense(replace(one_expert, M=FEW_TOKENS + 1), flags)

    def __call__(self, operands: Operands) -> list[Tensor]:
        problem, x = self.problem, operands.x
        products = [x.new_zeros((len(x), N), dtype=torch.float32) for N in problem.Ns]
        for expert, rows in reference.tokens_by_expert(operands.ends, operands.owners):
            own = self._operands_of(expert, rows, operands)
            dense = self.for_few_tokens if len(own.x) <= FEW_TOKENS else self.for_many_tokens
            for y, part in zip(products, dense(own), strict=True):
                y[rows] = part
        for y, bias in zip(products, operands.biases, strict=True):
            if bias is not None:
                y += bias.detach()[operands.owners]
        outputs = reference.epilogue(products, problem.activation, problem.gated, operands.residual)
        return [y.detach().to(problem.dtype) for y in outputs]

    def _operands_of(self, expert: int, rows: slice | Tensor, operands: Operands) -> Operands:
        weights = [stack.expert(expert) for stack in operands.weights(self.problem.format)]
        own = Operands(operands.x[rows], biases=[None] * len(weights), x_scale=operands.x_scale)
        if self.problem.prequantized:
            own = own.with_input(operands.quantized_input(self.problem.setting).expert(rows))
        return own.with_weights(weights)
