"""The GPU tests and the benchmark, for a card that is at hand for half an hour.

The parts make three commands of under ten minutes each. A part that fails, runs out of time or
cannot run is reported, and the others go on.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import contenders, gpu
from benchmarks.results import Results
from benchmarks.scheduler import Job, Scheduler
from benchmarks.table import as_markdown

# Most important first. A command's benchmarks share the card.
COMMANDS = {
    "1": ["kernels", "backend", "pretrained"],
    "2": ["schemes", "layers", "experts", "moe", "blocks"],
    "3": ["llama", "flux"],
}
_NEEDS = {"flux": ["diffusers"], "llama": ["transformers"], "moe": ["transformers"]}
_GIGABYTES_A_TEST_PROCESS = 3
_PYTEST_OPTIONS = [
    *("-q", "-rfEs", "--tb=short", "--show-capture=stderr"),
    *("--skip-missing-packages", "--continue-on-collection-errors"),
]


class Tests(NamedTuple):
    selection: list[str]  # pytest's arguments. Together, the parts select `-m gpu`.
    share: int  # of the command's time; what a part does not use goes to the later ones
    dry_sample: str


TESTS = {
    "kernels": Tests(["-m", "gpu", "tests/kernels"], 5, "decode-odd or (chain and 16)"),
    "backend": Tests(
        ["-m", "gpu and not pretrained", "--ignore", "tests/kernels"], 5, "test_a_captured_graph"
    ),
    "pretrained": Tests(["-m", "gpu and pretrained"], 1, "minilm"),
}


class Outcome(NamedTuple):
    subject: str
    text: str
    failed: bool = False


def obstacle(part: str) -> str | None:
    """Why a part cannot run on this machine."""
    for package in ["pytest", "xdist"] if part in TESTS else _NEEDS.get(part, []):
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    if part == "pretrained":
        try:
            import huggingface_hub

            huggingface_hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json")
        except (ImportError, OSError) as error:
            return f"models cannot be downloaded ({type(error).__name__})"
    return None


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)), 16)


def _free_gigabytes() -> float:
    return torch.cuda.mem_get_info()[0] / 1e9


def run_tests(parts: list[str], deadline: float, dry: bool) -> Iterator[Outcome]:
    workers = max(min(_cores(), int(_free_gigabytes() // _GIGABYTES_A_TEST_PROCESS)), 1)
    for position, part in enumerate(parts):
        share = TESTS[part].share / sum(TESTS[later].share for later in parts[position:])
        seconds = max(round((deadline - time.monotonic()) * share), 1)
        # An interrupt lets pytest print the failures that it has.
        command = ["timeout", "--foreground", "--signal=INT", "--kill-after=10", str(seconds)]
        command += [sys.executable, "-m", "pytest", *_PYTEST_OPTIONS, *TESTS[part].selection]
        if dry:
            command += ["-p", "tests.stand_in.rehearsal", "-k", TESTS[part].dry_sample]
        else:
            command += ["-n", str(workers), "--dist", "worksteal"]
        status = subprocess.call(command)
        texts = {0: "rehearsed" if dry else "passed", 124: "ran out of time"}
        yield Outcome(part, texts.get(status, f"failed with exit status {status}"), status != 0)


def run_benchmarks(parts: list[str], deadline: float, dry: bool, file: Path) -> Iterator[Outcome]:
    results, failures = Results(file, torch.cuda.get_device_name()), []
    for name in contenders.PEERS:
        reason = contenders.obstacle(name)
        results.note(name, reason)
        if reason:
            yield Outcome(f"the peer {name}", f"not run: {reason}")

    def save(job: Job, row: gpu.Row) -> None:
        results.add(*row)
        print(f"{job.name}: {row.label} {row.figures['microseconds']}", flush=True)
        for name, reason in row.figures["failed"].items():
            # A peer's failure is a result. Ours is a fault.
            failures.append(Outcome(f"{name} at {row.label}", reason, name not in contenders.PEERS))

    jobs = [job for part in parts for job in gpu.jobs(part, small=dry)]
    scheduler = Scheduler(_cores(), _free_gigabytes(), save)
    for job, problem in scheduler.run(jobs, deadline - time.monotonic()):
        results.note(job.name, problem)
        yield Outcome(job.name, problem or "done", bool(problem))
    yield from failures
    print(as_markdown(results.contents))


def run_command(parts: list[str], arguments: argparse.Namespace) -> Iterator[Outcome]:
    deadline, possible = time.monotonic() + arguments.seconds, []
    for part in parts:
        if reason := obstacle(part):
            yield Outcome(part, f"not run: {reason}")
        else:
            possible.append(part)
    yield from run_tests([part for part in possible if part in TESTS], deadline, arguments.dry_run)
    if benchmarks := [part for part in possible if part not in TESTS]:
        yield from run_benchmarks(benchmarks, deadline, arguments.dry_run, arguments.out)


def main(words: list[str] | None = None) -> None:
    every_part = [part for parts in COMMANDS.values() for part in parts]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"1, 2, 3 or {', '.join(every_part)}; default: all"
    )
    parser.add_argument("--out", type=Path, default=Path("out/benchmark.json"))
    parser.add_argument("--seconds", type=float, default=560, help="for each command")
    parser.add_argument(
        "--dry-run", action="store_true", help="small sizes, for the stand-in driver"
    )
    arguments = parser.parse_args(words)
    wanted = {part for name in arguments.parts or COMMANDS for part in COMMANDS.get(name, [name])}
    if unknown := wanted - set(every_part):
        parser.error(f"there is no part {unknown.pop()!r}")
    if not torch.cuda.is_available():
        parser.error("no GPU was found; `make gpu-check-dry` needs only a CUDA 13 build of torch")

    outcomes = []
    for parts in COMMANDS.values():
        outcomes += run_command([part for part in parts if part in wanted], arguments)
    print(f"\nOn {torch.cuda.get_device_name()}:")
    for outcome in dict.fromkeys(outcomes):  # Each command names the missing peers.
        print(f"{'FAILED' if outcome.failed else '':7}{outcome.subject}: {outcome.text}")
    sys.exit(any(outcome.failed for outcome in outcomes))


if __name__ == "__main__":
    main()
