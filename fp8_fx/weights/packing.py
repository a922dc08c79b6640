"""From a weight to codes and scales, and from a view of a weight to a slice of those."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_fx import reference
from fp8_fx.problem import E4M3


class Packed(NamedTuple):
    codes: Tensor  # e4m3 [outputs, inputs]
    scale: Tensor  # fp32 [outputs, 1]

    def channels(self, start: int, stop: int) -> "Packed":
        if stop - start == len(self.codes):
            return self
        return Packed(self.codes[start:stop], self.scale[start:stop])


def pack(weight: Tensor, into: Packed | None = None) -> Packed:
    """Quantize an [outputs, inputs] weight, in slices that keep the fp32 temporaries small."""
    outputs, inputs = weight.shape
    # Inference tensors could not be saved for backward or rewritten later.
    with torch.inference_mode(False), torch.no_grad():
        if into is None:
            scale = torch.empty(outputs, 1, dtype=torch.float32, device=weight.device)
            into = Packed(torch.empty(outputs, inputs, dtype=E4M3, device=weight.device), scale)
        rows = max(outputs // 16, 2**16 // inputs, 1)
        for start in range(0, outputs, rows):
            part = slice(start, start + rows)
            # Through `.data`, so that a pending backward pass does not take offence.
            into.codes.data[part], into.scale.data[part] = reference.quantize(weight[part])
    return into


class Window(NamedTuple):
    """A range of output channels of a stored matrix."""

    transposed: bool  # stored as [inputs, outputs]
    start: int
    stop: int


def find_window(
    stored_shape: Sequence[int], stored_stride: Sequence[int], offset: int,
    shape: Sequence[int], stride: Sequence[int],
) -> Window | None:  # fmt: skip
    """Which whole channels an [outputs, inputs] view at `offset` covers, if it is that simple."""
    for transposed in (False, True):
        order = slice(None, None, -1 if transposed else 1)
        (channels, inputs), steps = stored_shape[order], stored_stride[order]
        alike = all(n == 1 or a == b for n, a, b in zip(shape, stride, steps, strict=True))
        start, rest = divmod(offset, max(steps[0], 1))
        if alike and shape[1] == inputs and not rest and 0 <= start <= channels - shape[0]:
            return Window(transposed, start, start + shape[0])
    return None
