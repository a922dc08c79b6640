"""From the `kernel` option to the one runner that serves a problem on a device."""

import functools
import importlib.util
import warnings
from dataclasses import replace
from typing import NamedTuple

import torch

from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels import cpu, reference
from fp8_fx.kernels.devices import GPU, gpu_of, scheme_on
from fp8_fx.kernels.problem import Problem, Runner
from fp8_fx.kernels.threads import start_thread
from fp8_fx.kernels.tiles import FEW_TOKENS, candidate_tiles, main_loop
from fp8_fx.tuning.check import mismatch
from fp8_fx.tuning.probe import Size
from fp8_fx.tuning.tuner import Tuner


class Choice(NamedTuple):
    name: str  # the kernel, such as "fused" or "cpu", and then any tile
    runner: Runner
    final: bool = True  # False during CUDA-graph capture, where nothing can be checked or timed


def kernel_on(device: torch.device, kernel: str) -> str:
    """What the `kernel` option comes to on `device`, before any check or timing."""
    has_triton = importlib.util.find_spec("triton") is not None
    if kernel == "reference" or device.type == "cuda":
        return kernel if has_triton else "reference"
    if has_triton and kernel in ("fused", "split"):
        from fp8_fx.kernels.config import INTERPRETED

        if INTERPRETED:
            return kernel
    return "cpu" if device.type == "cpu" else "reference"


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
    if kernel == "cpu":
        return choose_on_cpu(problem)
    runners = candidates(problem, gpu, kernel)
    if device.type != "cuda":
        return Choice(*next(iter(runners.items())))
    return choose_on_gpu(problem, size, device, kernel, runners)


def choose_on_cpu(problem: Problem) -> Choice:
    try:
        runner, fault = cpu.runner(problem), _cpu_fault(problem.setting)
    except cpu.BuildError as error:
        fault = f"it could not be built: {error}"
    if fault is None:
        return Choice("cpu", runner)
    warnings.warn(
        f"fp8_fx is using the slow reference in place of its CPU kernel: {fault}", stacklevel=2
    )
    return Choice("reference", functools.partial(reference.linear, problem))


@functools.cache
def _cpu_fault(setting: Setting) -> str | None:
    """A setting has one build for all shapes, so two small problems show whether it is right."""
    for M in (3, cpu.FEW_TOKENS + 3):
        problem = Problem(M=M, K=160, Ns=(21,), setting=setting, biases=(torch.float32,))
        if fault := mismatch(problem, Size(M), torch.device("cpu"), cpu.runner(problem)):
            return fault
    return None


def candidates(problem: Problem, gpu: GPU, kernel: str) -> dict[str, Runner]:
    """Runners by name, in the order of preference. A name's first word is its kernel."""
    from fp8_fx.kernels.launch import Fused, Split
    from fp8_fx.kernels.library import Dequantized, IntegerMM, ScaledMM

    if not gpu.architecture.has_triton_mma:
        if problem.weight_only:
            return {"dequantized": Dequantized(problem, gpu)}
        return {"int_mm": IntegerMM(problem, gpu)}
    tiles = candidate_tiles(problem, gpu)[: None if kernel == "auto" else 1]
    runners: dict[str, Runner] = {
        f"fused {x}": Fused(problem, gpu, x) for x in tiles if not x.swizzled
    }
    if problem.weight_only:
        if kernel == "auto" and problem.M > FEW_TOKENS and not problem.experts:
            runners["dequantized"] = Dequantized(problem, gpu)
        return runners
    plain = dict.fromkeys(
        replace(x, private_input=False, lazy_input=False, prefetch=False) for x in tiles
    )
    for tile in [*list(plain)[:2], *(each for each in plain if each.swizzled)]:
        runners[f"split {tile}"] = Split(problem, gpu, tile)
    refusal = ScaledMM.refusal(problem, gpu)
    if refusal is None:
        runners["scaled_mm"] = ScaledMM(problem, gpu)
    elif kernel == "scaled_mm":
        warnings.warn(f"fp8_fx: using 'split' in place of 'scaled_mm': {refusal}.", stacklevel=2)
    order = {"split": ["split", "scaled_mm"], "scaled_mm": ["scaled_mm", "split"]}
    runners = {
        name: runner
        for wanted in order.get(kernel, ["fused", "split", "scaled_mm"])
        for name, runner in runners.items()
        if name.startswith(wanted)
    }
    # Triton 3.6 cannot build block-scaled products for sm_110 and sm_121.
    if main_loop(problem, gpu) == "microscaled":
        older = replace(gpu, microscaling=False)
        tile = candidate_tiles(problem, older)[0]
        runners[f"fused dequantizing {tile}"] = Fused(problem, older, tile)
    return runners


def choose_on_gpu(
    problem: Problem, size: Size, device: torch.device, kernel: str, runners: dict[str, Runner]
) -> Choice:
    tuner = Tuner(problem, size, device, runners, timed=kernel == "auto")
    if device.type != "cuda":
        return _tuned_choice(tuner)
    if torch.cuda.is_current_stream_capturing():
        warnings.warn(
            "fp8_fx: a kernel was first used during CUDA-graph capture, where it cannot be "
            "checked or tuned. Call the model once before capturing it.",
            stacklevel=2,
        )
        return Choice(*next(iter(tuner.runners.items())), final=False)
    stream = torch.cuda.current_stream(device)

    def on_our_stream() -> Choice:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return _tuned_choice(tuner)

    # Inductor's warm-up sends this thread's allocations to a CUDA graph's pool, for good.
    return start_thread(on_our_stream).result()


def _tuned_choice(tuner: Tuner) -> Choice:
    from fp8_fx.kernels.library import ScaledMM

    exact, runners = functools.partial(reference.linear, tuner.problem), tuner.runners
    best = tuner.choose()
    if best is None:
        return Choice("reference", exact)
    runner = runners[best]
    if isinstance(runner, ScaledMM):
        spare = next((runners[x] for x in runners if x != best and tuner.works(x)), exact)
        runner = runner.backed_by(spare)
    return Choice(best, runner)
