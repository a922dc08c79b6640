"""A model's weights by name, and what its recipe decides for each."""

import copy
import functools
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8_fx import torch_internals
from fp8_fx.recipe import Recipe
from fp8_fx.records import Reason
from fp8_fx.schemes import Setting

# `configure` sets this on each module to (recipe dict, full name): plain data, which survives
# copying and pickling.
ATTACHED = "_fp8_fx_recipe"
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_SELECT_IT = "To quantize it, give it a recipe key of its own."


class Place(NamedTuple):
    """Where a model keeps a matrix."""

    layer: str
    path: Any  # of the module that holds it; None for a parameter outside any model
    attribute: str


class Decision(NamedTuple):
    key: str | None
    setting: Setting | None
    reason: Reason | None = None
    selected: bool = True  # False if the recipe or a default wants it left alone


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear, whose weight is [inputs, outputs]."""
    return any(kind.__name__ == "Conv1D" for kind in type(module).__mro__) and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def holds_experts(module: nn.Module) -> bool:
    """transformers marks each module of stacked experts with the order of their dimensions."""
    return hasattr(module, "is_transposed") and hasattr(module, "down_proj")


def is_transposed(module: nn.Module) -> bool:
    """Whether a module's matrices are [inputs, outputs]."""
    return is_conv1d(module) or (holds_experts(module) and bool(module.is_transposed))


def _offloads(hook: Any) -> bool:
    """Whether an accelerate hook, or one in a sequence of them, brings weights in for each call."""
    return getattr(hook, "offload", False) or any(map(_offloads, getattr(hook, "hooks", ())))


def own_matrices(module: nn.Module) -> dict[str, Tensor]:
    owned = [
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    ]
    return {name: each for name, each in owned if not nn.parameter.is_lazy(each) and each.ndim >= 2}


class Catalog:
    def __init__(self, roots: Mapping[str, nn.Module], recipe: Recipe | None = None) -> None:
        """`recipe` speaks of these names, and overrides any that `configure` attached."""
        self.modules = {
            torch_internals.plain_name(name): module
            for prefix, root in roots.items()
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False)
        }
        self.places: dict[int, list[Place]] = defaultdict(list)
        for path, module in self.modules.items():
            matrices = own_matrices(module)
            for attribute, matrix in matrices.items():
                whole = attribute == "weight" or len(matrices) == 1 or is_linear(module)
                layer = path if whole else join(path, attribute)
                if isinstance(module, nn.utils.parametrize.ParametrizationList):
                    layer = path.rpartition("parametrizations")[0].rstrip(".")
                self.places[id(matrix)].append(Place(layer, path, attribute))
        self.recipe = recipe
        self._attached: dict[int, Recipe] = {}

    @property
    def names(self) -> set[str]:
        return {*self.modules, *(each.layer for places in self.places.values() for each in places)}

    def users(self, weight: Tensor) -> list[Place]:
        """The layers that may multiply by `weight`: embeddings only if nothing else holds it."""
        places = self.places.get(id(weight), [])
        return [each for each in places if not self.is_embedding(each)] or places

    def is_embedding(self, place: Place) -> bool:
        return isinstance(self.modules[place.path], _EMBEDDINGS)

    def linears(self) -> Iterator[tuple[Place, Tensor]]:
        """The weights that are known to be linears' without seeing a graph."""
        for places in self.places.values():
            for place in places:
                module = self.modules[place.path]
                projects = isinstance(module, nn.MultiheadAttention) and "proj" in place.attribute
                stacked = holds_experts(module) and place.attribute.endswith("_proj")
                if projects or stacked or (is_linear(module) and place.attribute == "weight"):
                    yield place, getattr(module, place.attribute)

    def decide(self, weight: Tensor, places: Sequence[Place]) -> Decision:
        """One decision for all `places`: a graph does not say through which it reads a weight."""
        tied = any(map(self.is_embedding, self.places.get(id(weight), [])))
        first, *others = (self._decide(place, tied) for place in places)
        if any(other.setting != first.setting for other in others):
            names = " and ".join(repr(place.layer) for place in places)
            why = f"{names} share a weight, and the recipe treats them differently"
            return Decision(first.key, None, Reason(why, "Give them the same recipe entry."))
        return first

    def _decide(self, place: Place, tied: bool) -> Decision:
        recipe, name = self._recipe_for(place.layer)
        rule = recipe.rule(name)
        sensitive = self._sensitive(place, name, tied)
        if sensitive and rule.setting:
            why, outermost = sensitive
            rule = recipe.rule(name, outermost)
            if rule.key == "*":
                return Decision(None, None, Reason(why, _SELECT_IT), False)
        if rule.setting is None:
            why = f"the recipe key {rule.key!r} leaves it alone"
            return Decision(rule.key, None, Reason(why, "Give that key a scheme."), False)
        if _offloads(getattr(self.modules.get(place.path), "_hf_hook", None)):
            why = "an offload hook loads this weight anew for each call"
            return Decision(rule.key, None, Reason(why, "Keep the module on its device."))
        if torch_internals.is_under_fsdp(self.modules.get(place.path)):
            why = "FSDP gathers this weight anew for each call"
            return Decision(rule.key, None, Reason(why, "Shard it with tensor parallelism."))
        return Decision(*rule)

    def _recipe_for(self, layer: str) -> tuple[Recipe, str]:
        """The recipe that governs a layer, and the layer's name in that recipe's terms."""
        parts = layer.split(".")
        for count in range(len(parts), -1, -1) if self.recipe is None else ():
            module = self.modules.get(join(*parts[:count]))
            if module is not None and ATTACHED in vars(module):
                entries, name = vars(module)[ATTACHED]
                if id(entries) not in self._attached:
                    self._attached[id(entries)] = Recipe(entries)
                return self._attached[id(entries)], join(name, *parts[count:])
        return self.recipe or Recipe(None), layer

    def _sensitive(self, place: Place, name: str, tied: bool) -> tuple[str, str] | None:
        """Why a layer is left alone by default, and the outermost name that selects it."""
        leaf = name.rpartition(".")[2]
        if adapter := re.match(r"(.*\.)?lora_(embedding_)?[AB]\b", name):
            return "LoRA adapters are small and are swapped often", adapter[0]
        if head := re.match(r"(.*\.)?lm_head(\.base_layer)?$", name) or tied:
            outermost = name.removesuffix(".base_layer") if head else name
            return "output heads lose too much accuracy in FP8", outermost
        parent = self.modules.get(place.layer.rpartition(".")[0])
        gates = leaf in ("gate", "shared_expert_gate") and hasattr(parent, "experts")
        if router := re.match(r"(.*\.)?router\b", name) or gates:
            outermost = router[0] if isinstance(router, re.Match) else name
            return "rounding in a router sends tokens to other experts", outermost
        return None


def attach(model: nn.Module, entries: Mapping[str, Any] | None) -> Catalog:
    catalog = Catalog({"": model})
    Recipe(entries).check(catalog.names)
    entries = copy.deepcopy(dict(entries or {}))
    for name, module in reversed(catalog.modules.items()):  # A shared module keeps its first name.
        setattr(module, ATTACHED, (entries, name))
    return catalog


def module_behind(target: Any) -> nn.Module | None:
    """The module that `target` is, or whose method it is, under any wrappers."""
    while target is not None:
        target = torch_internals.uncompiled(target)
        if isinstance(target, nn.Module):
            return target
        if isinstance(getattr(target, "__self__", None), nn.Module):
            target = target.__self__
        elif isinstance(target, functools.partial):
            target = target.func
        else:
            target = getattr(target, "__wrapped__", None)
    return None


def roots_of(target: Any, arguments: Sequence[Any] = ()) -> dict[str, nn.Module]:
    """The models that a compiled callable runs, by prefix. A sole model has none."""
    if (module := module_behind(target)) is not None:
        return {"": module}
    named = {f"arg{index}": value for index, value in enumerate(arguments)}
    function = inspect.unwrap(target)
    while isinstance(function, functools.partial):
        named |= {f"partial{i}": value for i, value in enumerate(function.args)} | function.keywords
        function = function.func
    if hasattr(function, "__code__"):
        code = function.__code__
        named |= {name: function.__globals__.get(name) for name in code.co_names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != type(cell)():  # An empty cell has no contents to read.
                named[name] = cell.cell_contents
    named |= getattr(getattr(function, "__self__", function), "__dict__", {})
    modules = {name: each for name, each in named.items() if isinstance(each, nn.Module)}
    inner = {id(part) for each in modules.values() for part in list(each.modules())[1:]}
    outer = {id(each): name for name, each in modules.items() if id(each) not in inner}
    return {
        name if len(outer) > 1 else "": torch_internals.uncompiled(modules[name])
        for name in outer.values()
    }
