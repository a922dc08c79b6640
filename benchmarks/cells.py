"""One row of the GPU benchmark: how its contenders are warmed up, timed and rated."""

import random
import statistics
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fp8_fx.formats.schemes import SCHEMES
from fp8_fx.kernels.devices import gpu_of

DEVICE = torch.device("cuda")
ROUNDS = 15


class Work(NamedTuple):
    """The least that one call must do."""

    weights: int  # elements of the linears that it reads
    flops: int
    other_bytes: int = 0


class Cell(NamedTuple):
    label: dict[str, Any]
    calls: int  # layers or models in one run
    runs: dict[str, Callable[[], Any]]  # Captured ones return their output.
    work: Work
    captured: bool = True  # False if a run must go through Python, as `generate` does


def warm_up(cell: Cell) -> dict[str, Any]:
    """Compile each contender, and note how far its result is from bf16's, which comes first.

    One that fails leaves the cell.
    """
    exact, errors, failures = None, {}, {}
    for name, run in list(cell.runs.items()):
        try:
            output = run()
            if not cell.captured:
                run()  # A host may compile again for its second request.
        except RuntimeError as error:
            if "CUBLAS_STATUS_NOT_SUPPORTED" in str(error):
                failures[name] = "cuBLAS does not support this shape"
            else:
                traceback.print_exc()
                failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            del cell.runs[name]
            continue
        if name == "bf16" and cell.captured:  # A whole model has a job to itself.
            exact = output.float()
        if exact is not None:
            errors[name] = round(float((output - exact).norm() / exact.norm()), 4)
    return {"relative_error": errors, "failed": failures}


def median_microseconds(cell: Cell) -> dict[str, float]:
    """Contenders take turns, so that heat and the power limit affect all alike."""
    replays: dict[str, Callable[[], Any]] = dict(cell.runs)
    if cell.captured:
        # Replays never overlap and nothing reads their results, so they can share memory.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for name, run in cell.runs.items():
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                run()
            with torch.cuda.graph(graph, pool, stream):
                run()
            replays[name] = graph.replay
    times: dict[str, list[float]] = {name: [] for name in replays}
    for _ in range(ROUNDS if cell.captured else min(ROUNDS, 3)):
        for name in random.sample(list(replays), len(replays)):
            times[name].append(_seconds(replays[name]) / cell.calls * 1e6)
    return {name: round(statistics.median(each), 2) for name, each in times.items()}


def _seconds(replay: Callable[[], Any]) -> float:
    replay()  # It keeps the GPU busy while the timed replay is queued.
    begin, end = torch.cuda.Event(True), torch.cuda.Event(True)
    begin.record()
    replay()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end) / 1e3


def share_of_limit(cell: Cell, name: str, microseconds: float) -> float | None:
    """The time that memory bandwidth or the tensor cores need at least, over the time taken."""
    gpu, scheme = gpu_of(DEVICE), SCHEMES.get(name, SCHEMES["rowwise"])
    if gpu.bandwidth is None:
        return None
    size = 2 if name == "bf16" else scheme.weights.bytes_per_value
    native = (
        name != "bf16"
        and scheme.inputs
        and scheme.inputs.tensor_cores in gpu.architecture.tensor_cores
    )
    rate = (
        gpu.architecture.flops * gpu.processors * (2 * scheme.weights.code.packing if native else 1)
    )
    traffic = cell.work.weights * size + cell.work.other_bytes
    return round(max(traffic / gpu.bandwidth, cell.work.flops / rate) / microseconds * 1e6, 3)
