"""One call of the FP8 op, split into what is fixed (`Problem`) and its tensors (`Operands`)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx.schemes import Setting

E4M3 = torch.float8_e4m3fn
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
KERNELS = ("auto", "fused", "split", "scaled_mm", "reference")
# Triton takes TMA descriptors only as separate arguments, so their number is fixed.
MAX_SIBLINGS = 3
LARGEST_BUCKET = 8192


def bucket(tokens: int) -> int:
    """Token counts share kernels and tunings up to the next power of two."""
    return 1 << (tokens - 1).bit_length() if tokens < LARGEST_BUCKET else LARGEST_BUCKET


@dataclass(frozen=True)
class Problem:
    tokens: int  # a bucket
    depth: int  # K
    widths: tuple[int, ...]  # N of each weight
    input_dtype: torch.dtype = torch.bfloat16
    dtype: torch.dtype = torch.bfloat16
    setting: Setting = Setting()  # noqa: RUF009
    biases: tuple[torch.dtype | None, ...] = (None,)
    activation: str | None = None
    gated: bool = False  # one output: activation(first) * second
    residual: torch.dtype | None = None

    @property
    def output_widths(self) -> tuple[int, ...]:
        return self.widths[:1] if self.gated else self.widths


class Operands(NamedTuple):
    """Contiguous tensors. Dimensions of `x` before the last all count tokens."""

    x: Tensor
    codes: Sequence[Tensor]
    scales: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    x_scale: Tensor | None = None  # comes with an e4m3 `x`
    residual: Tensor | None = None


Runner = Callable[[Operands], list[Tensor]]
