"""`make gpu-check`, as far as it goes without a card. CI runs `make gpu-check-dry` too."""

import contextlib
import gc
import importlib.util
import json

import pytest
import torch
from torch import nn

from benchmarks import cells, gpu, gpu_check
from fp8_fx.kernels.triton import linear
from tests.stand_in.helpers import CUDA

PARTS = [part for parts in gpu_check.COMMANDS.values() for part in parts]
CUDA_ITSELF = 1  # gigabyte


def test_a_part_saves_its_row_and_names_a_missing_peer(driver, tmp_path, monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *package: None if name == "torchao" else find_spec(name, *package),
    )
    with pytest.raises(SystemExit, match="False"):
        gpu_check.main(["layers", "--dry-run", "--out", str(tmp_path / "results.json")])
    results = json.loads((tmp_path / "results.json").read_bytes())
    (row,) = results["rows"]
    assert row["microseconds"].keys() == {"bf16", "scaled_mm", "fused", "auto"}
    assert results["notes"] == dict.fromkeys(["torchao", "merged"], "torchao is not installed")
    assert "no GPU" in results["card"] and "fp8_linear" in driver.names("replayed")
    assert "the peer torchao: not run" in capsys.readouterr().out


def test_a_contender_that_fails_is_named_and_the_others_are_timed():
    def broken():
        raise RuntimeError("it does not compile")

    layer, x = nn.Linear(8, 8, device=CUDA), torch.ones(1, 8, device=CUDA)
    runs = {"bf16": lambda: layer(x), "torchao": broken, "auto": lambda: layer(x)}
    cell = cells.Cell({}, 1, runs, cells.Work(64, 128))
    assert cells.warm_up(cell)["failed"] == {"torchao": "RuntimeError: it does not compile"}
    assert cells.median_microseconds(cell).keys() == {"bf16", "auto"}


class Unscheduled:
    """The channel of a job that has the card to itself. It holds the job to its word on memory."""

    alone = contextlib.nullcontext

    def __init__(self, job):
        self.rows, self.gigabytes = [], job.gigabytes
        torch.cuda.reset_peak_memory_stats()

    def keep_only(self, gigabytes):
        self.check_memory()
        self.gigabytes = gigabytes
        torch.cuda.reset_peak_memory_stats()

    def report(self, row):
        self.check_memory()
        self.rows.append(row)

    def check_memory(self):
        assert torch.cuda.max_memory_reserved() / 1e9 + CUDA_ITSELF <= self.gigabytes <= 45


@pytest.mark.slow
@pytest.mark.parametrize("part", [part for part in PARTS if part not in gpu_check.TESTS])
def test_jobs_fit_their_memory_at_full_size(part, monkeypatch):
    """Nothing is compiled, which would take hours. That changes temporaries, but no weight."""
    for kernel in (linear.fp8_linear, linear.fp8_quantize, linear.fp8_dequantize):
        monkeypatch.setattr(kernel, "run", lambda *_, **__: None)
    monkeypatch.setattr("benchmarks.hosts.NEW_TOKENS", 2)
    monkeypatch.setattr(cells, "ROUNDS", 1)
    for job in gpu.jobs(part, small=False):
        gc.collect()
        torch.cuda.empty_cache()
        with torch.compiler.set_stance("force_eager"):
            job.work(channel := Unscheduled(job))
        assert channel.rows and not any(row.figures["failed"] for row in channel.rows)
