"""Compiled square layers in every scheme, against fp32 and the memory's bandwidth."""

import copy
import functools
import timeit
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import fp8_fx
from benchmarks.cpu.timing import median_seconds, print_table
from fp8_fx.formats.schemes import Setting

_WEIGHTS = 2**28  # in all blocks together, which even at four bits outgrow the caches
_WORK = 2**33  # With many tokens, so many multiplications make a round.
_LAYERS_A_BLOCK = 8


def bandwidth() -> float:
    """The bytes a second at which PyTorch sums a gigabyte, or multiplies it with a vector."""
    matrix, vector = torch.ones(2**16, 2**12), torch.ones(2**12)
    reads = (matrix.sum, functools.partial(torch.mv, matrix, vector))
    return matrix.nbytes / min(min(timeit.repeat(read, number=1, repeat=7)) for read in reads)


def run(schemes: Sequence[str], sizes: Sequence[int], token_counts: Sequence[int]) -> None:
    limit = bandwidth()
    print(f"\nPyTorch reads memory at {limit / 1e9:.1f} GB/s.")
    for size in sizes:
        block = nn.Sequential(*(nn.Linear(size, size) for _ in range(_LAYERS_A_BLOCK)))
        models = {name: _blocks(block, name) for name in ("fp32", *schemes)}
        rows: dict[str, dict[str, str]] = {name: {} for name in models}
        for M in token_counts:
            count = min(max(_WORK // (M * _LAYERS_A_BLOCK * size**2), 1), len(models["fp32"]))
            x = torch.randn(M, size)
            runs = {
                name: functools.partial(_call_each, blocks[:count], x)
                for name, blocks in models.items()
            }
            times = median_seconds(runs, 15 if M < 16 else 3)
            for name, seconds in times.items():
                a_layer = seconds / count / _LAYERS_A_BLOCK
                speedup = f"{times['fp32'] / seconds:.2f}×"
                rows[name][f"M = {M}"] = f"{a_layer * 1e6:.0f} µs" if name == "fp32" else speedup
                if M == 1:
                    rate = _bytes_of(name, size) / a_layer
                    rows[name]["GB/s (share)"] = f"{rate / 1e9:.0f} ({rate / limit:.0%})"
        print_table(f"{size} × {size}", rows)


def _blocks(block: nn.Module, scheme: str) -> list[Callable[[Tensor], Tensor]]:
    """Copies of a block, which share one compiled graph."""
    count = max(_WEIGHTS // sum(layer.weight.numel() for layer in block.children()), 1)
    backend = "inductor" if scheme == "fp32" else "fp8_fx"
    if scheme != "fp32":
        block = fp8_fx.quantize_(copy.deepcopy(block), scheme)
    return [torch.compile(copy.deepcopy(block), backend=backend) for _ in range(count)]


def _call_each(blocks: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> None:
    for block in blocks:
        block(x)


def _bytes_of(scheme: str, size: int) -> int:
    if scheme == "fp32":
        return 4 * size**2
    return Setting(scheme).weight_format.empty((size, size), "meta").nbytes
