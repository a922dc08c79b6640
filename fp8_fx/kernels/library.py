"""Candidates that leave the product to cuBLAS or hipBLAS."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_fx.compat.tensors import integer_mm, scaled_mm
from fp8_fx.formats.format import FLOAT32, Quantized
from fp8_fx.formats.fp8 import FP8
from fp8_fx.kernels import reference
from fp8_fx.kernels.config import quantizer_config
from fp8_fx.kernels.devices import GPU, gpu_of
from fp8_fx.kernels.launch import Quantizer
from fp8_fx.kernels.launcher import Launcher, Pointer
from fp8_fx.kernels.linear import fp8_dequantize
from fp8_fx.kernels.problem import Operands, Problem, Runner, aligned


def _around(
    problem: Problem, operands: Operands, product: Callable[[Any, Quantized], Tensor]
) -> list[Tensor]:
    """A whole launch in PyTorch, from the fp32 product of some of the tokens with one matrix."""
    products = []
    for weight, bias in zip(operands.weights(problem.format), operands.biases, strict=True):
        if problem.experts:
            y = operands.x.new_zeros((len(operands.x), weight.shape[-2]), dtype=torch.float32)
            for expert, rows in reference.tokens_by_expert(operands.ends, operands.owners):
                y[rows] = product(rows, weight.expert(expert))
            bias = None if bias is None else bias[operands.owners]
        else:
            y = product(slice(None), weight)
        products.append(y if bias is None else y.add_(bias))
    outputs = reference.epilogue(products, problem.activation, problem.gated, operands.residual)
    return [y.to(problem.dtype).view(*operands.x.shape[:-1], -1) for y in outputs]


class IntegerMM:
    """For int8 on a GPU whose tensor cores Triton does not use: quantize, then `torch._int_mm`."""

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        self.problem, self.quantize = problem, Quantizer(problem, gpu)

    def __call__(self, operands: Operands) -> list[Tensor]:
        _, codes, scale, *_ = self.quantize(operands).quantized_input(self.problem.setting)

        def product(rows: Any, weight: Quantized) -> Tensor:
            x, (N, K) = codes.view(-1, self.problem.K)[rows], weight.shape
            # It takes more than 16 tokens, and other sizes that are multiples of 8.
            left = _padded(x, max(len(x), 17), K + -K % 8)
            sums = integer_mm(left, _padded(weight.codes, N + -N % 8, K + -K % 8).T)[: len(x), :N]
            return sums * (scale.view(-1, 1)[rows] * weight.scale.T).clamp_(max=FLOAT32.largest)

        return _around(self.problem, operands, product)


def _padded(matrix: Tensor, height: int, width: int) -> Tensor:
    more = (0, width - matrix.shape[1], 0, height - matrix.shape[0])
    return F.pad(matrix, more) if any(more) else matrix


class Dequantized(Launcher):
    """For weight-only schemes: write each weight out in the input's dtype, then multiply."""

    kernel = fp8_dequantize

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        config = quantizer_config(problem, gpu, 4, problem.M)
        self.config = replace(config, ROWS=8, COLUMNS=512)
        super().__init__(problem, gpu, num_warps=4)

    def __call__(self, operands: Operands) -> list[Tensor]:
        problem, x = self.problem, operands.x.view(-1, self.problem.K)
        # The library rounds to the input's dtype, which will do only if nothing else follows.
        alone = not (problem.activation or problem.gated or problem.residual or problem.experts)
        # It may also round parts of a sum, and so fail its check: then another kernel must be left.
        alone = alone and self.gpu.architecture.has_triton_mma
        with torch.autocast(x.device.type, enabled=False):
            if alone and {problem.dtype, *problem.biases} <= {x.dtype, None}:
                layers = zip(operands.weights(problem.format), operands.biases, strict=True)
                return [F.linear(operands.x, self._values(x, w), bias) for w, bias in layers]
            return _around(problem, operands, lambda rows, w: _in_fp32(x[rows], self._values(x, w)))

    def _values(self, x: Tensor, weight: Quantized) -> Tensor:
        return self.launch(Operands(x).with_weights([weight]))[0]

    def allocate(self, operands: Operands) -> tuple[int, list[Tensor]]:
        N = operands.codes[0].shape[-2]
        return N, [operands.x.new_empty((N, self.problem.K))]

    def arguments(self, operands: Operands, made: Any, pointer: Pointer) -> tuple[int, list[Any]]:
        (N, (values,)), block_scales = made, operands.block_scales
        return -(-N // self.config.ROWS) * -(-self.problem.K // self.config.COLUMNS), [
            pointer(operands.codes[0], self.code),
            pointer(operands.scales[0]),
            pointer(block_scales[0], self.block_scale) if block_scales else None,
            pointer(values),
            N,
            self.problem.block_rows,
            self.config,
        ]


def _in_fp32(x: Tensor, weight: Tensor) -> Tensor:
    old = not gpu_of(x.device).architecture.has_triton_mma  # Such a GPU has no bf16 products.
    if x.is_cuda and (x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and not old)):
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T


class ScaledMM:
    """Quantize, then one `torch._scaled_mm` for each weight."""

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        self.problem = problem
        self.quantize = Quantizer(problem, gpu)

    @staticmethod
    def refusal(problem: Problem, gpu: GPU) -> str | None:
        """Why the library cannot compute this problem with one rounding, if it cannot."""
        if gpu.architecture.fnuz:
            return "this card's library takes only fnuz codes"
        if not isinstance(problem.format, FP8) or problem.experts:
            return "it is used only for one matrix with row scales"
        if problem.activation or problem.gated or problem.residual:
            return "it has no epilogues"
        if problem.dtype != torch.bfloat16 or set(problem.biases) - {None, torch.bfloat16}:
            return "it needs a bf16 output and bias"
        if any(size % 16 for size in (problem.K, *problem.Ns)):
            return "it needs sizes that are multiples of 16"
        return None

    def build(self, operands: Operands) -> list[Any]:
        return [] if self.problem.prequantized else self.quantize.build(operands)

    def backed_by(self, spare: Runner) -> Runner:
        """cuBLAS refuses some token counts of a shape whose other counts it accepts."""

        def run(operands: Operands) -> list[Tensor]:
            try:
                return self(operands)
            except RuntimeError as error:
                if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                    raise
                warnings.warn("fp8_fx: cuBLAS refused a shape; using Triton for it.", stacklevel=2)
                return spare(operands)

        return run

    def __call__(self, operands: Operands) -> list[Tensor]:
        x, codes, scales, biases, x_scale, *_ = self.quantize(operands)
        assert x_scale is not None
        rows, row_scales = x.view(-1, x.shape[-1]), x_scale.view(-1, 1)
        return [
            scaled_mm(
                rows,
                weight.view(x.dtype).T,
                aligned(row_scales),
                aligned(scale).view(1, -1),
                None if bias is None else aligned(bias),
                out_dtype=self.problem.dtype,
                use_fast_accum=self.problem.setting.fast_accum,
            ).view(*operands.x.shape[:-1], -1)
            for weight, scale, bias in zip(codes, scales, biases, strict=True)
        ]
