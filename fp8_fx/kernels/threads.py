"""Run work on other threads, and wait for it.

A `ThreadPoolExecutor` takes no work once the main thread has ended, but a server's threads go on.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def start_thread(work: Callable[[], Result]) -> "Future[Result]":
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:  # noqa: BLE001 (`outcome.result()` raises it again)
            outcome.set_exception(error)

    threading.Thread(target=run, name="fp8_fx").start()
    return outcome


def side_by_side(works: Sequence[Callable[[], object]], most_at_once: int) -> None:
    turns = threading.Semaphore(most_at_once)

    def in_turn(work: Callable[[], object]) -> None:
        with turns:
            work()

    outcomes = [start_thread(functools.partial(in_turn, work)) for work in works]
    for outcome in outcomes:
        outcome.result()
