"""Warnings that point at the user's line, however deep in the package they arise."""

import contextlib
import sys
import traceback
import warnings
from pathlib import Path

_PACKAGE = Path(__file__).parent


def warn(message: str) -> None:
    """Issue a `UserWarning` from the first caller outside this package."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        filename = frame.f_code.co_filename
        if filename != contextlib.__file__ and not Path(filename).is_relative_to(_PACKAGE):
            break
        level += 1
    warnings.warn(message, stacklevel=level)
