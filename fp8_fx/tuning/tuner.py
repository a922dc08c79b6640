"""The first use of a problem on a GPU: check its kernels, time them, and keep the best."""

import contextlib
import functools
import logging
import math
import os
import sys

import torch

from fp8_fx.kernels.devices import GPU, gpu_of
from fp8_fx.kernels.problem import Candidate, Problem
from fp8_fx.kernels.threads import side_by_side
from fp8_fx.tuning import cost, store
from fp8_fx.tuning.check import mismatch
from fp8_fx.tuning.probe import Size, exact_operands, probe_size
from fp8_fx.tuning.timing import time_runners
from fp8_fx.warning import warn

# Another kernel must beat the fused one by more than the noise of a timing.
MARGIN = 1.03
_log = logging.getLogger("fp8_fx")


class Tuner:
    """Chooses among `runners`, which come in the order of preference. `size` is the real call's."""

    def __init__(
        self,
        problem: Problem,
        size: Size,
        device: torch.device,
        runners: dict[str, Candidate],
        timed: bool,
    ) -> None:
        from fp8_fx.kernels.launch.launcher import TRITON_VERSION

        self.problem, self.size, self.device = problem, probe_size(problem, size), device
        self.gpu, self.timed = gpu_of(device), timed
        self.shape = f"{problem.M} × {problem.K} × {'+'.join(map(str, problem.Ns))}"
        self.key = (self.gpu, torch.__version__, TRITON_VERSION, problem)
        self.stored = store.load(self.key) if timed else None
        preferred = {self.stored: runners[self.stored]} if self.stored in runners else {}
        self.runners = preferred | runners
        self.passed: dict[str, bool] = {}

    def choose(self) -> str | None:
        """The name of the best runner, or None if none works."""
        best = self._best()
        if best is None:
            self._warn("uses the slow reference, because no kernel works")
            return None
        agreed = store.agree(store.digest((self.key, sorted(self.runners))), best)
        return agreed if self.works(agreed) else best

    def works(self, name: str) -> bool:
        """Without the memory to check a runner, it gets the benefit of the doubt."""
        if name not in self.passed:
            try:
                fault = self._fault(name)
            except torch.OutOfMemoryError:
                self._warn(f"ran out of memory, and has neither checked nor tuned {name}")
                fault, self.timed = None, False
            self.passed[name] = fault is None
            if fault:
                self._warn(f"is not using {name}", f": {fault}")
        return self.passed[name]

    def _fault(self, name: str) -> str | None:
        """None if the runner is right, and empty if its failure is no news."""
        from fp8_fx.kernels.launch.launcher import BUILD_ERRORS

        # A count that does not fill the last tile checks the masks too.
        tokens = self.size.tokens
        size = self.size._replace(tokens=tokens - 1 if tokens > 2 else tokens)
        try:
            return mismatch(self.problem, size, self.device, self.runners[name])
        except torch.OutOfMemoryError:
            raise
        except BUILD_ERRORS as error:
            # cuBLAS refuses some shapes; that is only news if it was asked for.
            if name == "scaled_mm" and name != next(iter(self.runners)):
                return ""
            cause: BaseException = error
            while cause.__cause__ is not None:  # Triton wraps the cause once for each call.
                cause = cause.__cause__
            return f"{type(cause).__name__}: {cause}"

    def _best(self) -> str | None:
        names = list(self.runners)
        if self.timed and self.stored not in self.runners:
            self._build([names[0], *promising(self.problem, self.gpu, names[1:], self.runners)])
        best = next(filter(self.works, names), None)
        if best is None or best == self.stored or not self.timed or len(names) == 1:
            return best
        print(f"fp8_fx: tuning {self.shape} ... ", end="", file=sys.stderr, flush=True)
        later = promising(self.problem, self.gpu, names[names.index(best) + 1 :], self.runners)
        times = self._time([best, *(name for name in later if self.timed and self.works(name))])
        if not times:
            print("out of memory", file=sys.stderr)
            return best
        for name, seconds in times.items():
            _log.debug("%s: %s takes %.1f µs", self.shape, name, seconds * 1e6)
        best = min(
            times, key=lambda name: times[name] * (1 if name.startswith("fused") else MARGIN)
        )
        store.save(self.key, best)
        print(f"{best.split()[0]}, {times[best] * 1e6:.1f} µs", file=sys.stderr)
        return best

    def _build(self, names: list[str]) -> None:
        """Compile side by side. The check meets any failure again, and reports it."""
        from fp8_fx.kernels.launch.launcher import BUILD_ERRORS

        runners = [self.runners[name] for name in names]
        if self.device.type != "cuda" or len(runners) < 2:
            return
        operands = exact_operands(self.problem, self.size._replace(tokens=1), torch.device("meta"))

        def build(runner: Candidate) -> None:
            # Before Python 3.11.8, threads that parse source at once can raise SystemError.
            with torch.cuda.device(self.device), contextlib.suppress(SystemError, *BUILD_ERRORS):
                runner.build(operands)

        side_by_side([functools.partial(build, runner) for runner in runners], os.cpu_count() or 1)

    def _time(self, names: list[str]) -> dict[str, float]:
        """Empty if memory runs out, or has run out during a check."""
        rivals = {name: self.runners[name] for name in names}
        try:
            if self.timed:
                return time_runners(rivals, exact_operands(self.problem, self.size, self.device))
        except torch.OutOfMemoryError:
            self._warn(f"ran out of memory, and has not tuned {names[0]}")
        return {}

    def _warn(self, what: str, detail: str = ".") -> None:
        warn(f"fp8_fx {what} for {self.shape} on {self.gpu.name}{detail}")


def promising(
    problem: Problem, gpu: GPU, names: list[str], runners: dict[str, Candidate]
) -> list[str]:
    """Spare the build of tiles that the cost model puts far behind the best."""
    if gpu.bandwidth is None:
        return names
    predicted = {
        name: cost.tiled_seconds(problem, gpu, runner.tile)
        for name, runner in runners.items()
        if hasattr(runner, "tile")
    }
    limit = 1.4 * min(predicted.values(), default=math.inf)
    return [name for name in names if predicted.get(name, 0) <= limit]
