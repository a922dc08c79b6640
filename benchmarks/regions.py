"""Compile time of repeated blocks, with and without regions: `python -m benchmarks.regions`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fp8_fx


class Block(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = (
            nn.Linear(width, width) for _ in range(7)
        )
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.first_norm(x)
        x = x + self.o(F.scaled_dot_product_attention(self.q(h), self.k(h), self.v(h)))
        h = self.second_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Region(Block):
    forward = torch.compiler.nested_compile_region(Block.forward)


@torch.no_grad()
def first_call(kind: type[Block], blocks: int) -> float:
    x = torch.randn(1, 16, 256)
    torch.compile(Block(), backend="fp8_fx")(x)  # This pays for imports and for the kernels.
    model = nn.Sequential(*(kind() for _ in range(blocks)))
    start = time.perf_counter()
    torch.compile(model, backend="fp8_fx")(x)
    seconds = time.perf_counter() - start
    assert all(layer.kernel for layer in fp8_fx.report(model).layers.values())
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--only", choices=["plain", "regions"])
    arguments = parser.parse_args()
    if arguments.only:
        kind = Region if arguments.only == "regions" else Block
        print(f"{arguments.only}: {first_call(kind, arguments.blocks):.1f} s")
        return
    for only in ("plain", "regions"):  # Each in a process of its own, with an empty cache.
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", only]
        with tempfile.TemporaryDirectory() as cache:
            subprocess.run(command, check=True, env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache})


if __name__ == "__main__":
    main()
