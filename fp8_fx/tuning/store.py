"""Share tuning results: with later runs on disk, a file for each, and with the ranks of a job."""

import contextlib
import hashlib

import torch.distributed as dist

from fp8_fx.compat.inductor import source_hash
from fp8_fx.kernels.cache import cache_folder, store_file


def digest(key: object) -> str:
    return hashlib.sha256(repr((key, source_hash())).encode()).hexdigest()


def load(key: object) -> str | None:
    with contextlib.suppress(OSError):
        return (cache_folder() / digest(key)).read_text("utf-8", errors="replace")
    return None


def save(key: object, choice: str) -> None:
    store_file(cache_folder() / digest(key), choice.encode())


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
