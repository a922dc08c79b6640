"""What happened to each layer and graph. Records hold no real tensors."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from traceback import FrameSummary
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fp8_fx.ops.usage import Usage
from fp8_fx.tuning.cost import Prediction

# What records hang on: a model, or a compiled function that runs several or none.
Owner = Callable[..., Any]
IN_ANOTHER_GRAPH = "in another graph it runs unquantized: "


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
    kernel: str | None = None  # in a report, None until the layer has run
    keeps_original: bool = True  # whether the unquantized weight is in memory too
    flops: int = 0  # of the call that was compiled
    prediction: Prediction | None = None
    snr: float | None = None  # of its output in dB, if `explain` measured it
    shares_with: str | None = None  # an earlier layer that has the same weight
    _usage: Usage | None = field(default=None, repr=False, compare=False)

    @property
    def fused_bias(self) -> bool:
        return "bias" in self.fused


class OutputError(NamedTuple):
    """How far the model's output is from the unquantized one, as `explain` measured it."""

    snr: float  # in dB
    kl: float | None  # in nats a token, if the output has logits


class GraphBreak(NamedTuple):
    reason: str
    filename: str
    line_number: int
    source: str

    @classmethod
    def at(cls, reason: str, frame: FrameSummary) -> "GraphBreak":
        return cls(reason, frame.filename, frame.lineno or 0, frame.line or "")

    @property
    def headline(self) -> str:
        return self.reason.strip().partition("\n")[0]


@dataclass(eq=False)
class Graph:
    before: fx.GraphModule
    after: fx.GraphModule
    graph_break: GraphBreak | None
    # Runs the passes again. It yields each one's name and the module, which the next one edits.
    replay: Callable[[], Iterator[tuple[str, fx.GraphModule]]] = field(repr=False)
    # In a report: for each set of weights that it has served, their layers by input position.
    layer_names: list[Mapping[int, str]] = field(default_factory=list, repr=False)
    bypass: Reason | None = field(default=None, repr=False)  # Its code hit the recompile limit.


@dataclass
class Records:
    """The records of one module or function under one set of compile options."""

    layers: dict[str, Layer] = field(default_factory=dict)
    # Each graph's `layer_names`, by their items.
    graphs: dict[Graph, dict[Hashable, Mapping[int, str]]] = field(default_factory=dict)
    graph_breaks: dict[GraphBreak, None] = field(default_factory=dict)
    bypasses: dict[Reason, None] = field(default_factory=dict)  # why some calls run unquantized


# By module or function, then by options. The options used last come last.
records_by_owner: weakref.WeakKeyDictionary[Owner, dict[str, Records]] = weakref.WeakKeyDictionary()
# The model that a compiled function was last seen to run.
model_of_function: weakref.WeakKeyDictionary[Owner, weakref.ref[nn.Module]] = (
    weakref.WeakKeyDictionary()
)
# For each module, how to drop the bindings of compiled graphs to its weights.
unbinders: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Callable[[], None]]] = (
    weakref.WeakKeyDictionary()
)


def forget(model: nn.Module) -> None:
    """Drop a model's records, and make its graphs look up names and recipes on their next call."""
    for module in model.modules():
        records_by_owner.pop(module, None)
        for unbind in unbinders.pop(module, {}).values():
            unbind()


def add(
    owner: Owner,
    modules: Mapping[str, nn.Module],
    options: str,
    graph: Graph,
    layer_names: Mapping[int, str],
    layers: list[Layer],
) -> None:
    owned_records = records_of(owner, options)
    owned_records.graphs.setdefault(graph, {})[tuple(layer_names.items())] = layer_names
    if graph.graph_break:
        owned_records.graph_breaks[graph.graph_break] = None
    for layer in layers:
        # A record lives on the layer's own module, and so follows it when it is moved or removed.
        path, attribute = layer.name, ""
        if path not in modules:
            path, _, attribute = layer.name.rpartition(".")
        if path in modules:
            _note(records_of(modules[path], options).layers, attribute, layer)
        if path not in modules or "" not in modules:
            _note(owned_records.layers, layer.name, layer)


def _note(layers: dict[str, Layer], key: str, new: Layer) -> None:
    """Graphs may disagree about a layer, as those for training and for evaluation can."""
    old = layers.get(key, new)
    quantized, other = (new, old) if new.scheme else (old, new)
    # A converted weight is quantized in whatever graph it meets.
    if quantized.scheme and quantized.keeps_original and other is not quantized:
        if not other.scheme:
            why = f"{IN_ANOTHER_GRAPH}{other.reason}"
            new = replace(quantized, reason=why, remedy=other.remedy)
        elif other.reason and not new.reason:
            new = replace(new, reason=other.reason, remedy=other.remedy)
    layers[key] = new


def records_of(owner: Owner, options: str) -> Records:
    owned = records_by_owner.setdefault(owner, {})
    owned[options] = owned.pop(options, Records())
    return owned[options]


def options_key(
    options: Mapping[str, object] | None = None, mode: str | None = None, **_: object
) -> str:
    """Equal for the options under which Dynamo shares a graph. Only a recipe's order counts."""

    def canonical(value: object, ordered: bool = False) -> object:
        if not isinstance(value, Mapping):
            return value
        items = [(key, canonical(item, key == "recipe")) for key, item in value.items()]
        return items if ordered else sorted(items, key=repr)

    return repr((canonical(options or {}), mode))
