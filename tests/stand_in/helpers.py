import pytest
import torch
from torch import nn

import fp8_fx

CUDA = torch.device("cuda", 0)
# A fallback must not pass for the kernel.
NO_FALLBACKS = pytest.mark.filterwarnings("error:fp8_fx")


def converted_layer(device=CUDA, tokens=8):
    """With its input. Tests share this shape, and so the builds of its kernels."""
    layer = nn.Linear(256, 128, dtype=torch.bfloat16, device=device)
    return fp8_fx.quantize_(layer), torch.randn(tokens, 256, dtype=torch.bfloat16, device=device)
