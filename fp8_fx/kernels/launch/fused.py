"""One launch that quantizes the input, multiplies, and applies the epilogue."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8_fx.compat.tensors import allocator
from fp8_fx.formats.format import ceil_div, round_up
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launch.config import Config, config_for
from fp8_fx.kernels.launch.counters import counters_for
from fp8_fx.kernels.launch.launcher import Launch, Launcher, Pointer, PointerTo, Written
from fp8_fx.kernels.launch.tiles import Tile, count_tiles
from fp8_fx.kernels.problem import MAX_SIBLINGS, Layout, Operands, Problem, output_layouts
from fp8_fx.kernels.triton.linear import fp8_linear

Matrix: TypeAlias = Pointer | TensorDescriptor | None
_NO_SIBLINGS = (None,) * MAX_SIBLINGS
_SCRATCH_ALIGNMENT = 256


class LinearArguments(NamedTuple):
    """The parameters of `fp8_linear`, which describes them."""

    x: Pointer | None
    x_codes: Pointer | None
    x_scales: Pointer | None
    x_block_scales: Pointer | None
    tensor_scale: Pointer | None
    x_tiles: Matrix
    weight0: Matrix
    weight1: Matrix
    weight2: Matrix
    output0: Matrix
    output1: Matrix
    output2: Matrix
    scales: tuple[Pointer | None, ...]
    biases: tuple[Pointer | None, ...]
    Ns: tuple[int, ...]
    residual: Pointer | None
    block_scales: tuple[Pointer | None, ...]
    ends: Pointer | None
    owners: Pointer | None
    experts: int | None
    counters: Pointer | None
    partials: Pointer | None
    M: int
    norm_weight: Pointer | None
    norm_bias: Pointer | None
    sample_M: int | None
    CFG: Config


class _Sizes(NamedTuple):
    M: int
    programs: int
    experts: int | None
    # Scratch holds the input's codes, and then these three. They are offsets in bytes.
    scales_at: int
    block_scales_at: int
    partials_at: int


class _Plan(NamedTuple):
    """All that an input's shape decides, so that a call only has to allocate."""

    sizes: _Sizes
    device: torch.device
    empty: Callable[..., Tensor]
    scratch: Layout | None
    outputs: list[Layout]


class Fused(Launcher[_Sizes]):
    """It quantizes unless the input is codes, or the scheme leaves the input alone."""

    kernel = fp8_linear

    def __init__(self, problem: Problem, gpu: GPU, tile: Tile) -> None:
        config = config_for(problem, gpu, tile)
        super().__init__(problem, gpu, config, num_warps=tile.num_warps, num_stages=tile.num_stages)
        if tile.half_registers:
            self.options["maxnreg"] = 128
        self.config, self.tile, self.Ns = config, tile, problem.output_Ns
        self.quantizes = config.quantizers != "none"
        self.needs_counters = config.SPLIT_K > 1 or config.quantizers in ("all", "lazy")
        # What the main loop reads the input as.
        if problem.weight_only:
            self.x_dtype = problem.input_dtype
        elif config.stores_values:
            self.x_dtype = problem.format.exact_dtype
        else:
            self.x_dtype = self.code_dtype
        x_is_codes = not (problem.weight_only or config.stores_values)
        self.x_has_blocks = x_is_codes and problem.format.block_size > 0
        self.plan = functools.lru_cache(1024)(self._plan)

    def __call__(self, operands: Operands) -> list[Tensor]:
        return self.launch(operands)[2:]  # type: ignore[return-value]

    def _plan(self, shape: torch.Size, device: torch.device, experts: int | None) -> _Plan:
        config, K, M = self.config, self.problem.K, math.prod(shape[:-1])
        tile_rows = ceil_div(M, config.BLOCK_M)
        if experts:  # Each expert with tokens may end in a partly filled tile.
            tile_rows = min(tile_rows + experts - 1, M) if config.grouped else M
        works = tile_rows * count_tiles(1, self.Ns, self.tile) * config.SPLIT_K
        programs = min(works, self.gpu.processors) if config.persistent else works

        scratch_tokens = {"none": 0, "each": works}.get(config.quantizers, M)
        part_bytes = (
            scratch_tokens * K // config.x_packing * self.x_dtype.itemsize,
            scratch_tokens * 4,
            scratch_tokens * self.problem.format.blocks_in(K) * self.block_scale_dtype.itemsize,
            works * config.BLOCK_M * config.BLOCK_N * 4 if config.SPLIT_K > 1 else 0,
        )
        scales_at, block_scales_at, partials_at, scratch_bytes = itertools.accumulate(
            round_up(size, _SCRATCH_ALIGNMENT) for size in part_bytes
        )
        return _Plan(
            sizes=_Sizes(M, programs, experts, scales_at, block_scales_at, partials_at),
            device=device,
            empty=allocator(device.type),
            scratch=Layout((scratch_bytes,), (1,), torch.uint8) if scratch_bytes else None,
            outputs=output_layouts(self.problem, shape),
        )

    def allocate(self, operands: Operands) -> tuple[_Sizes, Written]:
        """It writes scratch, counters, and then the outputs."""
        x = operands.x
        experts = operands.codes[0].shape[0] if self.problem.experts else None
        sizes, device, empty, scratch, outputs = self.plan(x.shape, x.device, experts)
        written = [
            None if scratch is None else empty(*scratch),
            counters_for(device) if self.needs_counters else None,
        ]
        for layout in outputs:
            written.append(empty(*layout))
        return sizes, written

    def arrange(
        self, operands: Operands, sizes: _Sizes, written: Written, pointer: PointerTo
    ) -> Launch:
        config, problem, M = self.config, self.problem, sizes.M
        scratch, counters, *output_tensors = written
        # A weight-only scheme may stand in for one that has a static scale.
        given_scale = None if problem.weight_only else pointer(operands.x_scale)
        if self.quantizes:
            x, tensor_scale = pointer(operands.x), given_scale
            x_codes = pointer(scratch, self.x_dtype)
            x_scales = pointer(scratch, torch.float32, sizes.scales_at)
            x_block_scales = None
            if self.x_has_blocks:
                x_block_scales = pointer(scratch, self.block_scale_dtype, sizes.block_scales_at)
        else:
            x = tensor_scale = None
            x_codes, x_scales = pointer(operands.x, self.x_dtype), given_scale
            x_block_scales = pointer(operands.x_block_scales, self.block_scale_dtype)

        x_tiles = x_codes
        weights = [pointer(codes, self.code_dtype) for codes in operands.codes]
        outputs = [pointer(output) for output in output_tensors]
        if config.tma:
            x_tiles = self._input_descriptor(x_codes, M)
            weights = self._weight_descriptors(weights, sizes.experts or 1)
        if config.tma_store:
            outputs = self._output_descriptors(outputs, M)
        weights += _NO_SIBLINGS
        outputs += _NO_SIBLINGS

        block_scales: tuple[Pointer | None, ...] = _NO_SIBLINGS
        if operands.block_scales:
            dtype = self.block_scale_dtype
            block_scales = tuple([pointer(scales, dtype) for scales in operands.block_scales])
        partials = None
        if config.SPLIT_K > 1:
            partials = pointer(scratch, torch.float32, sizes.partials_at)
        arguments = LinearArguments(
            x=x,
            x_codes=x_codes,
            x_scales=x_scales,
            x_block_scales=x_block_scales,
            tensor_scale=tensor_scale,
            x_tiles=x_tiles,
            weight0=weights[0],
            weight1=weights[1],
            weight2=weights[2],
            output0=outputs[0],
            output1=outputs[1],
            output2=outputs[2],
            scales=tuple(map(pointer, operands.scales)),
            biases=tuple(map(pointer, operands.biases)),
            Ns=self.Ns,
            residual=pointer(operands.residual),
            block_scales=block_scales,
            ends=pointer(operands.ends),
            owners=pointer(operands.owners),
            experts=sizes.experts,
            counters=pointer(counters),
            partials=partials,
            M=M,
            norm_weight=pointer(operands.norm_weight),
            norm_bias=pointer(operands.norm_bias),
            sample_M=self.tokens_per_sample(operands, M),
            CFG=config,
        )
        return Launch(sizes.programs, arguments)

    def _input_descriptor(self, x_codes: Pointer | None, M: int) -> Matrix:
        config, packing = self.config, self.config.x_packing
        tile = [config.BLOCK_M, config.BLOCK_K // packing]
        return _descriptor(x_codes, self.x_dtype, M, config.K // packing, tile)

    def _weight_descriptors(self, weights: list[Pointer | None], experts: int) -> list[Matrix]:
        config, packing = self.config, self.config.format.code.packing
        tile = [config.BLOCK_N, config.BLOCK_K // packing]
        return [
            _descriptor(codes, self.code_dtype, N * experts, config.K // packing, tile)
            for codes, N in zip(weights, self.problem.Ns, strict=True)
        ]

    def _output_descriptors(self, outputs: list[Pointer | None], M: int) -> list[Matrix]:
        config = self.config
        tile = [config.BLOCK_M, config.BLOCK_N // 2 if config.store_halves else config.BLOCK_N]
        return [
            _descriptor(output, self.problem.dtype, M, N, tile)
            for output, N in zip(outputs, self.Ns, strict=True)
        ]


class _Address(NamedTuple):
    """All that a TMA descriptor asks of a tensor, so that keeping one holds no memory."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def _descriptor(
    matrix: Pointer | None, dtype: torch.dtype, height: int, width: int, tile: list[int]
) -> TensorDescriptor:
    base = _Address(matrix, dtype) if type(matrix) is int else matrix
    return TensorDescriptor(base, [height, width], [width, 1], tile)
