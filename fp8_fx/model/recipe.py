"""Recipes: dicts from module names and patterns to schemes."""

import dataclasses
import difflib
import fnmatch
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from fp8_fx.formats.schemes import SCHEMES, Setting

# A dict, a scheme's name for all layers, or None for the default scheme.
RecipeLike = Mapping[str, Any] | str | None


def as_entries(recipe: RecipeLike) -> Mapping[str, Any]:
    if recipe is None:
        return {}
    if isinstance(recipe, str):
        return {"*": recipe}
    if not isinstance(recipe, Mapping) or not all(isinstance(key, str) for key in recipe):
        raise TypeError(
            'A recipe is a dict with string keys, such as {"*": "rowwise"}, or a scheme\'s name.'
        )
    return recipe


def nearest(word: object, known: Iterable[str]) -> str:
    """The end of an error message that suggests what was meant."""
    close = difflib.get_close_matches(str(word), list(known), n=3, cutoff=0)
    return f"Nearest: {', '.join(map(repr, close))}." if close else "There are none."


class Rule(NamedTuple):
    key: str
    setting: Setting | None


class Recipe:
    def __init__(self, recipe: RecipeLike) -> None:
        self.settings = {
            key: parse_setting(key, value) for key, value in as_entries(recipe).items()
        }
        self.has_default = "*" in self.settings
        self.default = self.settings.pop("*", Setting())
        patterns = {key: _pattern(key) for key in self.settings}
        self.patterns = {key: pattern for key, pattern in patterns.items() if pattern}

    def check(self, names: Collection[str]) -> None:
        """Raise if a key matches none of the model's names."""
        for key in self.settings:
            if key not in names and not any(self.matches(key, name) for name in names):
                raise ValueError(
                    f"The recipe key {key!r} matches no module. Keys match whole names. "
                    + nearest(key.removeprefix("re:"), filter(None, names))
                )

    def matches(self, key: str, name: str) -> bool:
        return bool(self.patterns[key].fullmatch(name)) if key in self.patterns else key == name

    def rule(self, name: str, outermost: str = "") -> Rule:
        """The rule for `name`, from keys that match it or a parent no higher than `outermost`."""
        parts = name.split(".") if name else []
        lineage = [".".join(parts[:count]) for count in range(len(parts), -1, -1)]
        lineage = [ancestor for ancestor in lineage if len(ancestor) >= len(outermost)]
        for ancestor in lineage:
            if ancestor in self.settings and ancestor not in self.patterns:
                return Rule(ancestor, self.settings[ancestor])
        for key in self.patterns:
            if any(self.matches(key, ancestor) for ancestor in lineage):
                return Rule(key, self.settings[key])
        return Rule("*", self.default)


def _pattern(key: str) -> re.Pattern[str] | None:
    if key.startswith("re:"):
        try:
            return re.compile(key[3:])
        except re.error as error:
            raise ValueError(f"The recipe key {key!r} is no regular expression: {error}.") from None
    return re.compile(fnmatch.translate(key)) if set(key) & set("*?[") else None


def parse_setting(key: str, value: Any) -> Setting | None:
    """One entry of a recipe. `key` only names it in errors."""

    def refuse(fault: str) -> ValueError:
        return ValueError(f"Recipe key {key!r}: {fault}")

    fields = dict(value) if isinstance(value, Mapping) else {"scheme": value}
    known = [field.name for field in dataclasses.fields(Setting)]
    for field in fields:
        if field not in known:
            raise refuse(f"unknown field {field!r}. {nearest(field, known)}")
    setting = Setting(**fields)
    if setting.scheme is None:
        return None
    if not isinstance(setting.scheme, str) or setting.scheme not in SCHEMES:
        # A name that resembles none, such as "fp8", most likely means the default.
        close = difflib.get_close_matches(str(setting.scheme).lower(), SCHEMES, cutoff=0.8)
        suggested = dict.fromkeys([*close, *SCHEMES])
        raise refuse(
            f"unknown scheme {setting.scheme!r}. Nearest: {', '.join(map(repr, suggested))}. "
            "None (null in JSON) leaves a module alone."
        )
    for switch in ("fast_accum", "ue8m0", "rotate"):
        if not isinstance(getattr(setting, switch), bool):
            raise refuse(f"{switch} must be True or False, not {fields[switch]!r}.")
    if setting.ue8m0 and "ue8m0" not in SCHEMES[setting.scheme].weights.options:
        raise refuse(f"ue8m0 is a format of blockwise scales, not of {setting.scheme!r}.")
    if not setting.rotate and "rotate" not in SCHEMES[setting.scheme].weights.options:
        raise refuse(f"rotate is an option of 'int8', not of {setting.scheme!r}.")
    bound = setting.scale_ub
    if bound is None:
        return setting
    if isinstance(bound, bool) or not isinstance(bound, int | float) or not 0 < bound < math.inf:
        raise refuse(f"scale_ub must be a positive number, not {bound!r}.")
    if setting.input_format is None:
        raise refuse(f"scale_ub bounds activations, which {setting.scheme!r} leaves alone.")
    return dataclasses.replace(setting, scale_ub=float(bound))
