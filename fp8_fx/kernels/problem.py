"""One launch, split into what is fixed (`Problem`) and its tensors (`Operands`).

An input of [M, K] meets up to three weights of [N, K]: M tokens, K inputs and N output channels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fp8_fx.formats.format import FLOATS, Format, Quantized, next_power_of_two
from fp8_fx.formats.schemes import Setting

KERNELS = ("auto", "fused", "split", "scaled_mm", "reference")
# Triton takes TMA descriptors only as separate arguments, so their number is fixed.
MAX_SIBLINGS = 3
LARGEST_BUCKET = 8192
ALIGNMENT = 16  # TMA and cuBLAS read from addresses that are multiples of this.


def aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def bucket(M: int) -> int:
    """Token counts share kernels and tunings up to the next power of two."""
    return next_power_of_two(M) if M < LARGEST_BUCKET else LARGEST_BUCKET


@dataclass(frozen=True, kw_only=True)
class Norm:
    """A norm of each token before it is quantized: `normed * (offset + weight) + bias`."""

    centered: bool  # LayerNorm subtracts the mean, and RMSNorm does not.
    eps: float
    offset: float = 0.0
    weight: torch.dtype | None = None
    bias: torch.dtype | None = None
    batched: bool = False  # Each sample of a batch has its own weight and bias, as in adaLN.


@dataclass(frozen=True, kw_only=True)
class Problem:
    M: int = 0  # a bucket; with experts, of the mean count for each
    K: int
    Ns: tuple[int, ...]  # of each weight
    input_dtype: torch.dtype = torch.bfloat16
    dtype: torch.dtype = torch.bfloat16  # of the outputs
    setting: Setting = Setting()  # noqa: RUF009
    biases: tuple[torch.dtype | None, ...] = (None,)
    activation: str | None = None
    gated: bool = False  # one output: activation(first) * second
    residual: torch.dtype | None = None
    scales_by_row: bool = False  # see `Quantized.block_scales`
    experts: int = 0  # rounded up to a power of two
    grouped: bool = False  # Tokens are sorted by expert.
    scale_by_expert: bool = False  # Each expert has a static input scale of its own.
    norm: Norm | None = None

    @property
    def output_Ns(self) -> tuple[int, ...]:
        return self.Ns[:1] if self.gated else self.Ns

    @property
    def format(self) -> Format:
        """That of the weights."""
        return self.setting.weight_format

    @property
    def block_rows(self) -> int:
        """How many rows of these weights share a block scale."""
        return 1 if self.scales_by_row else self.format.block_rows

    @property
    def weight_only(self) -> bool:
        return self.setting.input_format is None

    @property
    def prequantized(self) -> bool:
        """Whether the input is codes already."""
        return self.input_dtype not in FLOATS

    @property
    def quantizes(self) -> bool:
        """Whether the launch has an input to quantize."""
        return not (self.weight_only or self.prequantized)

    @property
    def has_epilogue(self) -> bool:
        """Whether anything follows the scales and the bias."""
        return bool(self.activation or self.gated or self.residual)


class Operands(NamedTuple):
    """Contiguous tensors. Dimensions of `x` before the last all count tokens."""

    x: Tensor
    codes: Sequence[Tensor] = ()
    scales: Sequence[Tensor] = ()
    biases: Sequence[Tensor | None] = ()
    # [M, 1] for a quantized `x`. Otherwise [1] or [experts], if the scheme has a tensor scale.
    x_scale: Tensor | None = None
    residual: Tensor | None = None
    block_scales: Sequence[Tensor] = ()
    x_block_scales: Tensor | None = None  # comes with a quantized `x`
    ends: Tensor | None = None  # int32 [experts]: where each expert's tokens end, if grouped
    owners: Tensor | None = None  # int32 [M]: picks biases, and experts if not grouped
    norm_weight: Tensor | None = None  # [K], or [samples, K]
    norm_bias: Tensor | None = None

    def weights(self, format: Format) -> list[Quantized]:
        block_scales: Sequence[Tensor | None] = self.block_scales or [None] * len(self.codes)
        weights = zip(self.codes, self.scales, block_scales, strict=True)
        return [format.wrap(*tensors) for tensors in weights]

    def with_weights(self, weights: Sequence[Quantized]) -> "Operands":
        return self._replace(
            codes=[weight.codes for weight in weights],
            scales=[weight.scale for weight in weights],
            block_scales=[
                weight.block_scales for weight in weights if weight.block_scales is not None
            ],
        )

    def with_input(self, x: Quantized) -> "Operands":
        return self._replace(x=x.codes, x_scale=x.scale, x_block_scales=x.block_scales)

    def quantized_input(self, setting: Setting) -> Quantized:
        """For an `x` that is codes."""
        assert setting.input_format is not None and self.x_scale is not None
        return setting.input_format.wrap(self.x, self.x_scale, self.x_block_scales)


Runner = Callable[[Operands], list[Tensor]]


class Candidate(Protocol):
    """A runner on a GPU, among which the tuner chooses."""

    def __call__(self, operands: Operands, /) -> list[Tensor]: ...

    def build(self, operands: Operands, /) -> Sequence[object]:
        """Compile its Triton kernels, and launch nothing."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def output_layouts(problem: Problem, input_shape: Sequence[int]) -> list[Layout]:
    shapes = [(*input_shape[:-1], N) for N in problem.output_Ns]
    return [Layout(shape, contiguous_strides(shape), problem.dtype) for shape in shapes]
