"""The time of `compare` against its two forward passes: `python -m benchmarks.comparing`."""

import copy
import time
from collections.abc import Callable

import torch

import fp8_fx
from benchmarks.accuracy import MODELS, Bench


def seconds(run: Callable[[], object]) -> float:
    """The best of three, in processor time, which other processes do not lengthen."""
    times = []
    for _ in range(3):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


@torch.no_grad()
def measure(name: str) -> str:
    bench = Bench(name)
    reference, batches = bench.model, bench.test[:2]
    model = fp8_fx.quantize_(copy.deepcopy(reference))

    def forward_passes() -> None:
        for batch in batches:
            model(batch, use_cache=False)
            reference(batch, use_cache=False)

    alone = seconds(forward_passes)
    whole = seconds(lambda: fp8_fx.compare(model, reference, batches))
    return f"{name}: {whole:.2f} s against {alone:.2f} s, {whole / alone:.2f}×"


if __name__ == "__main__":
    for name in MODELS:
        print(measure(name))
