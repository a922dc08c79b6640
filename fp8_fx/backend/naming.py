"""Find the model behind the call in progress, and in it the weights that a graph was given."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fp8_fx.compat.dynamo import CompiledCall, compiled_calls, uncompiled
from fp8_fx.model.catalog import Catalog, Place, roots_of
from fp8_fx.model.recipe import Recipe
from fp8_fx.model.records import model_of_function


class Scope(NamedTuple):
    owner: Any  # the model, or a function that runs several or none; the report hangs on it
    catalog: Catalog
    places: dict[int, list[Place]]  # by position among the graph's inputs


def find_scope(
    weights: Mapping[int, Tensor], paths: Mapping[int, str], recipe: Recipe | None
) -> Scope:
    """Names come from the identity of tensors: Dynamo's own are relative to the traced frame."""
    scopes = []
    for call in compiled_calls():
        function = uncompiled(call.function)
        scopes.append((getattr(function, "__func__", function), _catalog(call, weights.values())))
        if not weights or any(scopes[-1][1].users(each) for each in weights.values()):
            scopes = scopes[-1:]
            break
    function, catalog = scopes[0]

    places = {
        position: catalog.users(weight)
        or [Place(paths[position].removesuffix(".weight"), None, "")]
        for position, weight in weights.items()
    }
    catalog = catalog.under(recipe, [each[0].layer for each in places.values()])
    owner = catalog.modules.get("", function)
    if owner is not function:
        model_of_function[function] = weakref.ref(owner)
    return Scope(owner, catalog, places)


def _catalog(call: CompiledCall, weights: Collection[Tensor]) -> Catalog:
    """The graphs of one call share it, or a model with many graph breaks would bind slowly."""
    catalog = call.notes.get("catalog")
    if catalog is None or not all(map(catalog.holds, weights)):
        catalog = call.notes["catalog"] = Catalog(roots_of(call.function, call.arguments))
    return catalog
