"""A pytest plugin that runs the GPU's own tests on the stand-in, to find their crashes.

Values mean nothing there, so neither a pass nor a failed assertion does. Both count as skips.
"""

import traceback

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        yield
    except AssertionError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals["__name__"].startswith(("tests.", "torch.testing.")):
            raise  # It is no test's comparison.
    pytest.skip("ran on the stand-in driver, which cannot judge values")
