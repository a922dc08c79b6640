"""One call of the FP8 op, split into what is fixed (`Problem`) and its tensors (`Operands`)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.formats.schemes import SCHEMES, Scheme, Setting

E4M3 = torch.float8_e4m3fn
E2M1_PAIRS = torch.uint8  # two codes a byte, the even element in the low half
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
KERNELS = ("auto", "fused", "split", "scaled_mm", "reference")
# Triton takes TMA descriptors only as separate arguments, so their number is fixed.
MAX_SIBLINGS = 3
LARGEST_BUCKET = 8192
BLOCK_ROWS = SCHEMES["blockwise"].block_rows


def bucket(tokens: int) -> int:
    """Token counts share kernels and tunings up to the next power of two."""
    return 1 << (tokens - 1).bit_length() if tokens < LARGEST_BUCKET else LARGEST_BUCKET


def block_rows(blocks: Tensor, outputs: int, start: int, stop: int) -> Tensor:
    """A row of block scales for each of a range of a matrix's outputs."""
    if blocks.shape[-2] != outputs:
        blocks = blocks.repeat_interleave(BLOCK_ROWS, -2)
    return blocks[..., start:stop, :]


class Packed(NamedTuple):
    """A quantized [outputs, inputs] matrix. A stack of experts has one more leading dimension."""

    codes: Tensor  # e4m3 [outputs, inputs], or e2m1 pairs [outputs, inputs / 2]
    scale: Tensor  # fp32 [outputs, 1]
    # e4m3 [outputs, inputs / 16], or fp32 [outputs / 128, inputs / 128] rounded up. The latter
    # has a row for each output where 128 outputs do not share one, as in a cut or joined matrix.
    blocks: Tensor | None = None
    input_scale: Tensor | None = None  # fp32 [1], where the input's scale is static

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, columns = self.codes.shape
        return *rows, columns * (2 if self.codes.dtype == E2M1_PAIRS else 1)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self if each is not None)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Packed":
        return Packed._make(None if each is None else function(each) for each in self)

    def expert(self, index: int | slice | Tensor) -> "Packed":
        matrices = self._replace(input_scale=None).map(lambda each: each[index])
        return matrices._replace(input_scale=self.input_scale)

    @property
    def is_by_row(self) -> bool:
        """Whether no two outputs share a block scale."""
        return self.blocks is None or self.blocks.shape[-2] == self.codes.shape[-2]

    def by_row(self) -> "Packed":
        """The same, with a row of block scales for each output."""
        if self.blocks is None or self.is_by_row:
            return self
        outputs = self.codes.shape[-2]
        return self._replace(blocks=block_rows(self.blocks, outputs, 0, outputs))

    def channels(self, start: int, stop: int) -> "Packed":
        """Views of a range of outputs, unless it starts inside a block: then `blocks` is a copy."""
        outputs = self.codes.shape[-2]
        if stop - start == outputs:
            return self
        blocks = self.by_row().blocks if start % BLOCK_ROWS else self.blocks
        if blocks is not None:
            height = 1 if blocks.shape[-2] == outputs else BLOCK_ROWS
            blocks = blocks[..., start // height : -(-stop // height), :]
        codes, scale = (each[..., start:stop, :] for each in (self.codes, self.scale))
        return Packed(codes, scale, blocks, self.input_scale)


@dataclass(frozen=True)
class Problem:
    tokens: int  # a bucket; with experts, of the mean count for each
    depth: int  # K
    widths: tuple[int, ...]  # N of each weight
    input_dtype: torch.dtype = torch.bfloat16
    dtype: torch.dtype = torch.bfloat16
    setting: Setting = Setting()  # noqa: RUF009
    biases: tuple[torch.dtype | None, ...] = (None,)
    activation: str | None = None
    gated: bool = False  # one output: activation(first) * second
    residual: torch.dtype | None = None
    blocks_by_row: bool = False  # see `Packed.blocks`
    experts: int = 0  # rounded up to a power of two
    grouped: bool = False  # Tokens are sorted by expert.

    @property
    def output_widths(self) -> tuple[int, ...]:
        return self.widths[:1] if self.gated else self.widths

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.setting.scheme]

    @property
    def prequantized(self) -> bool:
        return self.input_dtype not in FLOATS


class Operands(NamedTuple):
    """Contiguous tensors. Dimensions of `x` before the last all count tokens."""

    x: Tensor
    codes: Sequence[Tensor]
    scales: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    # [tokens, 1] for a quantized `x`. Otherwise [1], if the scheme has one scale for all tokens.
    x_scale: Tensor | None = None
    residual: Tensor | None = None
    blocks: Sequence[Tensor] = ()
    x_blocks: Tensor | None = None  # comes with a quantized `x`
    ends: Tensor | None = None  # int32 [experts]: where each expert's tokens end, if grouped
    owners: Tensor | None = None  # int32 [tokens]: picks biases, and experts if not grouped

    @property
    def weights(self) -> list[Packed]:
        blocks: Sequence[Tensor | None] = self.blocks or [None] * len(self.codes)
        return [Packed(*each) for each in zip(self.codes, self.scales, blocks, strict=True)]

    def with_weights(self, weights: Sequence[Packed]) -> "Operands":
        return self._replace(
            codes=[each.codes for each in weights],
            scales=[each.scale for each in weights],
            blocks=[each.blocks for each in weights if each.blocks is not None],
        )


Runner = Callable[[Operands], list[Tensor]]
