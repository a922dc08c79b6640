"""Time layers and models against bf16 and the FP8 peers, and write JSON.

Compiling takes far longer than timing, so jobs compile side by side in their own processes.
Then they wait for each other and take the GPU one at a time.
"""

import argparse
import functools
import importlib.metadata
import json
import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.contenders import OTHER_SCHEMES, available, prepare
from benchmarks.models import Experts, LlamaBlock, ViTBlock
from benchmarks.table import as_markdown
from fp8_fx import ops

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)]
TOKENS = [1, 16, 64, 256, 1024, 4096]
# Experts, K and N, as in Qwen3-30B-A3B and Mixtral, and the rows that all experts share.
STACKS = [(128, 2048, 1536), (8, 14336, 4096)]
ROWS = [128, 2048, 32768]
# Name: batch, tokens, blocks.
MODELS = {
    "Llama-8B decode, batch 1": (1, 1, 32),
    "Llama-8B decode, batch 16": (16, 1, 32),
    "Llama-8B prefill, 4096 tokens": (1, 4096, 32),
    "ViT-L, batch 64": (64, 197, 24),
}
# This many blocks are compiled as one graph, which runs repeatedly. Their weights exceed L2.
GROUP = 2
ROUNDS = 15 if DEVICE.type == "cuda" else 1


class Cell(NamedTuple):
    label: dict[str, Any]
    calls: int  # layers or models in one run
    runs: dict[str, Callable[[], Tensor]]


def layer_cells(K: int, width: int, counts: list[int]) -> Iterator[Cell]:
    # Enough copies that each weight has left the L2 cache by its next turn.
    copies = max(200_000_000 // (K * width), 3) if DEVICE.type == "cuda" else 2
    layers = [nn.Sequential(nn.Linear(K, width)).bfloat16() for _ in range(copies)]
    names = [name for name in available(DEVICE) if name != "split"]
    compiled = {name: [prepare(name, layer) for layer in layers] for name in names}

    def run(name: str, x: Tensor, calls: int) -> Tensor:
        for call in range(calls):
            y = compiled[name][call % copies](x)
        return y

    for tokens in counts:
        x = torch.randn(tokens, K, dtype=torch.bfloat16)
        calls = copies * (4 if tokens < 1024 else 1)
        runs = {name: functools.partial(run, name, x, calls) for name in names}
        yield Cell({"layer": f"{K}×{width}", "tokens": tokens}, calls, runs)


def expert_cells(experts: int, K: int, width: int, counts: list[int]) -> Iterator[Cell]:
    stack = Experts(experts, K, width).bfloat16()
    compiled = {name: prepare(name, stack) for name in ("bf16", "fused", "auto", "blockwise")}
    for rows in counts:
        x = torch.randn(rows, K, dtype=torch.bfloat16)
        loads = torch.randint(experts, (rows,), device=x.device).bincount(minlength=experts)
        ends = loads.cumsum(0, dtype=torch.int32)
        runs = {name: functools.partial(each, x, ends) for name, each in compiled.items()}
        yield Cell({"experts": f"{experts} × {K}×{width}", "tokens": rows}, 1, runs)


def model_cells(model: str, small: bool = False) -> Iterator[Cell]:
    batch, tokens, blocks = MODELS[model]
    is_llama, group = model.startswith("Llama"), GROUP
    width, vocabulary = (4096, 128_256) if is_llama else (1024, 1000)
    if small:
        batch, tokens, blocks, group, width, vocabulary = 1, min(tokens, 5), 2, 1, 64, 8
    block = functools.partial(LlamaBlock, width, batch * (tokens == 1), tokens)
    stack = nn.Sequential(*(block() if is_llama else ViTBlock(width) for _ in range(group)))
    stack = stack.bfloat16()
    head = nn.Linear(width, vocabulary, bias=False, dtype=torch.bfloat16)
    x = torch.randn(batch, tokens, width, dtype=torch.bfloat16)

    def run(compiled: nn.Module) -> Tensor:
        hidden = x
        for _ in range(blocks // group):
            hidden = compiled(hidden)
        return head(hidden[:, -1])

    names = [name for name in available(DEVICE) if name not in OTHER_SCHEMES]
    yield Cell({"model": model}, 1, {n: functools.partial(run, prepare(n, stack)) for n in names})


def small_cells() -> Iterator[Cell]:
    yield from layer_cells(32, 48, [3])
    yield from expert_cells(4, 32, 48, [9])
    for model in MODELS:
        yield from model_cells(model, small=True)


def warm_up(cell: Cell) -> dict[str, Any]:
    """Compile each contender, and note how far its result is from bf16's."""
    outputs, failures = {}, {}
    for name, run in list(cell.runs.items()):
        try:
            outputs[name] = run().float()
        except RuntimeError as error:
            if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                raise
            failures[name] = "cuBLAS does not support this shape"
            del cell.runs[name]
    exact = outputs["bf16"]
    errors = {
        name: round(float((y - exact).norm() / exact.norm()), 4) for name, y in outputs.items()
    }
    return {"relative_error": errors, "failed": failures}


def median_microseconds(cell: Cell) -> dict[str, float]:
    """Contenders take turns, so that heat and the power limit affect all alike."""
    replays: dict[str, Callable[[], Any]] = dict(cell.runs)
    if DEVICE.type == "cuda":
        for name, run in cell.runs.items():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                run()
                torch.cuda.synchronize()
                graph.capture_begin()
                run()
                graph.capture_end()
            replays[name] = graph.replay
    times: dict[str, list[float]] = {name: [] for name in replays}
    for turn in range(ROUNDS):
        names = list(replays)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(_seconds(replays[name]) / cell.calls * 1e6)
    return {name: round(statistics.median(each), 2) for name, each in times.items()}


def _seconds(replay: Callable[[], Any]) -> float:
    replay()  # It keeps the GPU busy while the timed replay is queued.
    if DEVICE.type == "cpu":
        start = time.perf_counter()
        replay()
        return time.perf_counter() - start
    begin, end = torch.cuda.Event(True), torch.cuda.Event(True)
    begin.record()
    replay()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3


@torch.no_grad()
def run_job(job: Callable[[], Iterator[Cell]], barrier: Any, lock: Any) -> list[dict[str, Any]]:
    torch._dynamo.config.recompile_limit = 64
    torch._inductor.config.compile_threads = 1
    if DEVICE.type == "cpu":  # A dry run checks this script, not Inductor.
        torch.compiler.set_stance("force_eager")
    torch.manual_seed(0)
    try:
        with DEVICE:
            cells = list(job())
        with tempfile.TemporaryDirectory() as os.environ["FP8_FX_CACHE_DIR"]:
            rows = [cell.label | warm_up(cell) for cell in cells]
    finally:
        barrier.wait()
    with lock, tempfile.TemporaryDirectory() as os.environ["FP8_FX_CACHE_DIR"]:
        logging.getLogger("fp8_fx").setLevel(logging.DEBUG)  # Show each candidate's time.
        logging.getLogger("fp8_fx").addHandler(logging.StreamHandler())
        for row, cell in zip(rows, cells, strict=True):
            for key in [key for key in ops.choices if ops.parse(key[0])[1] == "auto"]:
                del ops.choices[key]  # Tune again, now that the GPU is quiet.
            known = set(ops.choices)
            start = time.perf_counter()
            cell.runs["auto"]()
            row["tuning_seconds"] = round(time.perf_counter() - start, 2)
            row["auto_chose"] = [each.name for key, each in ops.choices.items() if key not in known]
            row["microseconds"] = median_microseconds(cell)
            print(json.dumps(row, ensure_ascii=False), file=sys.stderr)
    return rows


def _version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/benchmark.json"))
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes; needs no GPU")
    arguments = parser.parse_args()
    if DEVICE.type == "cpu" and not arguments.dry_run:
        parser.error("no GPU was found; --dry-run exercises the code on a CPU")

    jobs = [functools.partial(model_cells, model) for model in MODELS]
    if arguments.dry_run:
        jobs, card, together = [functools.partial(small_cells)], "none (dry run)", 1
    else:
        halves = (TOKENS[::2], TOKENS[1::2])
        jobs += [
            functools.partial(layer_cells, *shape, each) for shape in SHAPES for each in halves
        ]
        jobs += [functools.partial(expert_cells, *stack, ROWS) for stack in STACKS]
        properties = torch.cuda.get_device_properties()
        card = properties.name
        together = max(min(os.cpu_count() or 1, properties.total_memory // 6_500_000_000), 1)

    rows, context = [], get_context("spawn")
    for first in range(0, len(jobs), together):
        wave = jobs[first : first + together]
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            shared = manager.Barrier(len(wave)), manager.Lock()
            for future in [pool.submit(run_job, job, *shared) for job in wave]:
                rows += future.result()
    versions = {name: _version(name) for name in ("torch", "triton", "torchao")}
    results = {"card": card, "versions": versions, "rows": rows}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    print(as_markdown(results))


if __name__ == "__main__":
    main()
