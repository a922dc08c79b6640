"""Tuning results on disk. Each has its own file, so processes cannot undo each other's work."""

import contextlib
import functools
import hashlib
import os
import uuid
from pathlib import Path


@functools.cache
def source_hash() -> str:
    """Changes with any of the package's code, and so retires what other code has cached."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def digest(key: object) -> str:
    return hashlib.sha256(repr((key, source_hash())).encode()).hexdigest()


def _path(key: object) -> Path:
    return Path(os.environ.get("FP8_FX_CACHE_DIR") or "~/.cache/fp8_fx").expanduser() / digest(key)


def load(key: object) -> str | None:
    with contextlib.suppress(OSError):
        return _path(key).read_text("utf-8", errors="replace")
    return None


def save(key: object, choice: str) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):  # A read-only cache only costs another tuning.
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(choice, "utf-8")
        draft.replace(path)
