"""What keeps `make gpu-check` from wasting a card. These need no driver."""

import contextlib
import functools
import json
from pathlib import Path

import pytest

from benchmarks import gpu_check, scheduler, table
from benchmarks.results import Results
from benchmarks.scheduler import Job, Scheduler
from tests.helpers import python
from tests.scheduled import crash, hang_alone, report, shrink_and_wait, sleep, watch


def run(jobs, cores=2, gigabytes=48, seconds=60):
    """How each job ended, and all results and endings in their order."""
    events = []
    runner = Scheduler(cores, gigabytes, lambda job, result: events.append(result))
    endings = {}
    for job, problem in runner.run(jobs, seconds):
        endings[job.name] = problem
        events.append(f"{job.name} ended")
    assert not runner.running
    return endings, events


def test_a_job_that_crashes_or_does_not_fit_stops_no_other():
    endings, events = run([Job("crash", 1, crash), Job("huge", 49, report), Job("good", 1, report)])
    assert endings == {
        "crash": "failed with exit status -9",
        "huge": "needs 49 GB, and 48 GB are free",
        "good": None,
    }
    assert "row before the crash" in events and "row" in events


def test_jobs_that_do_not_fit_together_take_turns():
    _, events = run([Job("first", 30, report), Job("second", 30, report)])
    assert events == ["row", "first ended", "row", "second ended"]


def test_a_job_that_shrinks_makes_room():
    jobs = [Job("first", 30, shrink_and_wait), Job("second", 30, report)]
    with contextlib.closing(Scheduler(2, 48, lambda *_: None).run(jobs, 60)) as endings:
        assert next(endings) == (jobs[1], None)


def test_a_row_waits_for_no_other_job_and_those_are_paused_meanwhile(tmp_path):
    file = tmp_path / "pid"
    jobs = [
        Job("slow", 1, functools.partial(sleep, file)),
        Job("quick", 1, functools.partial(watch, file)),
    ]
    results = []
    endings = Scheduler(2, 48, lambda job, result: results.append(result)).run(jobs, 60)
    assert next(endings) == (jobs[1], None)
    assert results == [{"paused": True, "resumed": True}]
    endings.close()
    assert not Path(f"/proc/{file.read_text()}").exists()


def test_a_timing_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(scheduler, "LONGEST_PAUSE_SECONDS", 0.5)
    endings, _ = run([Job("hung", 1, hang_alone), Job("good", 1, report)], cores=1)
    assert endings == {"hung": "did not finish a timing", "good": None}


def test_the_deadline_names_all_that_is_unfinished(tmp_path):
    slow = Job("slow", 1, functools.partial(sleep, tmp_path / "pid"))
    endings, _ = run([slow, Job("waiting", 1, report)], cores=1, seconds=0.5)
    assert endings == dict.fromkeys(["slow", "waiting"], "ran out of time")


def test_results_are_saved_at_once_and_another_cards_are_kept(tmp_path):
    file, label = tmp_path / "results.json", {"model": "Llama"}
    Results(file, "A").add(label, {"microseconds": {"bf16": 2000}, "failed": {"auto": "no"}})
    results = Results(file, "A")
    results.add(label, {"microseconds": {"auto": 1000}, "failed": {}})
    results.note("torchao", "torchao is not installed")
    text = table.as_markdown(saved := json.loads(file.read_bytes()))
    assert "| Llama | 2.00 | 1.00 |" in text and "No figures for torchao" in text
    assert not Results(file, "B").contents["rows"]
    assert saved in [json.loads(kept.read_bytes()) for kept in tmp_path.iterdir()]


def test_a_part_that_fails_or_cannot_run_stops_no_other(monkeypatch, capsys):
    statuses = iter([1, 124])
    monkeypatch.setattr(gpu_check.subprocess, "call", lambda command: next(statuses))
    monkeypatch.setattr(gpu_check.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu_check.torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(gpu_check, "_free_gigabytes", lambda: 48)
    monkeypatch.setitem(gpu_check._NEEDS, "flux", ["absent"])
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main(["kernels", "backend", "flux"])
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "FAILED kernels: failed with exit status 1",
        "FAILED backend: ran out of time",
        "       flux: not run: absent is not installed",
    ]


@pytest.mark.slow
def test_the_parts_select_each_gpu_test_once():
    def selected(*selection):
        listing = python("-m", "pytest", "--collect-only", "-q", *selection)
        return [line for line in listing.splitlines() if "::" in line]

    by_part = [test for part in gpu_check.TESTS.values() for test in selected(*part.selection)]
    assert sorted(by_part) == sorted(selected("-m", "gpu"))
    assert any("test_one_launch_with_the_bias" in test for test in by_part)
