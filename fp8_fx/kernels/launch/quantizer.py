"""A launch that only quantizes the input. Another one, ours or cuBLAS's, then multiplies."""

from dataclasses import replace
from typing import NamedTuple

from fp8_fx.formats.format import ceil_div
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launch.config import QuantizerConfig, quantizer_config
from fp8_fx.kernels.launch.launcher import Launch, Launcher, Pointer, PointerTo, Written
from fp8_fx.kernels.problem import Operands, Problem
from fp8_fx.kernels.triton.linear import fp8_quantize


class QuantizeArguments(NamedTuple):
    """The parameters of `fp8_quantize`, which describes them."""

    x: Pointer | None
    x_codes: Pointer | None
    x_scales: Pointer | None
    x_block_scales: Pointer | None
    tensor_scale: Pointer | None
    ends: Pointer | None
    owners: Pointer | None
    experts: int | None
    M: int
    norm_weight: Pointer | None
    norm_bias: Pointer | None
    sample_M: int | None
    CFG: QuantizerConfig


class _Sizes(NamedTuple):
    M: int
    experts: int | None


class Quantizer(Launcher[_Sizes]):
    kernel = fp8_quantize

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        num_warps = 4 if problem.K <= 4096 else 8
        config = quantizer_config(problem, gpu, num_warps, problem.M)
        self.config = replace(config, ROWS=max(min(2048 // config.COLUMNS, 8), 1))
        super().__init__(problem, gpu, self.config, num_warps=num_warps)

    def __call__(self, operands: Operands) -> Operands:
        """The same operands, with a quantized input."""
        if self.problem.prequantized:
            return operands
        return _with_input(operands, self.launch(operands))

    def unwritten_result(self, operands: Operands) -> Operands:
        """What a call returns, without the launch: enough to build the kernel that follows."""
        _, written = self.allocate(operands)
        return _with_input(operands, written)

    def allocate(self, operands: Operands) -> tuple[_Sizes, Written]:
        format, x = self.problem.setting.input_format, operands.x
        assert format is not None
        quantized = format.empty(x.shape if x.ndim > 1 else (1, *x.shape), x.device)
        experts = len(operands.codes[0]) if self.problem.scale_by_expert else None
        sizes = _Sizes(x.numel() // self.problem.K, experts)
        return sizes, (quantized.codes, quantized.scale, quantized.block_scales)

    def arrange(
        self, operands: Operands, sizes: _Sizes, written: Written, pointer: PointerTo
    ) -> Launch:
        (M, experts), by_expert = sizes, self.problem.scale_by_expert
        codes, scales, block_scales = written
        arguments = QuantizeArguments(
            x=pointer(operands.x),
            x_codes=pointer(codes, self.code_dtype),
            x_scales=pointer(scales),
            x_block_scales=pointer(block_scales, self.block_scale_dtype),
            tensor_scale=pointer(operands.x_scale),
            ends=pointer(operands.ends) if by_expert else None,
            owners=pointer(operands.owners) if by_expert else None,
            experts=experts,
            M=M,
            norm_weight=pointer(operands.norm_weight),
            norm_bias=pointer(operands.norm_bias),
            sample_M=self.tokens_per_sample(operands, M),
            CFG=self.config,
        )
        return Launch(ceil_div(M, self.config.ROWS), arguments)


def _with_input(operands: Operands, written: Written) -> Operands:
    codes, scales, block_scales = written
    assert codes is not None
    return operands._replace(x=codes, x_scale=scales, x_block_scales=block_scales)
