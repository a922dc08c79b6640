"""Put a finished save in the place of a folder's checkpoint, and lose no other file.

A file provably belongs to that checkpoint if it is its weights, a shard in its index, one of its
configs, or a file that its config lists with the same digest. Only those are removed.
"""

import contextlib
import filecmp
import hashlib
import itertools
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fp8_fx.checkpoint import config_id, files, hub
from fp8_fx.checkpoint.json_fields import typed
from fp8_fx.checkpoint.quant_config import OURS
from fp8_fx.checkpoint.save import writing
from fp8_fx.checkpoint.save.configs import QUANTIZATION_KEYS, without_quantization
from fp8_fx.model.catalog import listed
from fp8_fx.warning import warn

_BACKUP = "fp8_fx-replaced"
_OLD_CONFIG, _INTERIM_CONFIG = ".old-config", ".interim-config"  # in the scratch folder
_CONFIGS = (files.CONFIG, files.GENERATION_CONFIG)
# Each tells some reader which weights a folder has, or what they mean.
_POINTERS = (files.WEIGHTS, files.INDEX, files.MODELOPT_CONFIG)


class Existing:
    """What a folder holds before a save. Files go by their relative names."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = {}
        self.companions: dict[str, str] = {}  # digests of what an earlier save wrote
        self.weights = {file.name for file in weight_files(folder)}
        if self.weights and (folder / files.MODELOPT_CONFIG).exists():
            self.weights.add(files.MODELOPT_CONFIG)
        with contextlib.suppress(ValueError):  # A config that cannot be read proves nothing.
            self._read_config()

    def _read_config(self) -> None:
        config = files.read_json(self.folder / files.CONFIG)
        section = config_id.own_section(config)
        self.config = config
        for name, digest in typed(section, "files", dict, str).items():
            file = self.folder / name
            is_inside = file.parent.resolve().is_relative_to(self.folder.resolve())
            if is_inside and file.is_file() and _digest(file) == digest:
                self.companions[name] = digest
        if config_id.is_interrupted(config):
            for name in typed(section, "weights", list, str):
                if name in _POINTERS or (Path(name).name == name and name.endswith(".safetensors")):
                    self.weights.add(name)

    def own_tokenizer_files(self) -> list[str]:
        """Those that a tokenizer or a processor would read, and that no save of ours wrote."""
        names = (_name(file, self.folder) for file in hub.tokenizer_files_in(self.folder))
        return [name for name in names if name not in self.companions]

    def is_unquantized(self) -> bool:
        if not self.weights or any(key in self.config for key in QUANTIZATION_KEYS):
            return False
        with contextlib.suppress(ValueError, OSError), files.open_checkpoint(self.folder) as opened:
            entries, _ = opened
            return not any(entry.dtype.itemsize == 1 and entry.shape for entry in entries.values())
        return False

    def owns(self, name: str) -> bool:
        if name in _CONFIGS:
            return bool(self.weights)
        return name in self.weights or name in self.companions


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint that readers take: the single file, or else the index and its shards."""
    if (folder / files.WEIGHTS).is_file():
        return [folder / files.WEIGHTS]
    try:
        shards = files.shards_in(folder / files.INDEX)
    except ValueError:  # No index, or one that no reader could follow.
        return []
    return [folder / files.INDEX, *(shard for shard in shards if shard.suffix == ".safetensors")]


def replace(old: Existing, scratch: Path, weights: Sequence[str]) -> None:
    """Move all of `scratch` into the folder. The last of `weights` switches to the new ones."""
    folder = old.folder
    incoming = sorted(_name(file, scratch) for file in scratch.rglob("*") if file.is_file())
    others = [name for name in incoming if name not in (*weights, files.CONFIG)]
    stale = {name for name in (*old.weights, *_POINTERS) if (folder / name).is_file()}
    if hub.tokenizer_files_in(scratch):  # A mix of two tokenizers' files would be neither.
        stale |= old.companions.keys()
        if strays := [name for name in old.own_tokenizer_files() if name not in incoming]:
            warn(
                f"fp8_fx keeps these files in {folder}, which it did not write: {listed(strays)}. "
                "Remove them if they belong to an earlier tokenizer, or the new one may read them."
            )
    stale -= set(incoming)
    changed = [name for name in incoming if not _is_unchanged(old, scratch, name)]
    displaced = [name for name in (*changed, *sorted(stale)) if (folder / name).is_file()]
    _back_up(folder, [name for name in displaced if not old.owns(name)])

    has_config = files.CONFIG in incoming
    if has_config:
        companions = _record_companions(old, scratch, others, stale)
        # If so, the old weights and the new each make a whole model with the files around them.
        is_same_model = set(changed) <= set(weights) and stale.isdisjoint(old.companions)
        _write_interim_config(old, scratch, weights, companions, is_same_model)
    writing.flush(scratch)
    try:
        if has_config:
            (scratch / _INTERIM_CONFIG).replace(folder / files.CONFIG)
        writing.move_in(scratch, weights)
    except BaseException:
        _undo(scratch, weights, has_config)
        raise
    # Readers prefer the single file to an index, so it must go before the shards of either.
    for name in sorted(stale, key=lambda name: name not in (files.WEIGHTS, files.INDEX)):
        (folder / name).unlink(missing_ok=True)
    writing.move_in(scratch, [*others, files.CONFIG] if has_config else others)


def _is_unchanged(old: Existing, scratch: Path, name: str) -> bool:
    """Whether replacing a file loses nothing of it."""
    if not (old.folder / name).is_file():
        return False
    if name == files.CONFIG:
        new = without_quantization(files.read_json(scratch / name))
        if old.weights:  # They take their quantization config with them.
            return without_quantization(old.config) == new
        # `config.save_pretrained` leaves out what only a model knows.
        filled_in = {key: new[key] for key in ("architectures", "dtype") if key in new}
        return bool(old.config) and old.config | filled_in == new
    is_weights = name in old.weights  # too large to compare
    return not is_weights and filecmp.cmp(old.folder / name, scratch / name, shallow=False)


def _back_up(folder: Path, names: Collection[str]) -> None:
    if not names:
        return
    numbered = (folder / f"{_BACKUP}-{number}" for number in itertools.count(1))
    backup = next(path for path in numbered if not path.exists())
    warn(
        "fp8_fx must replace these files, and cannot tell that they belong to a checkpoint in "
        f"{folder}: {listed(names)}. It keeps copies in {backup}."
    )
    for name in names:
        (backup / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / name, backup / name)


def _record_companions(
    old: Existing, scratch: Path, names: Collection[str], stale: Collection[str]
) -> dict[str, str]:
    """List in the new config the files that a later save may remove, and return them."""
    digests = {name: digest for name, digest in old.companions.items() if name not in stale}
    for name in names:
        # A file that was there already stays the user's, as when a model is saved over its source.
        is_users = name not in old.companions and _is_unchanged(old, scratch, name)
        if name not in _CONFIGS and not is_users:
            digests[name] = _digest(scratch / name)
    config = files.read_json(scratch / files.CONFIG)
    if digests and (section := config_id.own_section(config)):
        section["files"] = dict(sorted(digests.items()))
        files.write_json(scratch / files.CONFIG, config)
    return digests


def _write_interim_config(
    old: Existing,
    scratch: Path,
    weights: Sequence[str],
    companions: dict[str, str],
    is_same_model: bool,
) -> None:
    """The config while files move in. It makes every reader refuse a mix of two saves."""
    new = config_id.own_section(files.read_json(scratch / files.CONFIG))
    replaced = typed(old.config, "quantization_config", dict)
    if config_id.is_interrupted(old.config):
        replaced, is_same_model = replaced.get("replaced"), False
    quantization = {
        "quant_method": "compressed-tensors",
        "quantization_status": config_id.INTERRUPTED,
        "config_groups": {"group_0": {"targets": []}},  # Without any, the status is not read.
        "replaced": replaced,
        OURS: {
            config_id.CONFIG_ID: new.get(config_id.CONFIG_ID) if is_same_model else None,
            # What the next save may clear.
            "weights": sorted({*old.weights, *weights}),
            "files": old.companions | companions,
        },
    }
    if (old.folder / files.CONFIG).is_file():
        shutil.copy2(old.folder / files.CONFIG, scratch / _OLD_CONFIG)
    files.write_json(scratch / _INTERIM_CONFIG, old.config | {"quantization_config": quantization})


def _undo(scratch: Path, weights: Sequence[str], has_config: bool) -> None:
    """Restore the folder, unless it has switched to the new weights already."""
    folder = scratch.parent
    *shards, switch = weights
    if not (scratch / switch).exists():
        return
    for shard in shards:
        (folder / shard).unlink(missing_ok=True)
    if not has_config or (scratch / _INTERIM_CONFIG).exists():
        return
    if (scratch / _OLD_CONFIG).exists():
        (scratch / _OLD_CONFIG).replace(folder / files.CONFIG)
    else:
        (folder / files.CONFIG).unlink()


def _name(file: Path, folder: Path) -> str:
    return file.relative_to(folder).as_posix()


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
