"""Time contenders in turns, and print a table."""

import importlib.util
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Contender = TypeVar("Contender")
_PACKAGES = {"llama.cpp": "llama_cpp", "ONNX Runtime": "onnxruntime", "torchao": "torchao"}


def make_wanted(makers: Mapping[str, Callable[[], Contender]], only: str) -> dict[str, Contender]:
    """fp32, and those that match `only` and whose package is installed."""
    made = {}
    for name, make in makers.items():
        needed = [package for peer, package in _PACKAGES.items() if name.startswith(peer)]
        is_wanted = name == "fp32" or re.search(only, name)
        if is_wanted and all(map(importlib.util.find_spec, needed)):
            made[name] = make()
    return made


def median_seconds(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Contenders take turns, in a new order each round. A first round warms them up."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name in random.sample(list(runs), len(runs)):
            start = time.perf_counter()
            runs[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def print_table(title: str, rows: Mapping[str, Mapping[str, str]]) -> None:
    headings = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(headings)} |\n| --- |{' --: |' * len(headings)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells.values())} |", flush=True)
