"""From the `kernel` option to the one runner that serves a problem on a device."""

import functools
import importlib.util
import logging
import math
import sys
import warnings
from dataclasses import replace
from typing import NamedTuple

import torch

from fp8_fx import cost, reference
from fp8_fx.cards import Card, card_of, scheme_on
from fp8_fx.choice import store
from fp8_fx.choice.check import PROBED_EXPERTS, exact_operands, mismatch
from fp8_fx.choice.timing import time_runners
from fp8_fx.kernels.tiles import candidate_tiles
from fp8_fx.problem import Problem, Runner

# Another kernel must beat the fused one by more than the noise of a timing.
MARGIN = 1.03
_log = logging.getLogger("fp8_fx")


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
    from fp8_fx.kernels.constants import INTERPRETED

    return kernel if INTERPRETED else "reference"


def choose(problem: Problem, device: torch.device, asked: str) -> Choice:
    card = card_of(device)
    if not problem.prequantized:
        scheme = scheme_on(card, problem.setting.scheme)
        problem = replace(problem, setting=replace(problem.setting, scheme=scheme))
    kernel = kernel_on(device, asked)
    if kernel == "reference":
        if device.type == "cuda" and asked != "reference":
            warnings.warn(
                "fp8_fx: Triton is not installed; using the slow reference.", stacklevel=2
            )
        return Choice("reference", functools.partial(reference.linear, problem))
    runners = candidates(problem, card, kernel)
    if device.type != "cuda":
        return Choice(*next(iter(runners.items())))
    return choose_on_gpu(problem, device, kernel, runners)


def candidates(problem: Problem, card: Card, kernel: str) -> dict[str, Runner]:
    """Runners by name, in the order of preference. A name's first word is its kernel."""
    from fp8_fx.kernels.launch import Fused, Split
    from fp8_fx.kernels.scaled_mm import ScaledMM

    tiles = candidate_tiles(problem, card)[: None if kernel == "auto" else 1]
    runners: dict[str, Runner] = {f"fused {tile}": Fused(problem, card, tile) for tile in tiles}
    if not problem.scheme.quantizes_input:
        return runners
    for tile in list(dict.fromkeys(replace(tile, decode=False) for tile in tiles))[:2]:
        runners[f"split {tile}"] = Split(problem, card, tile)
    refusal = ScaledMM.refusal(problem, card)
    if refusal is None:
        runners["scaled_mm"] = ScaledMM(problem, card)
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
    problem: Problem, device: torch.device, kernel: str, runners: dict[str, Runner]
) -> Choice:
    from fp8_fx.kernels.launch import BUILD_ERRORS, VERSION
    from fp8_fx.kernels.scaled_mm import ScaledMM

    card = card_of(device)
    key = (card, torch.__version__, VERSION, problem)
    stored = store.load(key) if kernel == "auto" else None
    if stored in runners:
        runners = {stored: runners[stored]} | runners
    first = next(iter(runners))
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        warnings.warn(
            "fp8_fx: a kernel was first used during CUDA-graph capture, where it cannot be "
            "checked or tuned. Call the model once before capturing it.",
            stacklevel=2,
        )
        return Choice(first, runners[first], final=False)

    shape = f"{problem.tokens} × {problem.depth} × {'+'.join(map(str, problem.widths))}"
    tokens = problem.tokens * max(min(problem.experts, PROBED_EXPERTS), 1)
    # A count that does not fill the last tile checks the masks too.
    probe = exact_operands(problem, max(tokens - 1, min(tokens, 2)), device)

    exact = functools.partial(reference.linear, problem)

    @functools.cache
    def works(name: str) -> bool:
        try:
            fault = mismatch(problem, probe, runners[name])
        except torch.OutOfMemoryError:
            raise
        except BUILD_ERRORS as error:
            # The library refuses some shapes; that is only news if it was asked for.
            if name == "scaled_mm" and name != first:
                return False
            while error.__cause__ is not None:  # Triton wraps the cause once for each call.
                error = error.__cause__  # type: ignore[assignment]
            fault = f"{type(error).__name__}: {error}"
        if fault:
            message = f"fp8_fx: not using {name} for {shape} on {card.name}: {fault}"
            warnings.warn(message, stacklevel=2)
        return fault is None

    best = next(filter(works, runners), None)
    if best is None:
        warnings.warn(f"fp8_fx: no kernel works for {shape}; using the reference.", stacklevel=2)
        return Choice("reference", exact)
    if kernel == "auto" and best != stored and len(runners) > 1:
        print(f"fp8_fx: tuning {shape} ... ", end="", file=sys.stderr, flush=True)
        later = list(runners)[list(runners).index(best) + 1 :]
        rivals = [name for name in _promising(problem, card, later, runners) if works(name)]
        operands = exact_operands(problem, tokens, device)
        times = time_runners({name: runners[name] for name in [best, *rivals]}, operands)
        for name, seconds in times.items():
            _log.debug("%s: %s takes %.1f µs", shape, name, seconds * 1e6)
        best = fastest(times)
        store.save(key, best)
        print(f"{best.split()[0]}, {times[best] * 1e6:.1f} µs", file=sys.stderr)
    runner = runners[best]
    if isinstance(runner, ScaledMM):
        spare = next((runners[name] for name in runners if name != best and works(name)), exact)
        runner = runner.backed_by(spare)
    return Choice(best, runner)


def fastest(times: dict[str, float]) -> str:
    return min(times, key=lambda name: times[name] * (1 if name.startswith("fused") else MARGIN))


def _promising(
    problem: Problem, card: Card, names: list[str], runners: dict[str, Runner]
) -> list[str]:
    """Spare the build of tiles that the cost model puts far behind the best."""
    predicted = {
        name: cost.tiled_seconds(problem, card, runner.tile)
        for name, runner in runners.items()
        if hasattr(runner, "tile")
    }
    limit = 1.4 * min(predicted.values(), default=math.inf)
    return [name for name in names if predicted.get(name, 0) <= limit]
