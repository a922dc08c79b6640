"""The fused kernel's two halves as two launches, with no handshake between programs.

It gives the same bits, so it is both the fallback and the oracle of the race tests.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.compiler import CompiledKernel

from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launch.fused import Fused
from fp8_fx.kernels.launch.quantizer import Quantizer
from fp8_fx.kernels.launch.tiles import Tile
from fp8_fx.kernels.problem import Operands, Problem


class Split:
    def __init__(self, problem: Problem, gpu: GPU, tile: Tile) -> None:
        self.problem, self.tile = problem, tile
        self.quantize = Quantizer(problem, gpu)
        code_dtype = problem.format.code.dtype
        from_codes = replace(problem, input_dtype=code_dtype, norm=None, scale_by_expert=False)
        self.multiply = Fused(from_codes, gpu, tile)

    def __call__(self, operands: Operands) -> list[Tensor]:
        outputs = self.multiply(self._swizzled_if_needed(self.quantize(operands)))
        return outputs if operands.x.ndim > 1 else [y.view(-1) for y in outputs]

    def build(self, operands: Operands) -> list[CompiledKernel]:
        builds = []
        if not self.problem.prequantized:
            builds = self.quantize.build(operands)
            operands = self.quantize.unwritten_result(operands)
        return builds + self.multiply.build(self._swizzled_if_needed(operands))

    def _swizzled_if_needed(self, operands: Operands) -> Operands:
        if not self.tile.swizzled:
            return operands
        assert operands.x_block_scales is not None
        return operands._replace(
            block_scales=[_swizzle(scales, self.tile) for scales in operands.block_scales],
            x_block_scales=_swizzle(operands.x_block_scales, self.tile),
        )


def _swizzle(scales: Tensor, tile: Tile) -> Tensor:
    """Block scales in the pieces of 128 × 4 that sm_100 copies straight into tensor memory."""
    rows = scales.view(torch.uint8).view(-1, scales.shape[-1])
    missing_rows = -len(rows) % max(tile.BLOCK_M, tile.BLOCK_N)
    pieces = F.pad(rows, (0, 0, 0, missing_rows)).view(-1, 4, 32, rows.shape[1] // 4, 4)
    return pieces.permute(0, 3, 2, 1, 4).contiguous()
