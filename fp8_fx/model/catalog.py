"""A model's weights by name, and what its recipe decides for each."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fp8_fx.compat.dynamo import plain_name
from fp8_fx.compat.hosts import is_offloaded
from fp8_fx.compat.sharding import is_under_fsdp
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.defaults import Defaults, Exemption
from fp8_fx.model.recipe import Recipe, RecipeLike, as_entries
from fp8_fx.model.records import Reason
from fp8_fx.warning import warn

# `configure` sets this on each module to (recipe dict, full name): plain data, which survives
# copying and pickling.
ATTACHED = "_fp8_fx_recipe"
# And this on each linear that a default spares: a block that is compiled alone cannot tell.
EXEMPT = "_fp8_fx_exemption"
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
# Parameters with such names are looked up or added, though they have the shape of a matrix.
_NOT_MULTIPLIED = re.compile(r"bias|embed|pos|token|table|latent|query$|^A_log$|^D$")
_UNMARKED_EXPERTS = {
    "Llama4TextExperts": {"gate_up_proj": True, "down_proj": True},
    "JetMoeParallelExperts": {"weight": False},
    # Each is one matrix, of which an expert uses a range of rows.
    "DbrxExpertGLU": {"w1": False, "v1": False, "w2": True},
}
OUTSIDE = "<outside>"  # the path of no module
_SELECT_IT = "To quantize it, give it a recipe key of its own."


class Place(NamedTuple):
    """Where a model keeps a matrix."""

    layer: str
    path: str  # of the module that holds it; OUTSIDE for a parameter that is in no model
    attribute: str


class Decision(NamedTuple):
    key: str | None
    setting: Setting | None
    reason: Reason | None = None
    selected: bool = True  # False if the recipe or a default wants it left alone


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def listed(names: Iterable[str]) -> str:
    """All the names, with those that differ only in a layer's or an expert's number as one."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        alike[re.sub(r"\b\d+\b", "*", name)].append(name)
    return ", ".join(
        repr(group[0]) + (f" and {len(group) - 1} more like it" if group[1:] else "")
        for group in alike.values()
    )


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear, whose weight is [inputs, outputs]."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__) and hasattr(module, "nf")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def expert_weights(module: nn.Module) -> Mapping[str, bool]:
    """The weights of a module of experts, and whether each is [inputs, outputs]."""
    # transformers marks most such modules with the order of their dimensions.
    if hasattr(module, "is_transposed") and hasattr(module, "down_proj"):
        return dict.fromkeys(
            ("gate_up_proj", "gate_proj", "up_proj", "down_proj"), bool(module.is_transposed)
        )
    return _UNMARKED_EXPERTS.get(type(module).__name__, {})


def is_transposed(module: nn.Module, attribute: str = "weight") -> bool:
    """Whether a module's matrix is [inputs, outputs]."""
    return is_conv1d(module) or expert_weights(module).get(attribute, False)


def own_matrices(module: nn.Module) -> dict[str, Tensor]:
    owned = [
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    ]
    return {
        name: tensor
        for name, tensor in owned
        if not nn.parameter.is_lazy(tensor) and tensor.ndim >= 2
    }


class Catalog:
    def __init__(self, roots: Mapping[str, nn.Module], recipe: Recipe | None = None) -> None:
        """`recipe` speaks of these names, and overrides any that `configure` attached."""
        self.modules = {
            plain_name(name): module
            for prefix, root in roots.items()
            for name, module in root.named_modules(prefix=prefix, remove_duplicate=False)
        }
        self.places: dict[int, list[Place]] = defaultdict(list)
        for path, module in self.modules.items():
            matrices = own_matrices(module)
            for attribute, matrix in matrices.items():
                is_the_layer = attribute == "weight" or len(matrices) == 1 or is_linear(module)
                layer = path if is_the_layer else join(path, attribute)
                if isinstance(module, nn.utils.parametrize.ParametrizationList):
                    layer = path.rpartition("parametrizations")[0].rstrip(".")
                self.places[id(matrix)].append(Place(layer, path, attribute))
        self.recipe = recipe
        self._attached: dict[int, Recipe] = {}
        self.defaults = Defaults(self.modules)
        self._checked: set[tuple[str, ...]] = set()  # the keys of recipes that fit the names

    @functools.cached_property
    def names(self) -> set[str]:
        layers = {place.layer for places in self.places.values() for place in places}
        return layers.union(self.modules)

    def under(self, recipe: Recipe | None, more_names: Collection[str]) -> "Catalog":
        """The same weights under `recipe`, each key of which must match one of the names."""
        if recipe is None:
            return self
        if tuple(recipe.settings) not in self._checked:
            recipe.check(self.names | set(more_names))
            self.warn_of_idle_keys(recipe, more_names)
            self._checked.add(tuple(recipe.settings))
        catalog = copy.copy(self)
        catalog.recipe = recipe
        return catalog

    def holds(self, weight: Tensor) -> bool:
        """Whether the model still has `weight` where it had when this catalog was made."""
        places = self.places.get(id(weight), [])
        return bool(places) and all(self.tensor_at(place) is weight for place in places)

    def tensor_at(self, place: Place) -> Tensor:
        return getattr(self.modules[place.path], place.attribute)

    def users(self, weight: Tensor) -> list[Place]:
        """The layers that may multiply by `weight`: embeddings only if nothing else holds it."""
        places = self.places.get(id(weight), [])
        return [place for place in places if not self.is_embedding(place)] or places

    def is_embedding(self, place: Place) -> bool:
        return isinstance(self.modules[place.path], _EMBEDDINGS)

    def is_linear(self, place: Place) -> bool:
        """Whether a weight is known to be a linear's without seeing a graph."""
        module = self.modules[place.path]
        projects = isinstance(module, nn.MultiheadAttention) and "weight" in place.attribute
        stacked = place.attribute in expert_weights(module)
        return projects or stacked or (is_linear(module) and place.attribute == "weight")

    def linears(self) -> Iterator[tuple[Place, Tensor]]:
        return ((place, weight) for place, weight in self.matrices() if self.is_linear(place))

    def matrices(self) -> Iterator[tuple[Place, Tensor]]:
        """The weights that inputs are multiplied by: of linears, convolutions and the like."""
        for places in self.places.values():
            for place in places:
                if self.is_linear(place) or self._looks_multiplied(place):
                    yield place, self.tensor_at(place)

    def _looks_multiplied(self, place: Place) -> bool:
        weight, class_name = self.tensor_at(place), type(self.modules[place.path]).__name__
        is_matrix = isinstance(weight, nn.Parameter) and sum(size > 1 for size in weight.shape) > 1
        is_table = self.is_embedding(place) or class_name.endswith(("Embedding", "Norm"))
        return is_matrix and not is_table and not _NOT_MULTIPLIED.search(place.attribute)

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
        if rule.setting and (exempt := self._exemption(place, name, tied)):
            rule = recipe.rule(name, name.rsplit(".", exempt.parents)[0])
            if rule.key == "*":
                return Decision(None, None, Reason(exempt.why, _SELECT_IT), False)
        if rule.setting is None:
            why = f"the recipe key {rule.key!r} leaves it alone"
            return Decision(rule.key, None, Reason(why, "Give that key a scheme."), False)
        if is_offloaded(self.modules.get(place.path)):
            why = "an offload hook loads this weight anew for each call"
            return Decision(rule.key, None, Reason(why, "Keep the module on its device."))
        if is_under_fsdp(self.modules.get(place.path)):
            why = "FSDP gathers this weight anew for each call"
            return Decision(rule.key, None, Reason(why, "Call quantize_ before fully_shard."))
        return Decision(*rule)

    def _exemption(self, place: Place, name: str, tied: bool) -> Exemption | None:
        noted = getattr(self.modules.get(place.layer), EXEMPT, None)
        return self.defaults.exemption(place.layer, name, tied) or (noted and Exemption(*noted))

    def warn_of_idle_keys(self, recipe: Recipe, more_layers: Collection[str] = ()) -> None:
        """A key may name a module, such as an embedding, that has nothing to quantize."""
        keys = [key for key, setting in recipe.settings.items() if setting]
        if not keys:
            return
        layers = [*more_layers, *(place.layer for place, _ in self.matrices())]
        covering = {
            layer.rsplit(".", count)[0] for layer in layers for count in range(layer.count(".") + 1)
        }
        covering.add("")
        for key in keys:
            if key not in covering and not any(recipe.matches(key, name) for name in covering):
                warn(f"fp8_fx quantizes only linears, and the recipe key {key!r} names none.")

    def is_requested(self, place: Place, decision: Decision) -> bool:
        """Whether the user's recipe says this of a layer, and does not merely leave it implied."""
        if decision.key == "*":
            return self._recipe_for(place.layer)[0].has_default
        return decision.key is not None

    def _recipe_for(self, layer: str) -> tuple[Recipe, str]:
        """The recipe that governs a layer, and the layer's name in that recipe's terms."""
        if self.recipe is not None:
            return self.recipe, layer
        parts = layer.split(".")
        for count in range(len(parts), -1, -1):  # The innermost configured module decides.
            module = self.modules.get(join(*parts[:count]))
            if module is not None and ATTACHED in vars(module):
                entries, name = vars(module)[ATTACHED]
                if id(entries) not in self._attached:
                    self._attached[id(entries)] = Recipe(entries)
                return self._attached[id(entries)], join(name, *parts[count:])
        return Recipe(None), layer


def attach(model: nn.Module, recipe: RecipeLike) -> Catalog:
    catalog = Catalog({"": model})
    Recipe(recipe).check(catalog.names)
    catalog.warn_of_idle_keys(Recipe(recipe))
    entries = copy.deepcopy(dict(as_entries(recipe)))
    for name, module in reversed(catalog.modules.items()):  # A shared module keeps its first name.
        setattr(module, ATTACHED, (entries, name))
        vars(module).pop(EXEMPT, None)
        if is_linear(module) and (exempt := catalog.defaults.exemption(name, name, False)):
            setattr(module, EXEMPT, tuple(exempt))
    return catalog
