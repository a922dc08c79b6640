"""Random-weight transformer blocks, with one `nn.Linear` for each projection as on the hub."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONTEXT = 1024


def _heads(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


class LlamaBlock(nn.Module):
    """With `cached` sequences it decodes one token each, at the end of a KV cache."""

    def __init__(self, width: int, cached: int, tokens: int) -> None:
        super().__init__()
        self.size, hidden = width // 32, width * 7 // 2
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (
            nn.Linear(width, width // share, bias=False) for share in (1, 4, 4, 1)
        )
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        angles = torch.rand(tokens, self.size) * 6
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.position = nn.Buffer(torch.tensor([CONTEXT - 1]))
        self.keys, self.values = (
            nn.Buffer(torch.randn(cached, 8, CONTEXT, self.size)) for _ in range(2)
        )

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat((-second, first), -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        q, k, v = (_heads(layer(h), self.size) for layer in (self.q, self.k, self.v))
        q, k, decoding = self.rotate(q), self.rotate(k), len(self.keys) > 0
        if decoding:
            k = self.keys.index_copy_(2, self.position, k)
            v = self.values.index_copy_(2, self.position, v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=not decoding, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class ViTBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.size = width // 16
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        q, k, v = (_heads(layer(h), self.size) for layer in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Experts(nn.Module):
    """One stacked projection, marked as transformers marks its own."""

    is_transposed = False

    def __init__(self, experts: int, K: int, width: int) -> None:
        super().__init__()
        self.down_proj = nn.Parameter(torch.randn(experts, width, K) / K**0.5)

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return F.grouped_mm(x, self.down_proj.transpose(1, 2), offs=ends)
