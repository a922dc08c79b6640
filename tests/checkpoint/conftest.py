import warnings

import pytest


@pytest.fixture(autouse=True)
def _no_unexpected_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(Readers other than )?fp8_fx")
        # tests/readers checks these, which most schemes get on a tiny model or on experts.
        warnings.filterwarnings("ignore", "fp8_fx tells (vLLM|transformers .* fail on these)")
        yield
