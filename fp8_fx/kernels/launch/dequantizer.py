"""A launch that writes a weight's values out, for cuBLAS to multiply."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from fp8_fx.formats.format import Quantized, ceil_div
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launch.config import QuantizerConfig, quantizer_config
from fp8_fx.kernels.launch.launcher import Launch, Launcher, Pointer, PointerTo, Written
from fp8_fx.kernels.problem import Operands, Problem
from fp8_fx.kernels.triton.linear import fp8_dequantize

_WARPS = 4


class DequantizeArguments(NamedTuple):
    """The parameters of `fp8_dequantize`, which describes them."""

    codes: Pointer | None
    scales: Pointer | None
    block_scales: Pointer | None
    values: Pointer | None
    N: int
    BLOCK_ROWS: int
    CFG: QuantizerConfig


class Dequantizer(Launcher[int]):
    kernel = fp8_dequantize

    def __init__(self, problem: Problem, gpu: GPU) -> None:
        config = quantizer_config(problem, gpu, _WARPS, problem.M)
        self.config = replace(config, ROWS=8, COLUMNS=512)
        super().__init__(problem, gpu, self.config, num_warps=_WARPS)

    def __call__(self, weight: Quantized, like: Tensor) -> Tensor:
        """The values of one matrix, in the dtype of `like`."""
        (values,) = self.launch(Operands(like).with_weights([weight]))
        assert values is not None
        return values

    def allocate(self, operands: Operands) -> tuple[int, Written]:
        N = operands.codes[0].shape[-2]
        return N, [operands.x.new_empty((N, self.problem.K))]

    def arrange(self, operands: Operands, N: int, written: Written, pointer: PointerTo) -> Launch:
        block_scales = operands.block_scales[0] if operands.block_scales else None
        arguments = DequantizeArguments(
            codes=pointer(operands.codes[0], self.code_dtype),
            scales=pointer(operands.scales[0]),
            block_scales=pointer(block_scales, self.block_scale_dtype),
            values=pointer(written[0]),
            N=N,
            BLOCK_ROWS=self.problem.block_rows,
            CFG=self.config,
        )
        programs = ceil_div(N, self.config.ROWS) * ceil_div(self.problem.K, self.config.COLUMNS)
        return Launch(programs, arguments)
