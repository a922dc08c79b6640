"""Find the model behind the call in progress, and in it the weights that a graph was given."""

import weakref
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor

from fp8_fx.compat.dynamo import CompiledCall, compiled_calls, uncompiled
from fp8_fx.model.catalog import OUTSIDE, Catalog, Place
from fp8_fx.model.recipe import Recipe
from fp8_fx.model.records import Owner, model_of_function
from fp8_fx.model.roots import roots_of


class Scope(NamedTuple):
    owner: Owner
    catalog: Catalog
    places: dict[int, list[Place]]  # by position among the graph's inputs


def find_scope(
    weights: Mapping[int, Tensor], paths: Mapping[int, str], recipe: Recipe | None
) -> Scope:
    """Names come from the identity of tensors: Dynamo's own are relative to the traced frame."""
    function, catalog = _call_that_holds(weights.values())
    places = {}
    for position, weight in weights.items():
        outside = Place(paths[position].removesuffix(".weight"), OUTSIDE, "")
        places[position] = catalog.users(weight) or [outside]
    catalog = catalog.under(recipe, [users[0].layer for users in places.values()])
    model = catalog.modules.get("")
    if model is not None and model is not function:
        model_of_function[function] = weakref.ref(model)
    return Scope(function if model is None else model, catalog, places)


def running_scope() -> Scope:
    """The scope of the innermost compiled call, whatever its weights."""
    return find_scope({}, {}, None)


def _call_that_holds(weights: Collection[Tensor]) -> tuple[Owner, Catalog]:
    """The innermost compiled call whose model has one of `weights`, or else the innermost."""
    passed = []
    for call in compiled_calls():
        function, catalog = uncompiled(call.function), _catalog(call, weights)
        function = getattr(function, "__func__", function)
        if not weights or any(map(catalog.users, weights)):
            return function, catalog
        passed.append((function, catalog))
    return passed[0]


def _catalog(call: CompiledCall, weights: Collection[Tensor]) -> Catalog:
    """The graphs of one call share it, or a model with many graph breaks would bind slowly."""
    catalog = call.notes.get("catalog")
    if catalog is None or not all(map(catalog.holds, weights)):
        catalog = call.notes["catalog"] = Catalog(roots_of(call.function, call.arguments))
    return catalog
