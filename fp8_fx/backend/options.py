"""The `options` and `mode` of `torch.compile`."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fp8_fx.compat import inductor
from fp8_fx.kernels.problem import KERNELS
from fp8_fx.model.recipe import Recipe, nearest
from fp8_fx.passes.pipeline import FUSIONS, fusions_for

_OURS = ("recipe", "kernel", "mode", "strict", "fusions")


@dataclass(frozen=True)
class Options:
    recipe: Recipe | None
    kernel: str
    strict: bool
    fusions: tuple[str, ...]
    inductor: dict[str, Any] | None  # None runs the rewritten graph as it is


class _OrderedRecipe(dict[str, Any]):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())


def snapshot(options: Mapping[str, Any]) -> dict[str, Any]:
    """Dynamo reuses a graph when the options compare equal to those it was compiled with.

    With the user's own dicts, that would ignore a later edit, and the order of patterns.
    """
    copied = {
        key: copy.deepcopy(value) if key in _OURS else value for key, value in options.items()
    }
    if isinstance(copied.get("recipe"), Mapping):
        copied["recipe"] = _OrderedRecipe(copied["recipe"])
    return copied


def parse_options(options: Mapping[str, Any] | None, mode: str | None) -> Options:
    options = options or {}
    settings = inductor.mode_options(options.get("mode", mode))
    for key in options.keys() - _OURS:
        known = inductor.option_names()
        name = key.replace("-", "_")
        if name == "scheme":
            raise ValueError(
                f"Unknown option 'scheme'. Write options={{'recipe': {options[key]!r}}}."
            )
        if name not in known:
            raise ValueError(f"Unknown option {key!r}. {nearest(key, [*_OURS, *known])}")
        settings[name] = options[key]

    kernel = options.get("kernel", "auto")
    if kernel not in KERNELS:
        raise ValueError(f"Unknown kernel {kernel!r}. {nearest(kernel, KERNELS)}")
    switches = options.get("fusions", True)
    if isinstance(switches, bool):
        switches = dict.fromkeys(FUSIONS, switches)
    if not isinstance(switches, Mapping):
        raise TypeError('`fusions` is True, False or a dict such as {"siblings": False}.')
    for name in switches.keys() - FUSIONS:
        raise ValueError(f"Unknown fusion {name!r}. {nearest(name, FUSIONS)}")

    recipe = options.get("recipe")
    return Options(
        recipe=None if recipe is None else Recipe(recipe),
        kernel=kernel,
        strict=bool(options.get("strict", False)),
        fusions=tuple(name for name in fusions_for(kernel) if switches.get(name, True)),
        inductor=settings,
    )
