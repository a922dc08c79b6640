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
        codes, block_scales, scale = (*input, None) if len(input) == 2 else input
        return ops.linear(
            x=codes,
            codes=[weight.codes],
            scales=[weight.scale],
            biases=[self.bias],
            weights=[None],
            x_scale=scale,
            block_scales=[weight.block_scales],
            x_block_scales=block_scales,
            input_scale=weight.input_scale,
            dtype=weight.dtype,
            scheme=weight.setting.scheme,
        )[0]
