import os
import re

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
# Triton reads this on import, so a process has either its interpreter or its compiler.
INTERPRETED = os.environ.setdefault("TRITON_INTERPRET", "0" if HAS_GPU else "1") == "1"
if INTERPRETED:
    from tests import interpreter

    interpreter.correct()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail each test that is skipped")
    parser.addoption(
        "--skip-missing-packages",
        action="store_true",
        help="skip each file that imports a package that is not installed",
    )


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    pattern = r"No module named '(?!fp8_fx|tests|benchmarks)\w+'"
    missing = re.search(pattern, report.longreprtext)
    if missing and collector.config.getoption("--skip-missing-packages"):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, missing[0])
    return report


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("ptx") and INTERPRETED:
            item.add_marker(pytest.mark.skip(reason="needs Triton's compiler: make test-ptx"))
        if "DEVICE" in vars(item.module):  # Such tests use a GPU if there is one.
            item.add_marker(pytest.mark.gpu)
        quick = item.get_closest_marker("quick_cases")
        if quick and not re.fullmatch(quick.args[0], item.callspec.id):
            item.add_marker(pytest.mark.thorough)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _gpu_memory_returned():
    yield
    if torch.cuda.is_initialized():  # Other test processes share the card.
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fresh_compiler(request, monkeypatch, tmp_path, tmp_path_factory):
    torch.compiler.reset()
    # Tests share the CPU's builds, which take seconds, and not their tuning results.
    monkeypatch.setenv("FP8_FX_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / "fp8_fx"))
    monkeypatch.setattr("fp8_fx.tuning.store.cache_folder", lambda: tmp_path / "tunings")
    if not request.node.get_closest_marker("inductor"):  # It takes seconds a graph.
        monkeypatch.setattr("fp8_fx.compat.inductor.lower", lambda module, *_: module.forward)
