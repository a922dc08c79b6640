"""From the `kernel` option to the one runner that serves a problem on a device."""

import functools
import importlib.util
from dataclasses import replace
from typing import NamedTuple

import torch

from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels import reference
from fp8_fx.kernels.cpu.build import BuildError
from fp8_fx.kernels.cpu.runners import cpu_runner
from fp8_fx.kernels.devices import GPU, gpu_of, scheme_on
from fp8_fx.kernels.launch.tiles import FEW_TOKENS, Tile, candidate_tiles, main_loop
from fp8_fx.kernels.problem import Candidate, Problem, Runner
from fp8_fx.kernels.threads import start_thread
from fp8_fx.tuning.check import mismatch
from fp8_fx.tuning.probe import Size
from fp8_fx.tuning.tuner import Tuner
from fp8_fx.warning import warn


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
        from fp8_fx.kernels.launch.config import INTERPRETED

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
            warn("fp8_fx: Triton is not installed; using the slow reference.")
        return _reference(problem)
    if kernel == "cpu":
        return choose_on_cpu(problem)
    runners = candidates(problem, gpu, kernel)
    if device.type != "cuda":
        return Choice(*next(iter(runners.items())))
    return choose_on_gpu(problem, size, device, kernel, runners)


def choose_on_cpu(problem: Problem) -> Choice:
    try:
        runner, fault = cpu_runner(problem), _cpu_fault(problem.setting)
    except BuildError as error:
        fault = f"it could not be built: {error}"
    if fault is None:
        return Choice("cpu", runner)
    warn(f"fp8_fx is using the slow reference in place of its CPU kernel: {fault}")
    return _reference(problem)


def _reference(problem: Problem) -> Choice:
    return Choice("reference", functools.partial(reference.linear, problem))


@functools.cache
def _cpu_fault(setting: Setting) -> str | None:
    """A setting has one build for all shapes, so few and many tokens show whether it is right."""
    for M in (3, 67):
        problem = Problem(M=M, K=160, Ns=(21,), setting=setting, biases=(torch.float32,))
        if fault := mismatch(problem, Size(M), torch.device("cpu"), cpu_runner(problem)):
            return fault
    return None


def candidates(problem: Problem, gpu: GPU, kernel: str) -> dict[str, Candidate]:
    """Runners by name, in the order of preference. A name's first word is its kernel."""
    from fp8_fx.kernels.launch.cublas import Dequantized, IntegerMM, ScaledMM
    from fp8_fx.kernels.launch.fused import Fused
    from fp8_fx.kernels.launch.split import Split

    if not gpu.architecture.has_triton_mma:
        if problem.weight_only:
            return {"dequantized": Dequantized(problem, gpu)}
        return {"int_mm": IntegerMM(problem, gpu)}
    tiles = candidate_tiles(problem, gpu)
    if kernel != "auto":
        tiles = tiles[:1]
    fused: dict[str, Candidate] = {
        f"fused {tile}": Fused(problem, gpu, tile) for tile in tiles if not tile.swizzled
    }
    if problem.weight_only:
        if kernel == "auto" and problem.M > FEW_TOKENS and not problem.experts:
            return fused | {"dequantized": Dequantized(problem, gpu)}
        return fused

    split: dict[str, Candidate] = {
        f"split {tile}": Split(problem, gpu, tile) for tile in _tiles_for_split(tiles)
    }
    scaled_mm: dict[str, Candidate] = {}
    refusal = ScaledMM.refusal(problem, gpu)
    if refusal is None:
        scaled_mm["scaled_mm"] = ScaledMM(problem, gpu)
    elif kernel == "scaled_mm":
        warn(f"fp8_fx: using 'split' in place of 'scaled_mm': {refusal}.")
    if kernel == "split":
        runners = split | scaled_mm
    elif kernel == "scaled_mm":
        runners = scaled_mm | split
    else:
        runners = fused | split | scaled_mm
    # Triton 3.6 cannot build block-scaled products for sm_110 and sm_121.
    if main_loop(problem, gpu) == "microscaled":
        older = replace(gpu, microscaling=False)
        tile = candidate_tiles(problem, older)[0]
        runners[f"fused dequantizing {tile}"] = Fused(problem, older, tile)
    return runners


def _tiles_for_split(tiles: list[Tile]) -> list[Tile]:
    """The best two and the swizzled ones, without the switches of a launch that quantizes."""
    bare = [replace(tile, private_input=False, lazy_input=False, prefetch=False) for tile in tiles]
    default, *others = dict.fromkeys(bare)
    wide = [tile for tile in others if tile.num_warps > 2]  # A narrow tile is built only once.
    return [default, *wide[:1], *(tile for tile in others if tile.swizzled)]


def choose_on_gpu(
    problem: Problem, size: Size, device: torch.device, kernel: str, runners: dict[str, Candidate]
) -> Choice:
    tuner = Tuner(problem, size, device, runners, timed=kernel == "auto")
    if device.type != "cuda":
        return _tuned_choice(tuner)
    if torch.cuda.is_current_stream_capturing():
        warn(
            "fp8_fx: a kernel was first used during CUDA-graph capture, where it cannot be "
            "checked or tuned. Call the model once before capturing it."
        )
        return Choice(*next(iter(tuner.runners.items())), final=False)
    stream = torch.cuda.current_stream(device)

    def on_our_stream() -> Choice:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            return _tuned_choice(tuner)

    # Inductor's warm-up sends this thread's allocations to a CUDA graph's pool, for good.
    return start_thread(on_our_stream).result()


def _tuned_choice(tuner: Tuner) -> Choice:
    from fp8_fx.kernels.launch.cublas import ScaledMM

    best, fallback = tuner.choose(), _reference(tuner.problem)
    if best is None:
        return fallback
    runner = tuner.runners[best]
    if not isinstance(runner, ScaledMM):
        return Choice(best, runner)
    for name, other in tuner.runners.items():
        if name != best and tuner.works(name):
            return Choice(best, runner.backed_by(other))
    return Choice(best, runner.backed_by(fallback.runner))
