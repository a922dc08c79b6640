"""The folder of what is costly to make again: the CPU's builds, and tuning results."""

import os
import uuid
from pathlib import Path


def cache_folder() -> Path:
    """Absolute, because the loader looks for a library with a bare name in other folders."""
    return Path(os.environ.get("FP8_FX_CACHE_DIR") or "~/.cache/fp8_fx").expanduser().absolute()


def store_file(file: Path, contents: bytes) -> bool:
    """Whole or not at all, whatever other processes do. A read-only cache only costs time."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(contents)
        draft.replace(file)
    except OSError:
        return False
    return True
