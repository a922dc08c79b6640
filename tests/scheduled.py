"""Jobs for the tests of the benchmark's scheduler. They import no torch, and so start quickly."""

import os
import signal
import time
from pathlib import Path


def report(channel):
    channel.report("row")


def shrink_and_wait(channel):
    channel.keep_only(10)
    time.sleep(600)


def crash(channel):
    channel.report("row before the crash")
    with channel.alone():
        os.kill(os.getpid(), signal.SIGKILL)


def hang_alone(channel):
    with channel.alone():
        time.sleep(600)


def sleep(pid_file, channel):
    pid_file.with_suffix(".draft").write_text(str(os.getpid()))
    pid_file.with_suffix(".draft").rename(pid_file)
    time.sleep(600)


def watch(pid_file, channel):
    """Report the state of the job that sleeps."""
    while not pid_file.exists():
        time.sleep(0.01)
    status = Path(f"/proc/{pid_file.read_text()}/status")

    def becomes(stopped):
        for _ in range(1000):
            if ("(stopped)" in status.read_text()) == stopped:
                return True
            time.sleep(0.01)
        return False

    with channel.alone():
        paused = becomes(stopped=True)
    channel.report({"paused": paused, "resumed": becomes(stopped=False)})
