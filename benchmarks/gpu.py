"""The GPU benchmark's jobs: layers and models against bf16 and the FP8 peers."""

import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.cells import DEVICE, Cell, Work, median_microseconds, share_of_limit, warm_up
from benchmarks.contenders import OTHER_SCHEMES, available, prepare
from benchmarks.hosts import LLAMA_8B, QWEN3_MOE, flux_cells, generate_cells
from benchmarks.models import Experts, LlamaBlock, ViTBlock
from benchmarks.scheduler import Channel, Job
from fp8_fx import ops
from fp8_fx.tuning import store, tuner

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
Cells = Callable[[], Iterator[Cell]]
# Gigabytes that a job holds at its peak, with one for CUDA itself. A slow test checks them on the
# stand-in driver.
_HOST_GIGABYTES = {"llama": 21, "flux": 29, "moe": 20}
_EXPERTS_GIGABYTES = _BLOCKS_GIGABYTES = 11
_RUNNING_GIGABYTES = 4  # what a whole model needs beyond its weights


class Row(NamedTuple):
    label: dict[str, Any]
    figures: dict[str, dict[str, Any]]  # of each kind, by contender


def layer_cells(K: int, width: int, counts: list[int], names: list[str]) -> Iterator[Cell]:
    # Enough copies that each weight has left the L2 cache by its next turn.
    copies = min(max(200_000_000 // (K * width), 3), 12)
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
        batch, tokens, blocks, group, width, vocabulary = 1, min(tokens, 5), 2, 1, 256, 16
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

    names = available("bf16", "torchao", "merged", "scaled_mm", "fused", "auto", "split")
    weights = sum(x.numel() for x in stack.parameters() if x.ndim == 2) * blocks // group
    cached = sum(x.nbytes for x in stack.buffers()) * blocks // group
    work = Work(weights, 2 * batch * tokens * weights, head.weight.nbytes + cached)
    runs = {name: functools.partial(run, prepare(name, stack)) for name in names}
    yield Cell({"model": model}, 1, runs, work)


def _job(name: str, gigabytes: float, cells: Callable[..., Iterator[Cell]], *arguments: Any) -> Job:
    return Job(name, gigabytes, functools.partial(measure, functools.partial(cells, *arguments)))


def _host_jobs(part: str, small: bool) -> Iterator[Job]:
    """Each contender has a process, so that they compile side by side."""
    cells, *model = {
        "llama": (generate_cells, "Llama-8B", LLAMA_8B),
        "moe": (generate_cells, "Qwen3-MoE, 12 layers", QWEN3_MOE),
        "flux": (flux_cells,),
    }[part]
    gigabytes = 1 if small else _HOST_GIGABYTES[part]
    for name in available("auto", "bf16", "merged", "torchao"):
        yield _job(f"{part}, {name}", gigabytes, cells, *model, name, small)


def _layer_jobs(part: str, small: bool) -> Iterator[Job]:
    groups = {"the peers": available("torchao", "scaled_mm", "fused", "auto")}
    if part == "schemes":
        groups = {
            "quantized inputs": [name for name in OTHER_SCHEMES if "weight_only" not in name],
            "weight-only": [name for name in OTHER_SCHEMES if "weight_only" in name],
        }
    halves, shapes = ([[8]], [(256, 128)]) if small else ([TOKENS[::2], TOKENS[1::2]], SHAPES)
    for (K, width), counts, group in itertools.product(shapes, halves, groups):
        name = f"{part}, {K}×{width}, {counts} tokens, {group}"
        gigabytes = 3.5 + 36 * K * width / 1e9  # fitted to the peaks
        yield _job(name, gigabytes, layer_cells, K, width, counts, ["bf16", *groups[group]])


def _expert_jobs(part: str, small: bool) -> Iterator[Job]:
    stacks, rows = ([(4, 128, 64)], [9]) if small else (STACKS, ROWS)
    for experts, K, width in stacks:
        name = f"{part}, {experts} × {K}×{width}"
        yield _job(name, _EXPERTS_GIGABYTES, expert_cells, experts, K, width, rows)


def _block_jobs(part: str, small: bool) -> Iterator[Job]:
    # Small models of one architecture differ too little to run them all.
    for model in list(MODELS)[::3] if small else MODELS:
        yield _job(f"{part}, {model}", _BLOCKS_GIGABYTES, model_cells, model, small)


def jobs(part: str, small: bool) -> list[Job]:
    makers = {
        "layers": _layer_jobs,
        "schemes": _layer_jobs,
        "experts": _expert_jobs,
        "blocks": _block_jobs,
    }
    return list(makers.get(part, _host_jobs)(part, small))


@torch.no_grad()
def measure(cells: Cells, channel: Channel) -> None:
    """A job's work. It reports each row as soon as it has it."""
    torch._dynamo.config.recompile_limit = 64
    torch._inductor.config.compile_threads = 1
    torch.manual_seed(0)
    time_runners = tuner.time_runners

    def time_runners_alone(*arguments: Any) -> dict[str, float]:
        with channel.alone():
            return time_runners(*arguments)

    with DEVICE:
        built = list(cells())
    with (
        tempfile.TemporaryDirectory() as fresh_tunings,
        mock.patch.object(store, "cache_folder", lambda: Path(fresh_tunings)),
        mock.patch.object(tuner, "time_runners", time_runners_alone),
    ):
        for cell in built:
            torch.cuda.empty_cache()  # Conversion and earlier cells have freed memory.
            if not cell.captured:  # A converted model leaves room for other jobs.
                channel.keep_only(torch.cuda.memory_reserved() / 1e9 + _RUNNING_GIGABYTES)
            known = set(ops.choices)
            figures = warm_up(cell)
            figures["auto_chose"] = {
                f"{key[1]} {key[0]}": choice.name
                for key, choice in ops.choices.items()
                if key not in known and ops.parse(key[0])[1] == "auto"
            }
            with channel.alone():
                times = figures["microseconds"] = median_microseconds(cell)
            figures["share_of_limit"] = {
                name: share_of_limit(cell, name, time) for name, time in times.items()
            }
            channel.report(Row(cell.label, figures))
