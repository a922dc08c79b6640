"""One description of a quantized checkpoint, into which every producer's config is read."""

import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import regex

from fp8_fx.checkpoint import files
from fp8_fx.checkpoint.json_fields import Json, typed
from fp8_fx.checkpoint.names import Aliases
from fp8_fx.formats.blockwise import BLOCKWISE_WEIGHT
from fp8_fx.formats.format import Format
from fp8_fx.formats.nvfp4 import NVFP4
from fp8_fx.formats.schemes import Setting

# Version 2 adds packed int8. A file without any is still written as version 1.
FORMAT_VERSION = 2
# The key of our additions, both in a quantization config and in a safetensors header.
OURS = "fp8_fx"
BLOCK = BLOCKWISE_WEIGHT.block_size
_MATCH_SECONDS = 0.25
# What `any_expert` writes.
_EXPERTS_TARGET = re.compile(r"re:(\w|\\\.)+\\\.\\d\+(\\\.[A-Za-z_]\w*)*\$")


# What other readers show when they refuse a file, and the name of the group that says it.
ONLY_OURS, BAR_GROUP = "needs fp8_fx.from_pretrained", "bar"


@dataclass(frozen=True)
class PackedIntegers:
    """compressed-tensors' "pack-quantized": unsigned codes, side by side in int32 words."""

    bits: int
    group_size: int | None  # None gives a whole row one scale.
    symmetric: bool

    @property
    def is_int8(self) -> bool:
        """Whether the codes and scales are those of `int8_weight_only`."""
        return self.bits == 8 and self.group_size is None and self.symmetric

    def describe(self, name: str) -> str:
        return (
            f"{name!r} is 'pack-quantized' with 'num_bits': {self.bits}, 'group_size': "
            f"{self.group_size} and 'symmetric': {self.symmetric}, and no scheme holds such codes."
        )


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
    packed: PackedIntegers | None = None
    # Why the inputs cannot be quantized as the producer meant, if they cannot.
    input_refusal: str | None = None

    @property
    def format(self) -> Format:
        return self.setting.weight_format

    def weight_only(self) -> "Encoding":
        setting = self.setting.weight_only()
        return replace(self, setting=setting, input_scale=(), input_refusal=None)


def encoding_or_refusal(read: Callable[[Json], Encoding], fields: Json) -> Encoding | str:
    """For a part of a config, which matters only if the model has a layer that it speaks of."""
    try:
        return read(fields)
    except ValueError as error:
        return str(error)


@dataclass(frozen=True)
class QuantConfig:
    # Targets are written as compressed-tensors does: a name, a class name or "re:" and a prefix.
    # The first pattern that matches wins. A text in place of an encoding says why there is none.
    targets: Mapping[str, Encoding | str]
    ignored: Sequence[str] = ()
    ours: bool = False  # fp8_fx wrote it.
    # Whether the file says which way the codes of an [inputs, outputs] weight lie: outputs first.
    oriented: bool = False
    # Brings entries to the names and shapes that `targets` describe.
    adapt: Callable[[Mapping[str, files.Entry]], Mapping[str, files.Entry]] = dict
    # What inverted scales were before rounding, by tensor name.
    exact_scales: Mapping[str, list[float]] = field(default_factory=dict)
    kv_cache_scheme: Json | None = None  # in the words of compressed-tensors

    def encoding(self, names: Aliases) -> Encoding | None:
        target = self._targets.best_match(names)
        found = None if target is None else self.targets[target]
        if isinstance(found, str):
            raise ValueError(f"{found} That is for {names.paths[0]!r}.")
        return found

    def quantizes(self, names: Aliases) -> bool:
        return self._ignored.best_match(names) is None and self.encoding(names) is not None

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

    def best_match(self, names: Aliases) -> str | None:
        """A name comes before a pattern, and that before a class."""
        for name in names.paths:
            if name in self.targets:
                return name
            if self.is_ours and any_expert(name) in self.targets:
                return any_expert(name)
        for name in names.paths:
            if pattern := _matching_pattern(name, self.patterns):
                return pattern
        return next((name for name in names.classes if name in self.targets), None)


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
