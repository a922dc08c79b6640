"""The files of a checkpoint: finding, reading and replacing them."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy
import safetensors
import torch
from torch import Tensor

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32,
    "U64": torch.uint64, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32,
    "I64": torch.int64, "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32,
    "F64": torch.float64, "C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
}  # fmt: skip


class Entry(NamedTuple):
    """A tensor that has not been read yet."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    def __str__(self) -> str:
        return f"{self.name!r} ({str(self.dtype).removeprefix('torch.')} {list(self.shape)})"


def read_json(file: Path) -> dict[str, Any]:
    """The object in a file. A file that does not exist counts as empty."""
    try:
        value = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{file} must hold a JSON object.")
    return value


def write_json(file: Path, value: dict[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


@contextlib.contextmanager
def open_checkpoint(path: Path) -> Iterator[tuple[dict[str, Entry], dict[str, str]]]:
    """The tensors and the metadata of a safetensors file, an index, or a folder with either.

    The files stay open, so that a save to the same path cannot swap them halfway.
    """
    path = _main_file(path) if path.is_dir() else path
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    with contextlib.ExitStack() as streams:
        for file in shards_in(path) if path.suffix == ".json" else [path]:
            stream = streams.enter_context(file.open("rb"))
            header, start = _header(file, stream)
            metadata |= header.pop("__metadata__", None) or {}
            for name, fields in header.items():
                if name in entries:
                    raise ValueError(f"{name!r} is in two shards of {path}.")
                if fields["dtype"] not in _DTYPES:
                    raise ValueError(f"{name!r} has the unsupported dtype {fields['dtype']}.")
                dtype, shape = _DTYPES[fields["dtype"]], tuple(fields["shape"])
                offset = start + fields["data_offsets"][0]
                read = functools.partial(_map, stream, offset, dtype, shape)
                entries[name] = Entry(name, dtype, shape, read)
        yield entries, metadata


def shards_in(index: Path) -> list[Path]:
    names = sorted(set(read_json(index).get("weight_map", {}).values()))
    if not names or any(Path(name).name != name for name in names):
        raise ValueError(f"The 'weight_map' of {index} must name files in the same folder.")
    return [index.parent / name for name in names]


def _main_file(folder: Path) -> Path:
    for pattern in (WEIGHTS, INDEX, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise ValueError(f"{folder} holds {[each.name for each in found]}. Name one of them.")
        if found:
            return found[0]
    raise FileNotFoundError(f"{folder} holds no safetensors file. Pickled weights are never read.")


def _header(file: Path, stream: BinaryIO) -> tuple[dict[str, Any], int]:
    """A file's table of contents, and where its data starts."""
    try:  # Opening checks that the tensors fill the file exactly.
        with safetensors.safe_open(file, "numpy"):
            size = int.from_bytes(stream.read(8), "little")
            return json.loads(stream.read(size)), 8 + size
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is truncated, or is no safetensors file: {error}.") from None


def _map(stream: BinaryIO, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Only the pages that get used are read, and they leave memory with the tensor.

    safetensors maps a file as a whole, which keeps all that was read resident until it closes.
    """
    size = torch.Size(shape).numel() * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    pages = numpy.memmap(stream, numpy.uint8, "c", offset, (size,))
    aligned = pages.copy() if offset % dtype.itemsize else pages
    return torch.from_numpy(aligned).view(dtype).view(shape)


@contextlib.contextmanager
def replacing(folder: Path, first: str) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all are on disk, `first` first."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fp8_fx-", dir=folder) as scratch:
        yield Path(scratch)
        files = sorted(Path(scratch).iterdir(), key=lambda file: file.name != first)
        for file in files:
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        for file in files:
            file.replace(folder / file.name)
