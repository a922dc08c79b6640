"""What fp8_fx costs on the host, measured on a CPU: binding, dispatch, passes and the CPU path."""

import argparse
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
from fp8_fx.kernels import launch
from fp8_fx.kernels.devices import H100
from fp8_fx.kernels.problem import Problem
from fp8_fx.kernels.tiles import candidate_tiles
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


def dispatch() -> None:
    """The op as Inductor's code calls it, with the kernel, or else the whole launcher, left out."""
    problem = Problem(M=1, K=4096, Ns=(4096,), biases=(torch.bfloat16,))
    codes, scale = ops.quantize(torch.randn(4096, 4096))
    x, bias, call = (
        torch.randn(1, 4096).bfloat16(),
        torch.randn(4096).bfloat16(),
        ops.describe(problem, "fused"),
    )
    launcher = launch.Fused(problem, H100, candidate_tiles(problem, H100)[0])
    op = torch.ops.fp8_fx.launch.default
    library = torch.library.Library("fp8_fx_benchmark", "DEF")
    library.define(str(op._schema).removeprefix("fp8_fx::"))
    library.impl("launch", lambda *_: [], "CompositeExplicitAutograd")
    empty = torch.ops.fp8_fx_benchmark.launch.default
    floor = microseconds(lambda: empty(call, x, [codes], [scale], [bias]), 2000)
    print(f"dispatch of an empty Python op with the same arguments: {floor:.1f} µs")
    for label, runner in (
        ("to the launcher", lambda _: []),
        ("to Triton, with allocations", launcher),
    ):
        ops.choices[call, 1, x.device] = Choice("fused", runner)
        with mock.patch.object(launch.fp8_linear, "run", lambda *_, **__: None):
            cost = microseconds(lambda: op(call, x, [codes], [scale], [bias]), 2000)
        print(f"dispatch {label}: {cost:.1f} µs")


def cpu_path() -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=torch.float32)
    fast, tokens = torch.compile(model, backend="fp8_fx"), torch.randint(50_000, (1, 512))
    fast(tokens)
    eager, ours = (microseconds(lambda f=f: f(tokens), 1) / 1e6 for f in (model, fast))
    print(
        f"GPT-2 at 512 tokens: eager fp32 {eager:.2f} s, fp8_fx {ours:.2f} s, {ours / eager:.2f}×"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpt2", action="store_true", help="also time GPT-2, which is downloaded")
    with torch.no_grad():
        for count in (32, 32, 100, 320):  # The first run pays for imports.
            binding_and_passes(count)
        dispatch()
        if parser.parse_args().gpt2:
            cpu_path()
