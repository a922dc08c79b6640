"""From the `kernel` option to the one runner that serves a problem on a device."""

import functools
import importlib.util
import warnings
from dataclasses import replace
from typing import NamedTuple

import torch

from fp8_fx.kernels import reference
from fp8_fx.kernels.devices import GPU, gpu_of, scheme_on
from fp8_fx.kernels.problem import Problem, Runner
from fp8_fx.kernels.tiles import candidate_tiles
from fp8_fx.tuning.probe import Size
from fp8_fx.tuning.tuner import Tuner


class Choice(NamedTuple):
    name: str  # "fused", "split", "scaled_mm" or "reference", and then any tile
    runner: Runner
    final: bool = True  # False during CUDA-graph capture, where nothing can be checked or timed

    @property
    def kernel(self) -> str:
        return self.name.split()[0]


def kernel_on(device: torch.device, kernel: str) -> str:
    """What the `kernel` option comes to on `device`, before any check or timing."""
    if kernel == "reference" or importlib.util.find_spec("triton") is None:
        return "reference"
    if device.type == "cuda":
        return kernel
    if kernel not in ("fused", "split"):
        return "reference"
    from fp8_fx.kernels.config import INTERPRETED

    return kernel if INTERPRETED else "reference"


def choose(problem: Problem, size: Size, device: torch.device, asked: str) -> Choice:
    gpu = gpu_of(device)
    if not problem.prequantized:
        scheme = scheme_on(gpu, problem.setting.scheme)
        problem = replace(problem, setting=replace(problem.setting, scheme=scheme))
    kernel = kernel_on(device, asked)
    if kernel == "reference":
        if device.type == "cuda" and asked != "reference":
            warnings.warn(
                "fp8_fx: Triton is not installed; using the slow reference.", stacklevel=2
            )
        return Choice("reference", functools.partial(reference.linear, problem))
    runners = candidates(problem, gpu, kernel)
    if device.type != "cuda":
        return Choice(*next(iter(runners.items())))
    return choose_on_gpu(problem, size, device, kernel, runners)


def candidates(problem: Problem, gpu: GPU, kernel: str) -> dict[str, Runner]:
    """Runners by name, in the order of preference. A name's first word is its kernel."""
    from fp8_fx.kernels.launch import Fused, Split
    from fp8_fx.kernels.scaled_mm import ScaledMM

    tiles = candidate_tiles(problem, gpu)[: None if kernel == "auto" else 1]
    runners: dict[str, Runner] = {f"fused {tile}": Fused(problem, gpu, tile) for tile in tiles}
    if problem.weight_only:
        return runners
    for tile in list(dict.fromkeys(replace(tile, private_input=False) for tile in tiles))[:2]:
        runners[f"split {tile}"] = Split(problem, gpu, tile)
    refusal = ScaledMM.refusal(problem, gpu)
    if refusal is None:
        runners["scaled_mm"] = ScaledMM(problem, gpu)
    elif kernel == "scaled_mm":
        warnings.warn(f"fp8_fx: using 'split' in place of 'scaled_mm': {refusal}.", stacklevel=2)
    order = {"split": ["split", "scaled_mm"], "scaled_mm": ["scaled_mm", "split"]}
    return {
        name: runner
        for wanted in order.get(kernel, ["fused", "split", "scaled_mm"])
        for name, runner in runners.items()
        if name.startswith(wanted)
    }


def choose_on_gpu(
    problem: Problem, size: Size, device: torch.device, kernel: str, runners: dict[str, Runner]
) -> Choice:
    from fp8_fx.kernels.scaled_mm import ScaledMM

    tuner = Tuner(problem, size, device, runners, timed=kernel == "auto")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        warnings.warn(
            "fp8_fx: a kernel was first used during CUDA-graph capture, where it cannot be "
            "checked or tuned. Call the model once before capturing it.",
            stacklevel=2,
        )
        return Choice(*next(iter(tuner.runners.items())), final=False)
    exact, best = functools.partial(reference.linear, problem), tuner.choose()
    if best is None:
        return Choice("reference", exact)
    runner = runners[best]
    if isinstance(runner, ScaledMM):
        spare = next((runners[x] for x in runners if x != best and tuner.works(x)), exact)
        runner = runner.backed_by(spare)
    return Choice(best, runner)
