"""Time the report of a 2,000-layer model: `python -m benchmarks.report`."""

import time

import torch
from torch import Tensor, nn

import fp8_fx


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(16)
        self.mix, self.gate, self.up, self.down = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        y = self.mix(self.norm(x))
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))


def main() -> None:
    model = nn.Sequential(*(Block() for _ in range(500)))
    report = fp8_fx.explain(model)(torch.randn(4, 16))
    for name, render in {"HTML": report._repr_html_, "text": report.__repr__}.items():
        start = time.perf_counter()
        size = len(render().encode())
        seconds = time.perf_counter() - start
        print(f"{name} of {len(report.layers)} layers: {seconds:.2f} s, {size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
