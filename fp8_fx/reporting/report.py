"""The report: records gathered from a model and its parts."""

import dataclasses
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor

from fp8_fx import cost, ops, records, torch_internals
from fp8_fx.cards import card_of
from fp8_fx.catalog import Catalog, Place, is_transposed, join, module_behind
from fp8_fx.choice.select import kernel_on
from fp8_fx.passes.pipeline import FUSIONS
from fp8_fx.recipe import nearest
from fp8_fx.records import Graph, GraphBreak, Layer, OutputError, Reason
from fp8_fx.reporting.names import inside
from fp8_fx.reporting.page import as_document, as_html
from fp8_fx.reporting.table import totals
from fp8_fx.reporting.text import as_text
from fp8_fx.sharding import local
from fp8_fx.weights.packing import oriented
from fp8_fx.weights.tensor import FP8Weight

PASSES = ("attention", "linears", "bias", *FUSIONS)
_UNSEEN = Reason(
    "no compiled graph has used it: it has not run yet, or it ran uncompiled",
    "Call the compiled model; for `generate`, use model.compile(backend='fp8_fx'). "
    "TORCH_LOGS=graph_breaks,recompiles shows skipped code.",
)


@dataclasses.dataclass(repr=False)
class Report:
    layers: dict[str, Layer]
    graphs: list[Graph]
    graph_breaks: list[GraphBreak] = dataclasses.field(default_factory=list)
    output_error: OutputError | None = None
    _module: str = ""
    _step: str | None = None

    def narrow(self, module: str | None = None, step: str | None = None) -> "Report":
        """The report of one module, or with graphs as they were just before and after one pass."""
        module = self._module if module is None else module
        if step is not None and step not in PASSES:
            raise ValueError(f"There is no pass {step!r}. {nearest(step, PASSES)}")
        layers = {name: layer for name, layer in self.layers.items() if inside(name, module)}
        if module and not layers:
            parts = [name.split(".") for name in self.layers]
            known = {join(*each[: count + 1]) for each in parts for count in range(len(each))}
            raise ValueError(f"The report has no layer in {module!r}. {nearest(module, known)}")
        graphs = []
        for graph in self.graphs:
            served = [x for x in graph.layer_names if not module or layers.keys() & x.values()]
            graphs += [dataclasses.replace(graph, layer_names=served)] if served else []
        return dataclasses.replace(
            self, layers=layers, graphs=graphs, _module=module, _step=step or self._step
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data, which `json` can write."""
        return {
            "totals": totals(list(self.layers.values()))._asdict(),
            "output_error": self.output_error and self.output_error._asdict(),
            "layers": {name: _plain(layer) for name, layer in self.layers.items()},
            "graphs": [{"before": x.before.code, "after": x.after.code} for x in self.graphs],
            "graph_breaks": [each._asdict() for each in self.graph_breaks],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page that stands alone."""
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise ValueError("A report is saved as .html. For JSON, use report.to_dict().")
        Path(path).write_text(as_document(self._repr_html_()), encoding="utf-8")

    def _repr_html_(self) -> str:
        layers, breaks = list(self.layers.values()), self.graph_breaks
        return as_html(layers, self.graphs, breaks, self.output_error, self._module, self._step)

    def __repr__(self) -> str:
        layers = list(self.layers.values())
        return as_text(layers, len(self.graphs), self.graph_breaks, self.output_error)


def _plain(layer: Layer) -> dict[str, Any]:
    return vars(layer) | {
        "shape": list(layer.shape),
        "device": str(layer.device),
        "fused": list(layer.fused),
        "prediction": layer.prediction and layer.prediction._asdict(),
    }


def gather(compiled: Any) -> Report:
    if not callable(compiled):
        raise TypeError("report takes a module or a function that was given to torch.compile.")
    arguments = torch_internals.compile_arguments(compiled)
    wanted = None if arguments is None else records.options_key(**arguments)
    function = torch_internals.uncompiled(compiled)
    function = getattr(function, "__func__", function)
    model = module_behind(compiled)
    if model is None and function in records.model_of_function:
        model = records.model_of_function[function]()
    catalog = Catalog({} if model is None else {"": model})

    holders = {place.layer for places in catalog.places.values() for place in places}
    layers: dict[str, Layer] = {}
    graphs: dict[Graph, Graph] = {}
    breaks: dict[GraphBreak, None] = {}
    # Parts may have been compiled one by one. The whole comes last, so that its records win.
    for prefix, owner in reversed((catalog.modules or {"": function}).items()):
        owned = records.ledgers.get(owner, {})
        key = next(reversed(owned), "")
        if wanted in owned or (wanted and owned and not (prefix and owned[key].graphs)):
            key = wanted or key
        if key in owned:
            layers |= {join(prefix, name): layer for name, layer in owned[key].layers.items()}
            breaks |= owned[key].graph_breaks
            for graph, maps in owned[key].graphs.items():
                copy = graphs.setdefault(graph, dataclasses.replace(graph, layer_names=[]))
                copy.layer_names[:0] = [{at: join(prefix, x[at]) for at in x} for x in maps]
    # A linear that has since been wrapped, as by LoRA, is on record under its new name too.
    layers = {n: each for n, each in layers.items() if n not in catalog.modules or n in holders}
    for place, weight in catalog.linears():
        if place.layer not in layers:
            layers[place.layer] = _unseen(catalog, place, weight)

    order = {name: index for index, name in enumerate(catalog.modules)}
    names = sorted(layers, key=lambda n: order.get(n, order.get(n.rpartition(".")[0], len(order))))
    served = _kernels_by_shape()
    layers = {name: _completed(layers[name], name, served) for name in names}
    return Report(layers, list(graphs.values()), list(breaks))


def _unseen(catalog: Catalog, place: Place, whole: Tensor) -> Layer:
    weight = local(whole)
    shape = oriented(weight.shape, is_transposed(catalog.modules[place.path]))
    size = weight.numel() * weight.itemsize
    layer = Layer(place.layer, shape, weight.device, size, size)
    if isinstance(weight, FP8Weight):
        return dataclasses.replace(
            layer,
            scheme=weight.setting.scheme,
            bytes_after=weight.packed.nbytes,
            keeps_original=False,
        )
    decision = catalog.decide(whole, catalog.users(whole))
    why, remedy = decision.reason or _UNSEEN
    if not decision.reason and weight.ndim == 3:
        remedy = f"Experts in a loop need set_experts_implementation('grouped_mm'). {remedy}"
    return dataclasses.replace(layer, key=decision.key, reason=why, remedy=remedy)


def _kernels_by_shape() -> dict[tuple[Any, ...], dict[str, None]]:
    """The kernels that have served each kind of layer, after checks and tuning."""
    served: dict[tuple[Any, ...], dict[str, None]] = defaultdict(dict)
    for (call, _, device), choice in list(ops.choices.items()):
        problem, asked = ops.parse(call)
        for width in problem.widths:
            served[(width, problem.depth), device, asked][choice.kernel] = None
    return served


def _completed(layer: Layer, name: str, served: dict[tuple[Any, ...], dict[str, None]]) -> Layer:
    if layer.scheme is None:
        return dataclasses.replace(layer, name=name)
    asked = layer.kernel or "auto"
    return dataclasses.replace(
        layer,
        name=name,
        kernel="/".join(
            served.get((layer.shape[-2:], layer.device, asked), [kernel_on(layer.device, asked)])
        ),
        prediction=cost.predict(card_of(layer.device), layer.scheme, *layer.shape[-2:]),
    )
