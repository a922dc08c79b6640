import warnings

import pytest


@pytest.fixture(autouse=True)
def _no_unexpected_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(Readers other than )?fp8_fx")
        yield
