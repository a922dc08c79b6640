"""Time kernels on the GPU as a model would run them: with weights that are not in L2."""

import statistics

import torch

from fp8_fx.problem import E2M1_PAIRS, Operands, Runner
from fp8_fx.torch_internals import keep_gpu_busy

_CALLS = 8
_ROUNDS = 5
# Clock cycles for the host to queue all calls, so that its own speed is not what gets timed.
_HEAD_START = 6_000_000


def time_runners(runners: dict[str, Runner], operands: Operands) -> dict[str, float]:
    """Median seconds a call. Runners take turns, so that heat and clocks affect all alike."""
    device = operands.x.device
    generator = torch.Generator(device).manual_seed(0)

    def noise(like: torch.Tensor) -> torch.Tensor:  # Power draw depends on the values.
        if like.dtype == E2M1_PAIRS:
            return torch.empty_like(like).random_(generator=generator)
        values = torch.empty_like(like, dtype=torch.float16).normal_(0, 64, generator=generator)
        return values.clamp_(-448, 448).to(like.dtype)

    cache = torch.cuda.get_device_properties(device).L2_cache_size
    size = sum(each.nbytes for each in operands.codes)
    operands = operands._replace(x=noise(operands.x))
    copies = [
        operands._replace(codes=[noise(each) for each in operands.codes])
        for _ in range(min(-(-3 * cache // size), _CALLS))
    ]
    eviction = torch.empty(cache // 2, dtype=torch.float32, device=device)  # twice L2
    spacer = torch.zeros(1, device=device)
    events: dict[str, list[tuple[torch.Event, torch.Event]]] = {name: [] for name in runners}
    for _ in range(_ROUNDS):
        for name, runner in runners.items():
            start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
            eviction.sum()
            keep_gpu_busy(_HEAD_START)
            start.record()
            for call in range(_CALLS):
                runner(copies[call % len(copies)])
                spacer.add_(1)  # In a model, other kernels run between two linears.
            end.record()
            events[name].append((start, end))
    torch.cuda.current_stream(device).synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs) / _CALLS / 1e3
        for name, pairs in events.items()
    }
