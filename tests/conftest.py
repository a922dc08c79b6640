import os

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


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("ptx") and INTERPRETED:
            item.add_marker(pytest.mark.skip(reason="needs Triton's compiler: make test-ptx"))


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
