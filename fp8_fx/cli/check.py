"""`fp8-fx check`: is each scheme right and fast on this machine?"""

import argparse
import copy
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx import __version__
from fp8_fx.api import quantize_, report
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels import reference
from fp8_fx.kernels.problem import Operands, Problem

# K and N, the number of layers, and token counts. Together the layers outgrow the caches.
_SIZES = {"cuda": (4096, 10, (1, 4096)), "cpu": (2048, 16, (1, 64))}
# Of the output's norm. bf16's rounding is 0.002, and a dropped block of inputs is 0.06 or more.
_TOLERANCE = 0.01


def _seconds(layers: nn.ModuleList, x: Tensor) -> float:
    """The median time of one layer. A GPU replays a CUDA graph, as it does when it serves."""

    def run() -> None:
        for layer in layers:
            layer(x)

    run()
    replay, times = run, []
    if x.is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        replay = graph.replay
    repeats = 20 if x.is_cuda else 1  # so that waiting for the GPU does not count
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(repeats):
            replay()
        if x.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / repeats / len(layers)


def _error(layer: Any, x: Tensor) -> float:
    """How far a converted layer is from the reference of the scheme that it runs here."""
    y, weight = layer(x).float(), layer.weight
    setting = Setting(str(report(layer).layers[""].scheme))
    scale = weight.quantized.format.tensor_scale(x) if setting.has_tensor_scale else None
    operands = Operands(x, biases=[layer.bias], x_scale=scale).with_weights([weight.quantized])
    problem = Problem(
        K=layer.in_features, Ns=(layer.out_features,), dtype=torch.float32, setting=setting
    )
    (expected,) = reference.linear(problem, operands)
    return float((y - expected).norm() / expected.norm())


@torch.no_grad()
def check(device: torch.device) -> dict[str, Any]:
    """Each scheme against the reference and against bf16. Rows are printed as they come."""
    size, count, token_counts = _SIZES[device.type]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    options: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
    exact = nn.ModuleList(nn.Linear(size, size, **options) for _ in range(count))
    inputs = [torch.randn(M, size, **options) for M in token_counts]
    baselines, rows = [_seconds(exact, x) for x in inputs], []
    line = "{:22} {:>6} {:>6} {:>10} {:>8}  {}".format
    print(f"fp8_fx {__version__}, torch {torch.__version__}, {name}: {size} × {size} layers")
    print(line("scheme", "tokens", "right", "µs", "vs bf16", "kernel"))
    for scheme in SCHEMES:
        for x, baseline in zip(inputs, baselines, strict=True):
            layers = quantize_(copy.deepcopy(exact[:1]), {"*": scheme})
            error, record = _error(layers[0], x), report(layers).layers["0"]
            layers.extend(copy.deepcopy(layers[0]) for _ in range(count - 1))
            seconds = _seconds(layers, x)
            is_right, microseconds, speedup = error < _TOLERANCE, seconds * 1e6, baseline / seconds
            rows.append(
                {
                    "scheme": scheme,
                    "runs_as": record.scheme,
                    "tokens": len(x),
                    "kernel": record.kernel,
                    "right": is_right,
                    "error": error,
                    "microseconds": microseconds,
                    "speedup": speedup,
                }
            )
            kernel = str(record.kernel)
            if record.scheme != scheme:
                kernel += f", as {record.scheme}"
            cells = "yes" if is_right else "NO", f"{microseconds:.1f}", f"{speedup:.2f}×", kernel
            print(line(scheme, len(x), *cells), flush=True)
    versions = {"fp8_fx": __version__, "torch": torch.__version__}
    return {"device": name, "versions": versions, "layer": [size, size], "rows": rows}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    file = arguments.json
    if file and (file.is_dir() or not file.parent.is_dir()):  # Say so before minutes of work.
        parser.error(f"cannot write {file}: it must be a file in a folder that exists")
    results = check(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    if file:
        file.write_text(json.dumps(results, indent=1) + "\n")
    if wrong := sorted({row["scheme"] for row in results["rows"] if not row["right"]}):
        sys.exit(f"fp8-fx: these schemes differ from the reference: {', '.join(wrong)}")
