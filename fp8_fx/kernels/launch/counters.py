"""Counters through which the programs of one launch cooperate.

A launch leaves its counters ready for the next one, but launches that may overlap cannot share
them. So each stream has its own, and so has each launch captured in a CUDA graph, because graphs
captured on one stream can be replayed on several.
"""

from collections import defaultdict

import torch
from torch import Tensor

from fp8_fx.compat.triton import current_stream
from fp8_fx.kernels.threads import start_thread
from fp8_fx.kernels.triton.counter_layout import SIZE

_RESERVE = 1024  # sets of counters that wait for launches in CUDA graphs

_by_stream: dict[tuple[torch.device, int], Tensor] = {}
_spare: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
_arenas: list[Tensor] = []  # Never freed: a CUDA graph holds only addresses.


def counters_for(device: torch.device) -> Tensor:
    if device.type != "cuda":
        return torch.zeros(SIZE, dtype=torch.int32, device=device)
    spare = _spare[device]
    if torch.cuda.is_current_stream_capturing():
        # Out of spares, the graph zeroes its own counters on each replay.
        return spare.pop() if spare else torch.zeros(SIZE, dtype=torch.int32, device=device)
    if len(spare) < _RESERVE:
        # Inductor's warm-up sends this thread's allocations to a graph's private pool.
        spare.extend(start_thread(lambda: _new_arena(device)).result())
    key = (device, current_stream(device.index))
    if key not in _by_stream:
        _by_stream[key] = spare.pop()
    return _by_stream[key]


def _new_arena(device: torch.device) -> tuple[Tensor, ...]:
    arena = torch.zeros(2 * _RESERVE, SIZE, dtype=torch.int32, device=device)
    torch.cuda.current_stream(device).synchronize()
    _arenas.append(arena)
    return arena.unbind()
