"""Candidates that leave the product to cuBLAS, or to hipBLAS on AMD."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.compiler import CompiledKernel

from fp8_fx.compat.tensors import integer_mm, scaled_mm
from fp8_fx.formats.format import FLOAT32, Quantized, round_up
from fp8_fx.kernels import reference
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launch.dequantizer import Dequantizer
from fp8_fx.kernels.launch.quantizer import Quantizer
from fp8_fx.kernels.problem import Operands, Problem, Runner, aligned
from fp8_fx.warning import warn

Rows = slice | Tensor  # an index of tokens


class ScaledMM:
    """Quantize, then one `torch._scaled_mm` for each weight."""

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        self.problem = problem
        self.quantize = Quantizer(problem, gpu)

    @staticmethod
    def refusal(problem: Problem, gpu: GPU) -> str | None:
        """Why cuBLAS cannot compute this problem with one rounding, if it cannot."""
        if gpu.architecture.fnuz:
            return "hipBLAS takes only fnuz codes on this card"
        if not problem.format.has_scaled_mm or problem.experts:
            return "it is used only for one matrix with row scales"
        if problem.has_epilogue:
            return "it has no epilogues"
        if problem.dtype != torch.bfloat16 or set(problem.biases) - {None, torch.bfloat16}:
            return "it needs a bf16 output and bias"
        if any(size % 16 for size in (problem.K, *problem.Ns)):
            return "it needs sizes that are multiples of 16"
        return None

    def build(self, operands: Operands) -> list[CompiledKernel]:
        return [] if self.problem.prequantized else self.quantize.build(operands)

    def backed_by(self, fallback: Runner) -> Runner:
        """cuBLAS refuses some token counts of a shape whose other counts it accepts."""

        def run(operands: Operands) -> list[Tensor]:
            try:
                return self(operands)
            except RuntimeError as error:
                if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                    raise
                warn("fp8_fx: cuBLAS refused a shape; using Triton for it.")
                return fallback(operands)

        return run

    def __call__(self, operands: Operands) -> list[Tensor]:
        quantized = self.quantize(operands)
        assert quantized.x_scale is not None
        x_codes = quantized.x.view(-1, self.problem.K)
        x_scales = aligned(quantized.x_scale.view(-1, 1))
        outputs = []
        for codes, scale, bias in zip(
            operands.codes, operands.scales, operands.biases, strict=True
        ):
            y = scaled_mm(
                x_codes,
                codes.view(x_codes.dtype).T,
                x_scales,
                aligned(scale).view(1, -1),
                None if bias is None else aligned(bias),
                out_dtype=self.problem.dtype,
                use_fast_accum=self.problem.setting.fast_accum,
            )
            outputs.append(y.view(*operands.x.shape[:-1], -1))
        return outputs


class IntegerMM:
    """For int8 on a GPU whose tensor cores Triton does not use: quantize, then `torch._int_mm`."""

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        self.problem = problem
        self.quantize = Quantizer(problem, gpu)

    def build(self, operands: Operands) -> list[CompiledKernel]:
        return [] if self.problem.prequantized else self.quantize.build(operands)

    def __call__(self, operands: Operands) -> list[Tensor]:
        quantized = self.quantize(operands).quantized_input(self.problem.setting)
        x_codes, x_scales = quantized.codes.view(-1, self.problem.K), quantized.scale.view(-1, 1)

        def product(rows: Rows, weight: Quantized) -> Tensor:
            tokens = x_codes[rows]
            M, (N, K) = len(tokens), weight.shape
            # It takes more than 16 tokens, and other sizes that are multiples of 8.
            left = _padded(tokens, max(M, 17), round_up(K, 8))
            right = _padded(weight.codes, round_up(N, 8), round_up(K, 8))
            sums = integer_mm(left, right.T)[:M, :N]
            return sums * (x_scales[rows] * weight.scale.T).clamp_(max=FLOAT32.largest)

        return _whole_launch(self.problem, operands, product)


class Dequantized:
    """For weight-only schemes: write each weight out in the input's dtype, then multiply."""

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        self.problem, self.gpu = problem, gpu
        self.dequantize = Dequantizer(problem, gpu)

    def build(self, operands: Operands) -> list[CompiledKernel]:
        return self.dequantize.build(operands)

    def __call__(self, operands: Operands) -> list[Tensor]:
        problem, x = self.problem, operands.x
        tokens = x.view(-1, problem.K)

        def product(rows: Rows, weight: Quantized) -> Tensor:
            return self._product_in_fp32(tokens[rows], self.dequantize(weight, like=x))

        with torch.autocast(x.device.type, enabled=False):
            if not self._is_one_linear(x.dtype):
                return _whole_launch(problem, operands, product)
            layers = zip(operands.weights(problem.format), operands.biases, strict=True)
            return [F.linear(x, self.dequantize(weight, like=x), bias) for weight, bias in layers]

    def _is_one_linear(self, input_dtype: torch.dtype) -> bool:
        """`F.linear` rounds to the input's dtype, which will do only if nothing else follows."""
        problem = self.problem
        has_one_dtype = {problem.dtype, *problem.biases} <= {input_dtype, None}
        # It may also round parts of a sum, and so fail its check: then another kernel must be left.
        has_rivals = self.gpu.architecture.has_triton_mma
        return has_one_dtype and has_rivals and not (problem.has_epilogue or problem.experts)

    def _product_in_fp32(self, x: Tensor, weight: Tensor) -> Tensor:
        has_bf16 = self.gpu.architecture.has_triton_mma  # Older GPUs have no bf16 products.
        if x.is_cuda and (x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and has_bf16)):
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return x.float() @ weight.float().T


def _whole_launch(
    problem: Problem, operands: Operands, product: Callable[[Rows, Quantized], Tensor]
) -> list[Tensor]:
    """A launch in PyTorch, from the fp32 product of some of the tokens with one matrix."""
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


def _padded(matrix: Tensor, height: int, width: int) -> Tensor:
    padding = (0, width - matrix.shape[1], 0, height - matrix.shape[0])
    return F.pad(matrix, padding) if any(padding) else matrix
