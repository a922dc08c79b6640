"""What fp8_fx costs on the host: binding, passes and launching.

Without a GPU, run `python -m tests.stand_in -m benchmarks.host`.
"""

import gc
import time
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn

from fp8_fx import ops
from fp8_fx.backend import compile_graph
from fp8_fx.compat import inductor
from fp8_fx.formats.format import as_bytes
from fp8_fx.kernels.devices import gpu_of
from fp8_fx.kernels.launch.fused import Fused
from fp8_fx.kernels.launch.tiles import candidate_tiles
from fp8_fx.kernels.problem import Problem
from fp8_fx.tuning.probe import Size, exact_operands
from fp8_fx.tuning.select import Choice


def microseconds(call: Callable[[], Any], number: int) -> float:
    return min(timeit.repeat(call, number=number, repeat=7)) / number * 1e6


def binding_and_passes(layers: int) -> None:
    model = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(64, 64), nn.GELU())))

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        gc.collect()
        start = time.perf_counter()
        with mock.patch.object(inductor, "lower", lambda *_: lambda *inputs: None):
            run = compile_graph(module, inputs)
        passes = (time.perf_counter() - start) / layers * 1e3
        binding = microseconds(lambda: run(*inputs), 200) / layers
        print(f"{layers} linears, each: passes {passes:.2f} ms, binding {binding:.2f} µs")
        return module.forward

    torch.compiler.reset()
    torch.compile(model, backend=backend)(torch.randn(1, 64))


def dispatch(M: int) -> None:
    """The op as Inductor's code calls it, with everything up to the driver."""
    problem = Problem(M=M, K=4096, Ns=(4096,), biases=(torch.bfloat16,))
    x, codes, scales, biases, *_ = exact_operands(problem, Size(M), torch.device("cuda", 0))
    arguments = ops.describe(problem, "fused"), x, [as_bytes(codes[0])], scales, biases
    op = torch.ops.fp8_fx.launch.default
    library = torch.library.Library(f"fp8_fx_benchmark_{M}", "DEF")
    library.define(str(op._schema).removeprefix("fp8_fx::"))
    library.impl("launch", lambda *_: [], "CompositeExplicitAutograd")
    empty = getattr(torch.ops, f"fp8_fx_benchmark_{M}").launch.default
    gpu = gpu_of(x.device)
    launcher = Fused(problem, gpu, candidate_tiles(problem, gpu)[0])
    ops.choices[arguments[0], M, x.device] = Choice("fused", launcher)

    def ordinary() -> None:
        launcher.builds.clear()
        launcher.launches.clear()
        op(*arguments)

    def at_new_addresses() -> None:
        launcher.launches.clear()
        op(*arguments)

    calls = {
        "an empty Python op": lambda: empty(*arguments),
        "ours": lambda: op(*arguments),
        "at new addresses": at_new_addresses,
        "by Triton's ordinary launch": ordinary,
    }
    rounds = [[microseconds(call, 300) for call in calls.values()] for _ in range(5)]
    times = [min(each) for each in zip(*rounds, strict=True)]
    cells = (
        f"{name} {x:.1f} µs ({x / times[0]:.1f}×)" for name, x in zip(calls, times, strict=True)
    )
    print(f"{M} tokens{', with TMA' * launcher.tile.tma}: {'; '.join(cells)}")


if __name__ == "__main__":
    with torch.no_grad():
        for count in (32, 32, 100, 320):  # The first run pays for imports.
            binding_and_passes(count)
        for count in (1, 16, 64):
            dispatch(count)
