"""The linear that takes an input which is in NVFP4 already."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fp8_fx import ops


class NVFP4Linear(nn.Linear):
    """Also takes `(codes, block_scales)`, or those and a global scale. Pickles name this class."""

    def forward(self, input: Tensor | tuple[Tensor, ...]) -> Tensor:
        if isinstance(input, Tensor):
            return F.linear(input, self.weight, self.bias)
        weight: Any = self.weight
        codes, blocks, scale = (*input, None) if len(input) == 2 else input
        return ops.linear(
            codes, [weight.codes], [weight.scale], [self.bias], [None], scale,
            blocks=[weight.blocks], x_blocks=blocks, input_scale=weight.input_scale,
            dtype=weight.dtype, scheme=weight.setting.scheme,
        )[0]  # fmt: skip
