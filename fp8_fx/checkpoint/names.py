"""What a model, a checkpoint and a config each call a tensor, its layer and its scales."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from fp8_fx.checkpoint.files import Entry
from fp8_fx.compat.dynamo import plain_name
from fp8_fx.model.catalog import Catalog, Place, expert_weights, join

PACKED = "_packed"  # compressed-tensors adds this to the name of packed codes.


def places_of(catalog: Catalog) -> dict[str, Place]:
    """Where the model keeps each tensor of its state dict."""
    state = catalog.modules[""].state_dict(keep_vars=True)
    by_name, by_identity = {}, {}
    for path, module in catalog.modules.items():
        for attribute, tensor in (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ):
            known = {
                (place.path, place.attribute): place for place in catalog.places.get(id(tensor), ())
            }
            place = known.get((path, attribute), Place(path, path, attribute))
            by_name[join(path, attribute)] = by_identity[id(tensor)] = place
    places = {}
    for key, value in state.items():
        name = plain_name(key)
        found = by_name.get(name) or by_identity.get(id(value))
        if found is None or nn.parameter.is_lazy(value):
            raise ValueError(f"{name!r} is not an initialized parameter or buffer of the model.")
        places[name] = found
    return places


def beside(weight: str, name: str) -> str:
    """The full name of a weight's scale. A stack of experts has no module to itself."""
    weight = weight.removesuffix(PACKED)
    if weight.rpartition(".")[2] == "weight":
        return weight.removesuffix("weight") + name
    return f"{weight}_{name.removeprefix('weight_')}"


def spellings(weight: str, name: str) -> list[str]:
    """The full names that a weight's scale may have. ModelOpt keeps "weight" after a stack's."""
    return [beside(weight, name), f"{weight}_{name}"]


def layer_of(entry: Entry) -> str:
    return entry.name.removesuffix(PACKED).removesuffix(".weight")


class Aliases(NamedTuple):
    """All that a quantization config may call a layer, each from the most specific on."""

    paths: Sequence[str]
    classes: Sequence[str]


def aliases(catalog: Catalog, place: Place, entry: Entry) -> Aliases:
    module = catalog.modules[place.path]
    classes = [cls.__name__ for cls in type(module).__mro__]
    if not expert_weights(module):
        return Aliases([layer_of(entry), place.layer], classes)
    # ModelOpt names all of a module's experts by that module.
    experts = re.sub(r"(\.\d+)?\.\w+$", "", layer_of(entry))
    return Aliases([layer_of(entry), place.layer, experts, place.path], [*classes, "Linear"])


def fused_heights(catalog: Catalog, place: Place, entry: Entry, packing: int) -> list[int]:
    """The outputs of each matrix that is fused in a quantized `entry`. Empty if unknown."""
    leaf = layer_of(entry).rpartition(".")[2]
    if len(entry.shape) < 2:
        return []
    outputs, columns = entry.shape[-2:]
    shares: tuple[int, ...] = ()
    if "gate_up" in leaf:
        shares = 1, 1
    elif re.search("qkv|in_proj", leaf, re.IGNORECASE):
        parent = catalog.modules[place.path.rpartition(".")[0]]
        config = getattr(parent, "config", parent)
        queries = getattr(config, "num_attention_heads", None)
        keys = getattr(config, "num_key_value_heads", None)
        if queries and keys:
            shares = queries, keys, keys
        elif outputs == 3 * columns * packing:
            shares = 1, 1, 1
    if not shares or outputs % sum(shares):
        return []
    return [outputs // sum(shares) * share for share in shares]
