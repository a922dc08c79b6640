"""Every private API that the package uses: of PyTorch, of Triton and of the host libraries.

When a new release breaks something, start with tests/test_compat.py.
"""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def relying_on_torch(to: str) -> Iterator[None]:
    """Turn the failure of a private API into an error that names the version of torch."""
    try:
        yield
    except (AttributeError, ImportError, LookupError) as error:
        raise RuntimeError(
            f"fp8_fx cannot {to} on torch {torch.__version__}, whose internals have changed. "
            "Upgrade fp8_fx, or use a torch version that its README lists."
        ) from error
