import os

import pytest
import torch

from fp8_fx import ops
from tests.stand_in import build
from tests.stand_in.log import Log


def pytest_runtest_setup():
    if "STAND_IN_DRIVER" not in os.environ:
        pytest.skip(build.obstacle() or "needs the stand-in driver: make test-stand-in")


@pytest.fixture(autouse=True)
def driver(tmp_path, monkeypatch):
    """The log of this test, and of any process that it starts. A fault in it fails the test."""
    log = Log(tmp_path / "driver.log")
    monkeypatch.setenv("STAND_IN_LOG", str(log.file))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    ops.choices.clear()
    with torch.no_grad():
        yield log
    assert not log.faults()
