"""One description of a quantized checkpoint, into which every producer's config is read."""

import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import regex

from fp8_fx.checkpoint import files
from fp8_fx.checkpoint.json_fields import Json, typed
from fp8_fx.formats.blockwise import BLOCKWISE_WEIGHT
from fp8_fx.formats.format import Format
from fp8_fx.formats.nvfp4 import NVFP4
from fp8_fx.formats.schemes import Setting

FORMAT_VERSION = 1
# The key of our additions, both in a quantization config and in a safetensors header.
OURS = "fp8_fx"
BLOCK = BLOCKWISE_WEIGHT.block_size
_MATCH_SECONDS = 0.25
# What `any_expert` writes.
_EXPERTS_TARGET = re.compile(r"re:(\w|\\\.)+\\\.\\d\+(\\\.[A-Za-z_]\w*)*\$")


@dataclass(frozen=True)
class Encoding:
    """How a layer is stored. Each scale is given by the names that it may have in the layer."""

    setting: Setting
    scale: tuple[str, ...] = ()
    block_scales: tuple[str, ...] = ()
    input_scale: tuple[str, ...] = ()
    per_row: bool = False  # `scale` has a value for each output, not one for the matrix.
    block_shape: tuple[int, int] = (1, NVFP4.block_size)
    inverted: bool = False  # `scale` and `input_scale` are stored as their reciprocals.

    @property
    def format(self) -> Format:
        return self.setting.weight_format


@dataclass(frozen=True)
class QuantConfig:
    # Targets are written as compressed-tensors does: a name, a class name or "re:" and a prefix.
    targets: Mapping[str, Encoding]
    ignored: Sequence[str] = ()
    ours: bool = False  # fp8_fx wrote it.
    # Whether the file says which way the codes of an [inputs, outputs] weight lie: outputs first.
    oriented: bool = False
    # Brings entries to the names and shapes that `targets` describe.
    adapt: Callable[[Mapping[str, files.Entry]], Mapping[str, files.Entry]] = dict
    # What inverted scales were before rounding, by tensor name.
    exact_scales: Mapping[str, list[float]] = field(default_factory=dict)

    def encoding(self, names: Sequence[str]) -> Encoding | None:
        """For a layer that goes by `names`: its paths, then its classes."""
        target = self._targets.best_match(names)
        return None if target is None else self.targets[target]

    def quantizes(self, names: Sequence[str]) -> bool:
        is_ignored = self._ignored.best_match(names) is not None
        return self.encoding(names) is not None and not is_ignored

    @functools.cached_property
    def _targets(self) -> "_TargetList":
        return _TargetList("targets", self.targets, self.ours)

    @functools.cached_property
    def _ignored(self) -> "_TargetList":
        return _TargetList("ignore", self.ignored, self.ours)


class _TargetList:
    def __init__(self, key: str, targets: Collection[str], is_ours: bool) -> None:
        """`key` names the list in errors."""
        self.targets, self.is_ours = set(targets), is_ours
        self.patterns = []
        for target in targets:
            # We write one for each layer of experts. Trying all on each name is quadratic.
            is_looked_up = is_ours and _EXPERTS_TARGET.fullmatch(target)
            if target.startswith("re:") and not is_looked_up:
                self.patterns.append(_compile(key, target))

    def best_match(self, names: Sequence[str]) -> str | None:
        for name in names:
            if name in self.targets:
                return name
            if self.is_ours and any_expert(name) in self.targets:
                return any_expert(name)
            if pattern := _matching_pattern(name, self.patterns):
                return pattern
        return None


def any_expert(layer: str) -> str:
    """The target for one expert's layer and those of its siblings."""
    parts = re.split(r"\.\d+(?=(?:\.[^.\d][^.]*)*$)", layer)
    return "re:" + r"\.\d+".join(map(re.escape, parts)) + "$"


def _compile(key: str, target: str) -> regex.Pattern[str]:
    try:
        return regex.compile(target.removeprefix("re:"))
    except (regex.error, RecursionError) as error:
        raise ValueError(f"{target!r} in {key!r} is no regular expression: {error}.") from None


def _matching_pattern(name: str, patterns: Sequence[regex.Pattern[str]]) -> str | None:
    for pattern in patterns:
        try:
            if pattern.match(name, timeout=_MATCH_SECONDS):
                return f"re:{pattern.pattern}"
        except TimeoutError:
            raise ValueError(
                f"'re:{pattern.pattern}' in 'targets' or 'ignore' takes longer than the limit "
                f"of {_MATCH_SECONDS} s to match {name!r}."
            ) from None
    return None


def check_version(section: Json) -> None:
    """`section` is ours, in a config or in a header."""
    if (version := typed(section, "format_version", int)) > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has 'format_version' {version}, and this fp8_fx "
            f"reads up to {FORMAT_VERSION}. Upgrade fp8_fx to load it."
        )


def block_shape(config: Json, key: str) -> tuple[int, int]:
    match config.get(key):
        case [int(height), int(width)] if height > 0 and width > 0 and width % BLOCK == 0:
            return height, width
    raise ValueError(
        f"The quantization config has {key!r}: {config.get(key)!r}. "
        f"fp8_fx reads blocks of any height and a multiple of {BLOCK} inputs."
    )


def all_layers_except(encoding: Encoding, config: Json, *exclusion_keys: str) -> QuantConfig:
    """One encoding, except inside the modules that a glob or the end of a name excludes."""
    globs = [glob for key in exclusion_keys for glob in typed(config, key, list, of=str)]
    forms = ("{}", "{}.*", "*.{}", "*.{}.*")
    pattern = "|".join(fnmatch.translate(form.format(glob)) for glob in globs for form in forms)
    return QuantConfig({"re:": encoding}, [f"re:{pattern}"] if globs else [])
