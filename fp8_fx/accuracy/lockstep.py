"""Run several calls stage by stage: all finish one stage before any goes on to another.

A model's `forward` cannot be suspended, so each call gets a thread. Only one runs at a time, in a
fixed order, so results repeat and nothing needs a lock.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue

import torch

from fp8_fx.kernels.threads import start_thread

_Mode = contextlib.AbstractContextManager[object]
Enter = Callable[[int], None]  # returns when it is the turn of that stage


class _Abandoned(BaseException):
    """Unwinds a call whose rest is not needed. A model's own handlers let it pass."""


class _Call:
    def __init__(self, function: Callable[[Enter], object]) -> None:
        self.stage: int | None = -1  # the one that it is in or waits for; None when it has ended
        self.permits: SimpleQueue[bool] = SimpleQueue()
        self.stops: SimpleQueue[int | None] = SimpleQueue()
        self.function = function
        self.future: Future[None] | None = None

    def advance(self) -> None:
        """Let it run until it enters another stage, or ends."""
        if self.future is None:
            self.future = start_thread(functools.partial(self._run, _modes_of_this_thread()))
        else:
            self.permits.put(True)
        self.stage = self.stops.get()
        if self.stage is None:
            self.future.result()  # Raises what the call raised.

    def _run(self, modes: Sequence[_Mode]) -> None:
        try:
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                self.function(self._enter)
        except _Abandoned:
            pass  # Kept in `self.future`, its traceback would keep the old weights alive.
        finally:
            self.stops.put(None)

    def _enter(self, stage: int) -> None:
        if stage != self.stage or not self.permits.empty():
            self.stops.put(stage)
            if not self.permits.get():
                raise _Abandoned


def _modes_of_this_thread() -> list[_Mode]:
    """PyTorch keeps these for each thread, and a new one starts with the defaults."""
    device = torch.get_default_device()
    return [
        torch.enable_grad() if torch.is_grad_enabled() else torch.no_grad(),
        contextlib.nullcontext() if device.type == "cpu" else device,
        torch.cuda.device(torch.cuda.current_device() if torch.cuda.is_initialized() else -1),
        *(
            torch.autocast(kind, torch.get_autocast_dtype(kind), cache_enabled=False)
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        ),
    ]


def in_lockstep(functions: Sequence[Callable[[Enter], object]]) -> Generator[None, None, None]:
    """Yield after each stage. Of those that calls wait for, the lowest is next.

    Closing the generator abandons the calls, and waits for their threads to end.
    """
    calls = [_Call(function) for function in functions]
    try:
        while stages := [call.stage for call in calls if call.stage is not None]:
            lowest = min(stages)
            for call in [call for call in calls if call.stage == lowest]:
                call.advance()
            yield
    finally:
        for call in calls:
            call.permits.put(False)
        wait([call.future for call in calls if call.future])
