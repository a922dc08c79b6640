"""Where a model comes from: a folder or the hub, and the files that belong with its weights."""

import importlib.util
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from fp8_fx.checkpoint import files
from fp8_fx.model.defaults import is_pretrained
from fp8_fx.warning import warn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_LICENSES = "LICENSE*"
PIPELINE = "model_index.json"
_CODE = "*.py"
_MODULES = "modules.json"  # of a SentenceTransformer
# What tokenizers and processors read from any folder.
_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "tekken.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
    "processor_config.json", "preprocessor_config.json", _MODULES,
)  # fmt: skip
# These may be theirs too, or anyone's: good enough for copying, and no proof of anything.
_LIKELY_FILES = (
    "tokenizer*.json", "*vocab*.json", "bpe.codes", "*.model", "*.spm", "*.tiktoken",
    "normalizer.json", "chat_template.*", "*processor_config.json", "sentence_*_config.json",
    "config_sentence_transformers.json",
)  # fmt: skip
_MODULE_FILES = ("[0-9]*_*/config.json", "[0-9]*_*/model.safetensors")
_COMPANIONS = (*_TOKENIZER_FILES, *_LIKELY_FILES, *_MODULE_FILES)
_SNAPSHOT = re.compile(r"(.*)/models--([^/]+)/snapshots/([^/]+)/?(.*)")
# On a model: the folder that it was loaded from, and whether all companions are there.
_SOURCE = "_fp8_fx_source"


def fetch(
    name: str | os.PathLike[str],
    subfolder: str,
    variant: str | None,
    only_config: bool,
    options: dict[str, Any],
) -> Path:
    """The local folder of a model, downloaded if need be."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path / subfolder
    if path.exists() or not isinstance(name, str):
        raise FileNotFoundError(f"{path} is not a folder.")
    if importlib.util.find_spec("huggingface_hub") is None:
        raise ImportError('from_pretrained needs transformers: pip install "fp8_fx[transformers]"')
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    wanted = [files.CONFIG, files.GENERATION_CONFIG, files.MODELOPT_CONFIG]
    if not only_config:
        stems = [Path(file).stem for file in (files.WEIGHTS, files.DIFFUSERS_WEIGHTS)]
        tag = f".{variant}" if variant else ""
        shards = (f"{tag}-[0-9]*[0-9]", f"-[0-9]*[0-9]{tag}")
        wanted += [f"{stem}{shard}.safetensors" for stem in stems for shard in shards]
        wanted += [*files.main_names(variant), *_COMPANIONS, _LICENSES]
        wanted += ["scheduler_config.json", "adapter/*"]
    patterns = [PIPELINE, *(Path(subfolder, file).as_posix() for file in wanted)]
    try:
        root = huggingface_hub.snapshot_download(name, allow_patterns=patterns, **options)
    except HFValidationError:
        raise FileNotFoundError(f"{path} is neither a folder nor a name on the hub.") from None
    folder = Path(root, subfolder)
    if not only_config and (more := _named_files(folder, variant)):
        patterns = [Path(subfolder, file).as_posix() for file in more]
        huggingface_hub.snapshot_download(name, allow_patterns=patterns, **options)
    return folder


def _named_files(folder: Path, variant: str | None) -> list[str]:
    """What the files in `folder` refer to: the model's own code, and shards with unusual names."""
    named = [_CODE] if _names_code(folder) else []
    for index in files.main_names(variant):
        if index.endswith(".json") and (folder / index).exists():
            named += [file.name for file in files.shards_in(folder / index) if not file.exists()]
    return named


def _names_code(folder: Path) -> bool:
    return any(b'"auto_map"' in file.read_bytes() for file in folder.glob("*config.json"))


def tokenizer_files_in(folder: Path) -> list[Path]:
    return _matching(folder, _TOKENIZER_FILES)


def _companions_in(folder: Path) -> list[Path]:
    found = _matching(folder, (*_TOKENIZER_FILES, *_LIKELY_FILES, _LICENSES))
    if (folder / _MODULES).is_file():  # A folder that it does not name may be another model's.
        modules = (folder / _MODULES).read_text(encoding="utf-8", errors="replace")
        found += [
            file for file in _matching(folder, _MODULE_FILES) if f'"{file.parent.name}"' in modules
        ]
    return found


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    found = {file for pattern in patterns for file in folder.glob(pattern)}
    return sorted(filter(Path.is_file, found))


def remember_source(model: nn.Module, folder: Path, complete: bool) -> None:
    setattr(model, _SOURCE, (str(folder.absolute()), complete))


def copy_companions(model: nn.Module, folder: Path) -> None:
    if source := source_of(model):
        for file in _companions_in(source):
            copy = folder / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


def copy_code(model: nn.Module, folder: Path) -> None:
    """If the model's source has code for its model, tokenizer or processor, whether used or not."""
    source, _ = vars(model).get(_SOURCE) or (_find(model), False)  # type: ignore[arg-type]
    if source and _names_code(Path(source)):
        for file in _matching(Path(source), [_CODE]):
            shutil.copyfile(file, folder / file.name)


def source_of(model: nn.Module) -> Path | None:
    """The folder with the companions of a transformers model, if it was loaded from one."""
    if not (is_pretrained(model) and model.name_or_path):
        return None
    folder, complete = vars(model).get(_SOURCE) or (_find(model), False)
    try:
        if folder is None or not Path(folder).is_dir():
            raise FileNotFoundError("its folder was not found")
        if not complete:
            _download_companions(Path(folder))
    except OSError as error:
        why = str(error).strip().splitlines()[0].rstrip(".")
        warn(
            f"fp8_fx cannot copy the tokenizer or processor of {model.name_or_path!r}: {why}. "
            "Save it to the same folder with its own save_pretrained."
        )
        return None
    return Path(folder)


def _find(model: "PreTrainedModel") -> Path | None:
    """transformers keeps only a name, so the config there must show that it is this model's."""
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    if not (name := str(model.name_or_path or "")):
        return None
    config: object
    config = Path(name, files.CONFIG)
    if not config.exists():
        try:
            config = huggingface_hub.try_to_load_from_cache(name, files.CONFIG)
        except HFValidationError:
            return None
    if not isinstance(config, str | Path):
        return None
    fits = files.read_json(Path(config)).get("model_type") in (None, model.config.model_type)
    return Path(config).parent if fits else None


def _download_companions(folder: Path) -> None:
    """A snapshot in the hub's cache holds only the files that were asked for so far."""
    import huggingface_hub

    if match := _SNAPSHOT.fullmatch(folder.as_posix()):
        cache, repository, commit, subfolder = match.groups()
        patterns = [Path(subfolder, file).as_posix() for file in (*_COMPANIONS, _LICENSES)]
        huggingface_hub.snapshot_download(
            repository.replace("--", "/"), revision=commit, cache_dir=cache, allow_patterns=patterns
        )
