"""What happened to each layer and graph. Records hold no real tensors."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from fp8_fx.cost import Prediction


class Reason(NamedTuple):
    """Why a layer is left alone, and what the user can do about it."""

    why: str
    remedy: str


@dataclass(frozen=True)
class Layer:
    name: str
    shape: tuple[int, ...]  # (outputs, inputs)
    device: torch.device
    bytes_before: int
    bytes_after: int
    scheme: str | None = None
    key: str | None = None  # the recipe key that decided
    reason: str | None = None
    remedy: str | None = None
    fused: tuple[str, ...] = ()  # "bias", "siblings", an activation, "gate", "residual", ...
    kernel: str | None = None
    keeps_original: bool = True  # whether the unquantized weight is in memory too
    flops: int = 0  # of the call that was compiled
    prediction: Prediction | None = None

    @property
    def fused_bias(self) -> bool:
        return "bias" in self.fused


class GraphBreak(NamedTuple):
    reason: str
    filename: str
    line_number: int
    source: str


@dataclass(eq=False)
class Graph:
    before: fx.GraphModule
    after: fx.GraphModule
    graph_break: GraphBreak | None


@dataclass
class Ledger:
    """The records of one module or function under one set of compile options."""

    layers: dict[str, Layer] = field(default_factory=dict)
    graphs: list[Graph] = field(default_factory=list)


# By module or function, then by options. The options used last come last.
ledgers: weakref.WeakKeyDictionary[Any, dict[str, Ledger]] = weakref.WeakKeyDictionary()
# The model that a compiled function was last seen to run.
model_of_function: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def add(
    owner: Any, modules: Mapping[str, Any], options: str, graph: Graph, layers: list[Layer]
) -> None:
    ledger = _open(owner, options)
    if graph not in ledger.graphs:
        ledger.graphs.append(graph)
    for layer in layers:
        ledger.layers[layer.name] = layer
        # Its own module gets a copy, for reports on any other model that contains it.
        path, _, attribute = (
            (layer.name, "", "") if layer.name in modules else layer.name.rpartition(".")
        )
        if path in modules:
            _open(modules[path], options).layers[attribute] = layer


def _open(owner: Any, options: str) -> Ledger:
    owned = ledgers.setdefault(owner, {})
    owned[options] = owned.pop(options, Ledger())
    return owned[options]


def options_key(options: Any = None, mode: str | None = None, **_: Any) -> str:
    """Equal for the options under which Dynamo shares a graph. Only a recipe's order counts."""

    def canonical(value: Any, ordered: bool = False) -> Any:
        if not isinstance(value, Mapping):
            return value
        items = [(key, canonical(each, key == "recipe")) for key, each in value.items()]
        return items if ordered else sorted(items, key=repr)

    return repr((canonical(options or {}), mode))
