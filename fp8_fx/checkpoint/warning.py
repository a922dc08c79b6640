"""Warnings that point at the user's line, through whichever entry a load or a save came."""

import contextlib
import sys
import traceback
import warnings
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def warn(message: str) -> None:
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if file != contextlib.__file__ and not Path(file).is_relative_to(_PACKAGE):
            break
        level += 1
    warnings.warn(message, stacklevel=level)
