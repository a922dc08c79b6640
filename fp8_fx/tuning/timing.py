"""Time kernels on the GPU as a model would run them: with weights that are not in L2."""

import itertools
import statistics
from collections.abc import Mapping

import torch

from fp8_fx.compat.tensors import keep_gpu_busy
from fp8_fx.kernels.problem import Operands, Runner
from fp8_fx.tuning.probe import fill, seeded_generator

_CALLS = 8
_ROUNDS = 5
_MOST_EXTRA_BYTES = 192 * 2**20
# Clock cycles for the host to queue all calls, so that its own speed is not what gets timed.
_HEAD_START = 6_000_000


def time_runners(runners: Mapping[str, Runner], operands: Operands) -> dict[str, float]:
    """Median seconds a call. Runners take turns, so that heat and clocks affect all alike.

    It overwrites the input and the codes of `operands`.
    """
    device = operands.x.device
    generator = seeded_generator(device, 0)

    def normal(*shape: int) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.float16, device=device)
        return values.normal_(0, 64, generator=generator).clamp_(-448, 448)

    def noise(tensor: torch.Tensor) -> torch.Tensor:  # Power draw depends on the values.
        is_bytes = not tensor.is_floating_point()
        return tensor.random_(generator=generator) if is_bytes else fill(tensor, normal)

    # Copies of a small weight take turns, and a filler makes up three times the size of L2.
    extra = min(3 * torch.cuda.get_device_properties(device).L2_cache_size, _MOST_EXTRA_BYTES)
    weight_bytes = sum(noise(codes).nbytes for codes in operands.codes)
    noise(operands.x)
    others = [
        operands._replace(codes=[noise(torch.empty_like(codes)) for codes in operands.codes])
        for _ in range(min(extra // weight_bytes, _CALLS - 1))
    ]
    copies = itertools.cycle([operands, *others])
    filler_bytes = extra - weight_bytes * len(others)
    filler = torch.empty(filler_bytes // 4, dtype=torch.float32, device=device)
    spacer = torch.zeros(1, device=device)
    events: dict[str, list[tuple[torch.Event, torch.Event]]] = {name: [] for name in runners}
    for _ in range(_ROUNDS):
        for name, runner in runners.items():
            start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
            filler.sum()
            keep_gpu_busy(_HEAD_START)
            start.record()
            for _call in range(_CALLS):
                runner(next(copies))
                spacer.add_(1)  # In a model, other kernels run between two linears.
            end.record()
            events[name].append((start, end))
    torch.cuda.current_stream(device).synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs) / _CALLS / 1e3
        for name, pairs in events.items()
    }
