"""Find the model behind the call in progress, and in it the weights that a graph was given."""

import re
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fp8_fx import torch_internals
from fp8_fx.catalog import Catalog, Place, roots_of
from fp8_fx.recipe import Recipe
from fp8_fx.records import model_of_function
from fp8_fx.torch_internals import CompiledCall


class Scope(NamedTuple):
    owner: Any  # the model, or a function that runs several or none; the report hangs on it
    catalog: Catalog
    places: dict[int, list[Place]]  # by position among the graph's inputs


def find_scope(
    weights: Mapping[int, Tensor], sources: Mapping[int, str], recipe: Recipe | None
) -> Scope:
    """Names come from the identity of tensors: Dynamo's own are relative to the traced frame."""
    scopes = []
    for call in torch_internals.compiled_calls():
        function = torch_internals.uncompiled(call.function)
        scopes.append((getattr(function, "__func__", function), _catalog(call, weights.values())))
        if not weights or any(scopes[-1][1].users(each) for each in weights.values()):
            scopes = scopes[-1:]
            break
    function, catalog = scopes[0] if scopes else (find_scope, Catalog({}))

    places = {
        position: catalog.users(weight) or [Place(_readable(sources[position]), None, "")]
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


def _readable(source: str) -> str:
    """`L['net']._modules['fc']._parameters['weight']` becomes `net.fc`."""
    words = re.findall(r"\w+", source)[1:]
    names = [word for word in words if word not in ("_modules", "_parameters", "_buffers")]
    return ".".join(names).removesuffix(".weight") or source
