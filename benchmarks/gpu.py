"""Time layers and models against bf16 and the FP8 peers, and write JSON.

The parts can be run one by one, and add to the same file.
Compiling takes far longer than timing, so jobs compile side by side in their own processes.
Then they wait for each other and take the GPU one at a time.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import json
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.cells import DEVICE, Cell, Work, median_microseconds, share_of_limit, warm_up
from benchmarks.contenders import OTHER_SCHEMES, available, prepare
from benchmarks.hosts import LLAMA_8B, QWEN3_MOE, flux_cells, generate_cells
from benchmarks.models import Experts, LlamaBlock, ViTBlock
from benchmarks.table import as_markdown
from fp8_fx import ops
from fp8_fx.kernels.cache import store_file
from fp8_fx.tuning import store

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
Job = Callable[[], Iterator[Cell]]


def layer_cells(K: int, width: int, counts: list[int], names: list[str]) -> Iterator[Cell]:
    # Enough copies that each weight has left the L2 cache by its next turn.
    copies = max(200_000_000 // (K * width), 3) if DEVICE.type == "cuda" else 2
    layers = [nn.Sequential(nn.Linear(K, width)).bfloat16() for _ in range(copies)]
    compiled = {name: [prepare(name, layer) for layer in layers] for name in names}

    def run(name: str, x: Tensor, calls: int) -> Tensor:
        for call in range(calls):
            y = compiled[name][call % copies](x)
        return y

    for tokens in counts:
        x = torch.randn(tokens, K, dtype=torch.bfloat16)
        calls = copies * (4 if tokens < 1024 else 1)
        runs = {name: functools.partial(run, name, x, calls) for name in names}
        yield Cell(
            {"layer": f"{K}×{width}", "tokens": tokens},
            calls,
            runs,
            Work(K * width, 2 * tokens * K * width, 2 * tokens * (K + width)),
        )


def expert_cells(experts: int, K: int, width: int, counts: list[int]) -> Iterator[Cell]:
    stack = Experts(experts, K, width).bfloat16()
    compiled = {
        name: prepare(name, stack)
        for name in ("bf16", "fused", "auto", "blockwise", "int8", "mxfp4_weight_only")
    }
    for rows in counts:
        x = torch.randn(rows, K, dtype=torch.bfloat16)
        loads = torch.randint(experts, (rows,), device=x.device).bincount(minlength=experts)
        ends = loads.cumsum(0, dtype=torch.int32)
        runs = {name: functools.partial(each, x, ends) for name, each in compiled.items()}
        yield Cell(
            {"experts": f"{experts} × {K}×{width}", "tokens": rows},
            1,
            runs,
            Work(
                int(loads.count_nonzero()) * K * width, 2 * rows * K * width, 2 * rows * (K + width)
            ),
        )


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
    weights = sum(x.numel() for x in stack.parameters() if x.ndim == 2) * blocks // group
    cached = sum(x.nbytes for x in stack.buffers()) * blocks // group
    work = Work(weights, 2 * batch * tokens * weights, head.weight.nbytes + cached)
    runs = {name: functools.partial(run, prepare(name, stack)) for name in names}
    yield Cell({"model": model}, 1, runs, work)


def host_jobs(cells: Callable[..., Iterator[Cell]], small: bool) -> list[Job]:
    """A process for each contender, so that they compile side by side."""
    names = [name for name in available(DEVICE) if name in ("bf16", "torchao", "merged", "auto")]
    return [functools.partial(cells, name, small) for name in random.sample(names, len(names))]


def parts(small: bool) -> dict[str, tuple[float, list[Job]]]:
    """Most important first: the gigabytes that one job needs, and the jobs."""
    job = functools.partial
    halves, shapes = ([[3]], [(32, 64)]) if small else ([TOKENS[::2], TOKENS[1::2]], SHAPES)
    stacks, rows = ([(4, 32, 48)], [9]) if small else (STACKS, ROWS)
    compared = [
        name for name in available(DEVICE) if name not in ("split", "merged", *OTHER_SCHEMES)
    ]
    return {
        "llama": (19, host_jobs(job(generate_cells, "Llama-8B", LLAMA_8B), small)),
        "layers": (6.5, [job(layer_cells, *x, each, compared) for x in shapes for each in halves]),
        "schemes": (
            6.5,
            [
                job(layer_cells, *x, each, ["bf16", *OTHER_SCHEMES])
                for x in shapes
                for each in halves
            ],
        ),
        "flux": (26, host_jobs(flux_cells, small)),
        "moe": (19, host_jobs(job(generate_cells, "Qwen3-MoE, 12 layers", QWEN3_MOE), small)),
        "experts": (6.5, [job(expert_cells, *stack, rows) for stack in stacks]),
        "blocks": (6.5, [job(model_cells, model, small) for model in MODELS]),
    }


def record(row: dict[str, Any], label: dict[str, Any], file: Path) -> None:
    """Add to the results at once, so that a run that is cut short keeps what it has."""
    card = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "none (dry run)"
    versions = {name: _version(name) for name in ("torch", "triton", "torchao")}
    results = json.loads(file.read_bytes()) if file.exists() else {}
    rows = (
        results["rows"]
        if (results.get("card"), results.get("versions")) == (card, versions)
        else []
    )
    known = next((each for each in rows if label.items() <= each.items()), None)
    if known is None:
        rows.append(known := dict(label))
    for key, value in row.items():
        known[key] = known.get(key, {}) | value if isinstance(value, dict) else value
    text = json.dumps(
        {"card": card, "versions": versions, "rows": rows}, indent=1, ensure_ascii=False
    )
    store_file(file, f"{text}\n".encode())


@torch.no_grad()
def run_job(job: Job, file: Path, barrier: Any, lock: Any) -> None:
    torch._dynamo.config.recompile_limit = 64
    torch._inductor.config.compile_threads = 1
    if DEVICE.type == "cpu":  # A dry run checks this script, not Inductor.
        torch.compiler.set_stance("force_eager")
    torch.manual_seed(0)
    try:
        with DEVICE:
            cells = list(job())
        torch.cuda.empty_cache()  # Conversion has freed weights that the other jobs have room for.
        with _fresh_tunings():
            rows = [warm_up(cell) for cell in cells]
    finally:
        barrier.wait()
    with lock, _fresh_tunings():
        for row, cell in zip(rows, cells, strict=True):
            if "auto" in cell.runs or not cell.runs.keys().isdisjoint(OTHER_SCHEMES):
                row |= _tune_again(cell)
            times = row["microseconds"] = median_microseconds(cell)
            row["share_of_limit"] = {
                name: share_of_limit(cell, name, x) for name, x in times.items()
            }
            print(json.dumps(cell.label | row, ensure_ascii=False), file=sys.stderr)
            record(row, cell.label, file)


@contextlib.contextmanager
def _fresh_tunings() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(store, "cache_folder", lambda: Path(folder)),
    ):
        yield


def _tune_again(cell: Cell) -> dict[str, Any]:
    """The first tuning shared the GPU with other jobs. Now it is quiet."""
    for key in [key for key in ops.choices if ops.parse(key[0])[1] == "auto"]:
        del ops.choices[key]
    if not cell.captured:  # Its CUDA graphs hold the earlier choices. Compiling again hits caches.
        torch.compiler.reset()
    known, start = set(ops.choices), time.perf_counter()
    for run in cell.runs.values():
        run()
    chosen = {
        f"{key[1]} {key[0]}": each.name for key, each in ops.choices.items() if key not in known
    }
    return {"tuning_seconds": round(time.perf_counter() - start, 2), "auto_chose": chosen}


def _version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts(True))}; by default all")
    parser.add_argument("--out", type=Path, default=Path("out/benchmark.json"))
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes; needs no GPU")
    arguments = parser.parse_args()
    if DEVICE.type == "cpu" and not arguments.dry_run:
        parser.error("no GPU was found; --dry-run exercises the code on a CPU")
    known = parts(arguments.dry_run)
    if unknown := set(arguments.parts) - known.keys():
        parser.error(f"there is no part {unknown.pop()!r}")

    for gigabytes, jobs in (known[name] for name in arguments.parts or known):
        if arguments.dry_run:
            for job in jobs:
                run_job(job, arguments.out, threading.Barrier(1), threading.Lock())
            continue
        fitting = torch.cuda.get_device_properties().total_memory / 1e9 // gigabytes
        together, context = max(int(min(os.cpu_count() or 1, fitting)), 1), get_context("spawn")
        for first in range(0, len(jobs), together):
            wave = jobs[first : first + together]
            with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
                shared = arguments.out, manager.Barrier(len(wave)), manager.Lock()
                for future in [pool.submit(run_job, job, *shared) for job in wave]:
                    future.result()
    print(as_markdown(json.loads(arguments.out.read_bytes())))


if __name__ == "__main__":
    main()
