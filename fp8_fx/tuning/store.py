"""Share tuning results: with later runs on disk, a file for each, and with the ranks of a job."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

import torch.distributed as dist

from fp8_fx.compat.inductor import source_hash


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


def agree(key: str, proposal: str) -> str:
    """The first proposal that any rank made for `key`, so that replicated layers give equal bits.

    This goes through the job's store, and waits for no one. A collective would hang wherever
    ranks run different layers.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return proposal
    assert dist.group.WORLD is not None
    store = dist.group.WORLD.get_group_store()
    return store.compare_set(f"fp8_fx/{key}", "", proposal).decode()
