"""The files of a checkpoint: finding and reading them."""

import contextlib
import functools
import json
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
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
# In the metadata of our shards: a digest of its tensors, and in the last one those of all.
SHARD_ID, ALL_SHARD_IDS = "fp8_fx_shard", "fp8_fx_shards"
MAX_JSON_BYTES, MAX_JSON_DEPTH = 64 * 2**20, 32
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

    def empty(self) -> Tensor:
        """A stand-in on the meta device."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def then(self, function: Callable[[Tensor], Tensor]) -> "Entry":
        """The entry that holds what `function` makes of this one."""
        result = function(self.empty())
        return Entry(self.name, result.dtype, tuple(result.shape), lambda: function(self.read()))


def read_json(file: Path) -> dict[str, Any]:
    """The object in a file. A file that does not exist counts as empty."""
    if not file.exists():
        return {}
    with file.open("rb") as stream:
        return parse_json(stream.read(MAX_JSON_BYTES + 1), str(file))


def parse_json(text: str | bytes, origin: str) -> dict[str, Any]:
    """`origin` names the text in errors."""
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"{origin} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
    too_deep = f"is nested deeper than the limit of {MAX_JSON_DEPTH} levels."
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{origin} is not valid JSON: {error}.") from None
    except RecursionError:
        raise ValueError(f"{origin} {too_deep}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{origin} must hold a JSON object.")
    for key, item in value.items():
        if _nests(item, MAX_JSON_DEPTH):
            raise ValueError(f"{key!r} in {origin} {too_deep}")
    return value


def _nests(value: object, levels: int) -> bool:
    """Whether `value` has so many levels of objects and lists."""
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return levels == 1 or any(_nests(item, levels - 1) for item in inner)


def write_json(file: Path, value: dict[str, Any]) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")


@contextlib.contextmanager
def open_checkpoint(
    path: Path, variant: str | None = None
) -> Iterator[tuple[dict[str, Entry], dict[str, str]]]:
    """The tensors and the metadata of a safetensors file, an index, or a folder with either.

    The files stay open, so that a save to the same path cannot swap them halfway.
    """
    path = _main_file(path, variant) if path.is_dir() else path
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    shard_ids: dict[str, str | None] = {}
    with contextlib.ExitStack() as streams:
        for file in shards_in(path) if path.suffix == ".json" else [path]:
            stream = streams.enter_context(file.open("rb"))
            header, start = _header(file, stream)
            own_metadata = header.pop("__metadata__", None) or {}
            metadata |= own_metadata
            shard_ids[file.name] = own_metadata.get(SHARD_ID)
            for name, fields in header.items():
                if name in entries:
                    raise ValueError(f"{name!r} is in two shards of {path}.")
                if fields["dtype"] not in _DTYPES:
                    raise ValueError(f"{name!r} has the unsupported dtype {fields['dtype']}.")
                dtype, shape = _DTYPES[fields["dtype"]], tuple(fields["shape"])
                offset = start + fields["data_offsets"][0]
                read = functools.partial(_map, stream, offset, dtype, shape)
                entries[name] = Entry(name, dtype, shape, read)
        if path.suffix == ".json":
            _check_shards(path, shard_ids, set(metadata.get(ALL_SHARD_IDS, "").split()))
        yield entries, metadata


def _check_shards(index: Path, ids: dict[str, str | None], expected: set[str]) -> None:
    """A shard that was added to the index has no id, and neither has another producer's."""
    if set(filter(None, ids.values())) != expected:
        strangers = [name for name, shard_id in ids.items() if shard_id not in expected]
        which = f" Look at {', '.join(strangers)}." if 0 < len(strangers) < len(ids) else ""
        raise ValueError(
            f"The shards of {index} are not those of one save.{which} "
            "Copy all of one save's files, or save the model again."
        )


def shards_in(index: Path) -> list[Path]:
    listed = read_json(index).get("weight_map")
    names = listed.values() if isinstance(listed, dict) else ()
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ValueError(f"The 'weight_map' of {index} must name files in the same folder.")
    return [index.parent / name for name in sorted(set(names))]


def main_names(variant: str | None = None) -> list[str]:
    """What the weights or their index may be called, in the order of preference."""
    tag = f".{variant}" if variant else ""
    names = []
    for stem in (Path(WEIGHTS).stem, Path(DIFFUSERS_WEIGHTS).stem):
        names += [f"{stem}{tag}.safetensors", f"{stem}.safetensors.index{tag}.json"]
    return names


def _main_file(folder: Path, variant: str | None) -> Path:
    others = () if variant else ("*.safetensors.index.json", "*.safetensors")
    for pattern in (*main_names(variant), *others):
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise ValueError(f"{folder} holds {[file.name for file in found]}. Name one of them.")
        if found:
            return found[0]
    wanted = f"safetensors file of the variant {variant!r}" if variant else "safetensors file"
    raise FileNotFoundError(f"{folder} holds no {wanted}. Pickled weights are never read.")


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
