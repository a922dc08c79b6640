"""Warnings and errors of a command, each as one line."""

import contextlib
import sys
import warnings
from collections.abc import Iterator

from safetensors import SafetensorError


@contextlib.contextmanager
def as_lines() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(line(message), file=sys.stderr)  # type: ignore[assignment, misc]
        try:
            yield
        except (ValueError, OSError, ImportError, MemoryError, SafetensorError) as error:
            sys.exit(line(str(error) or type(error).__name__))
        except KeyboardInterrupt:
            print(line("interrupted"), file=sys.stderr)
            sys.exit(130)


def line(message: object) -> str:
    return "fp8-fx: " + " ".join(str(message).split())
