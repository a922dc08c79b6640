"""The library path: quantize, then one `torch._scaled_mm` for each weight."""

import warnings

import torch
from torch import Tensor

from fp8_fx.compat.tensors import scaled_mm
from fp8_fx.formats.fp8 import FP8
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launch import Quantizer
from fp8_fx.kernels.problem import Operands, Problem, Runner


class ScaledMM:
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
                row_scales,
                scale.view(1, -1),
                bias,
                out_dtype=self.problem.dtype,
                use_fast_accum=self.problem.setting.fast_accum,
            ).view(*x.shape[:-1], -1)
            for weight, scale, bias in zip(codes, scales, biases, strict=True)
        ]
