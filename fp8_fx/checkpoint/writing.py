"""Put files on disk, so that a failure at any moment leaves the folder readable."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import safetensors.torch
from torch import Tensor

from fp8_fx.checkpoint import files

_SCRATCH = ".fp8_fx-"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}(-\d+)?\.safetensors")


def parse_size(size: int | str) -> int:
    """Bytes, from a number of them or from a text such as "5GB" or "500 MiB"."""
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not match or not float(match[1]):
        raise ValueError(f"max_shard_size must be a size such as '5GB', not {size!r}.")
    power = " KMGT".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An empty hidden folder. Saves to one folder take turns, so any other is a killed save's."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch, lock = folder / f"{_SCRATCH}saving", folder / ".fp8_fx.lock"
    with filelock.FileLock(lock):
        try:
            for abandoned in folder.glob(f"{_SCRATCH}*"):
                shutil.rmtree(abandoned)
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with contextlib.suppress(OSError):  # Windows cannot remove an open file.
                lock.unlink()


def move_in(scratch: Path, first: Sequence[str] = ()) -> None:
    """Move all files into the folder above once they are on disk, starting with `first`."""
    names = [each.relative_to(scratch) for each in scratch.rglob("*") if each.is_file()]
    for name in names:
        with (scratch / name).open("rb+") as stream:
            os.fsync(stream.fileno())
    for name in dict.fromkeys([*map(Path, first), *names]):
        (scratch.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).replace(scratch.parent / name)


def weight_files(folder: Path) -> set[Path]:
    """All that could tell a reader of this folder's present weights."""
    index, listed = folder / files.INDEX, list[Path]()
    with contextlib.suppress(ValueError):  # No index, or one that no reader could follow.
        listed = [each for each in files.shards_in(index) if each.suffix == ".safetensors"]
    shards = [each for each in folder.iterdir() if _SHARD.fullmatch(each.name)]
    return {folder / files.WEIGHTS, folder / files.MODELOPT_CONFIG, index, *listed, *shards}


class Shards:
    """Takes tensors one by one, and writes them out whenever they would exceed `limit` bytes."""

    def __init__(self, scratch: Path, limit: float) -> None:
        self.scratch, self.limit, self.total = scratch, limit, 0
        self._written: list[list[str]] = []
        self._pending: dict[str, Tensor] = {}
        self._size = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if self._pending and self._size + tensor.nbytes > self.limit:
            self._flush({})
        self._pending[name] = tensor.detach()
        self._size += tensor.nbytes

    def finish(self, single: str, metadata: dict[str, str]) -> list[str]:
        """Return the files' names. Moved in that order, the last one swaps in all the weights."""
        self._flush(metadata)
        count = len(self._written)
        if count == 1:
            (self.scratch / "0").rename(self.scratch / single)
            return [single]
        # Under the old shards' names, the folder would for a moment hold a mix of two models.
        stems = [f"model-{number + 1:05}-of-{count:05}" for number in range(count)]
        names, attempt = [f"{stem}.safetensors" for stem in stems], 1
        while any((self.scratch.parent / name).exists() for name in names):
            attempt += 1
            names = [f"{stem}-{attempt}.safetensors" for stem in stems]
        weight_map: dict[str, str] = {}
        for number, (name, tensors) in enumerate(zip(names, self._written, strict=True)):
            (self.scratch / str(number)).rename(self.scratch / name)
            weight_map |= dict.fromkeys(tensors, name)
        index = {"metadata": {"total_size": self.total}, "weight_map": weight_map}
        files.write_json(self.scratch / files.INDEX, index)
        return [*names, files.INDEX]

    def _flush(self, metadata: dict[str, str]) -> None:
        file = self.scratch / str(len(self._written))
        file.touch()
        mode = file.stat().st_mode  # safetensors would let only the owner read it.
        safetensors.torch.save_file(_separate(self._pending), file, {"format": "pt", **metadata})
        file.chmod(mode)
        self._written.append(list(self._pending))
        self.total += self._size
        self._pending, self._size = {}, 0


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that overlap, as an input scale of many experts does."""
    separate, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        separate[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    return separate
