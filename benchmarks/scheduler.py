"""Run the benchmark's jobs side by side on one GPU, each in a process of its own.

Compiling takes far longer than timing, so as many jobs run as cores and memory allow. While one
times something, all others are paused. So no job waits for another to compile, and one that
crashes or hangs takes no other with it.
"""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

_PAUSE, _RESUME = "pause the others", "resume the others"
_DRAIN_SECONDS = 0.1  # for the kernels that paused jobs have queued
LONGEST_PAUSE_SECONDS = 90


class _Shrunk(NamedTuple):
    gigabytes: float


class Channel:
    """A job's line to the scheduler."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def report(self, result: Any) -> None:
        self.connection.send(result)

    def keep_only(self, gigabytes: float) -> None:
        """From now on, the job needs no more memory than this."""
        self.connection.send(_Shrunk(gigabytes))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Inside, no other job runs."""
        self.connection.send(_PAUSE)
        self.connection.recv()
        try:
            yield
        finally:
            self.connection.send(_RESUME)


@dataclass(frozen=True)
class Job:
    name: str
    gigabytes: float  # of the GPU's memory, at its peak
    work: Callable[[Channel], None]


class Scheduler:
    def __init__(self, cores: int, gigabytes: float, on_result: Callable[[Job, Any], None]) -> None:
        self.cores, self.gigabytes, self.on_result = cores, gigabytes, on_result
        self.running: dict[Any, tuple[Job, Any]] = {}  # each job and its process, by connection

    def run(self, jobs: list[Job], seconds: float) -> Iterator[tuple[Job, str | None]]:
        """Each job as it ends, with what went wrong or None. Earlier jobs start first."""
        deadline = time.monotonic() + seconds
        waiting = [job for job in jobs if job.gigabytes <= self.gigabytes]
        for job in jobs:
            if job not in waiting:
                yield job, f"needs {job.gigabytes:g} GB, and {self.gigabytes:.0f} GB are free"
        try:
            while (waiting or self.running) and time.monotonic() < deadline:
                waiting = [job for job in waiting if not self._start(job)]
                for connection in wait(list(self.running), deadline - time.monotonic())[:1]:
                    yield from self._serve(connection, deadline)
            for job in [*(job for job, _ in self.running.values()), *waiting]:
                yield job, "ran out of time"
        finally:
            for connection in list(self.running):
                self._end(connection)

    def _start(self, job: Job) -> bool:
        """Unless there is no room for it."""
        taken = sum(other.gigabytes for other, _ in self.running.values())
        if len(self.running) >= self.cores or taken + job.gigabytes > self.gigabytes:
            return False
        context = get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=job.work, args=[Channel(theirs)])
        process.start()
        theirs.close()  # Now the job's exit closes the pipe.
        self.running[ours] = job, process
        return True

    def _serve(self, connection: Any, deadline: float) -> Iterator[tuple[Job, str | None]]:
        job, process = self.running[connection]
        try:
            message = connection.recv()
            if isinstance(message, _Shrunk):
                self.running[connection] = replace(job, gigabytes=message.gigabytes), process
            elif message != _PAUSE:
                self.on_result(job, message)
            elif not self._pause_others(connection, deadline):
                self._end(connection)
                yield job, "did not finish a timing"
        except (EOFError, ConnectionError):
            process.join(LONGEST_PAUSE_SECONDS)
            status = self._end(connection)
            yield job, f"failed with exit status {status}" if status else None

    def _pause_others(self, connection: Any, deadline: float) -> bool:
        """Until the job is done with its timing. False if that takes too long."""
        others = [process for key, (_, process) in self.running.items() if key is not connection]
        _signal(others, signal.SIGSTOP)
        try:
            time.sleep(_DRAIN_SECONDS if others else 0)
            connection.send("go ahead")
            patience = min(LONGEST_PAUSE_SECONDS, max(deadline - time.monotonic(), 0))
            return connection.poll(patience) and connection.recv() == _RESUME
        finally:
            _signal(others, signal.SIGCONT)

    def _end(self, connection: Any) -> int:
        _, process = self.running.pop(connection)
        process.kill()
        process.join()
        connection.close()
        return process.exitcode


def _signal(processes: list[Any], number: int) -> None:
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, number)
