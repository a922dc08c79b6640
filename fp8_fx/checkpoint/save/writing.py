"""Put files on disk, so that a failure at any moment leaves the folder readable."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import safetensors.torch
import torch
from torch import Tensor

from fp8_fx.checkpoint import files


def parse_size(size: int | str) -> int:
    """Bytes, from a number of them or from a text such as "5GB" or "500 MiB"."""
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    if not match or float(match[1]) == 0:
        raise ValueError(f"max_shard_size must be a size such as '5GB', not {size!r}.")
    number, prefix, binary_mark = match.groups()
    power = "KMGT".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary_mark else 1000) ** power)


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An empty hidden folder. Saves take turns, so one that exists already is a killed save's."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch, lock = folder / ".fp8_fx-saving", folder / ".fp8_fx.lock"
    with filelock.FileLock(lock):
        try:
            if scratch.exists():
                shutil.rmtree(scratch)
            scratch.mkdir()
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with contextlib.suppress(OSError):  # Windows cannot remove an open file.
                lock.unlink()


def flush(scratch: Path) -> None:
    """Call it before `move_in`, or a power cut could leave empty files under the new names."""
    for file in filter(Path.is_file, scratch.rglob("*")):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def move_in(scratch: Path, names: Sequence[str]) -> None:
    """Move files into the folder above, in this order."""
    for name in names:
        (scratch.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).replace(scratch.parent / name)


class Shards:
    """Takes tensors one by one, and writes them out whenever they would exceed `limit` bytes."""

    def __init__(self, scratch: Path, limit: float) -> None:
        self.scratch, self.limit, self.total = scratch, limit, 0
        self._written: list[list[str]] = []
        self._ids: list[str] = []
        self._pending: dict[str, Tensor] = {}
        self._size = 0

    def add(self, name: str, tensor: Tensor) -> None:
        if self._pending and self._size + tensor.nbytes > self.limit:
            self._flush(self._label())
        self._pending[name] = tensor.detach()
        self._size += tensor.nbytes

    def finish(self, single: str, metadata: dict[str, str]) -> list[str]:
        """Return the files' names. Moved in that order, the last one swaps in all the weights."""
        if self._written:
            metadata = metadata | self._label()
            metadata[files.ALL_SHARD_IDS] = " ".join(self._ids)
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

    def _label(self) -> dict[str, str]:
        """The metadata that tells the pending shard from any other save's of the same name."""
        digest, self._pending = hashlib.sha256(), _separate(self._pending)
        for name, tensor in self._pending.items():
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        self._ids.append(digest.hexdigest()[:16])
        return {files.SHARD_ID: self._ids[-1]}

    def _flush(self, metadata: dict[str, str]) -> None:
        file = self.scratch / str(len(self._written))
        file.touch()
        mode = file.stat().st_mode  # safetensors would let only the owner read it.
        safetensors.torch.save_file(_separate(self._pending), file, {"format": "pt", **metadata})
        _sort_metadata(file)
        file.chmod(mode)
        self._written.append(list(self._pending))
        self.total += self._size
        self._pending, self._size = {}, 0


def _sort_metadata(file: Path) -> None:
    """safetensors writes it in a random order, so equal models would get different bytes."""
    with file.open("rb+") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= size
        stream.seek(8)
        stream.write(text.ljust(size))


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that overlap, as an input scale of many experts does."""
    separate, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        separate[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    return separate
