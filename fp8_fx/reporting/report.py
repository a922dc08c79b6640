"""The report that users hold."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from fp8_fx.model.catalog import join
from fp8_fx.model.recipe import nearest
from fp8_fx.model.records import Graph, GraphBreak, Layer, OutputError
from fp8_fx.passes.pipeline import FUSIONS
from fp8_fx.reporting.names import inside
from fp8_fx.reporting.page import as_document, as_html
from fp8_fx.reporting.table import totals
from fp8_fx.reporting.text import as_text

PASSES = ("attention", "linears", "bias", *FUSIONS)


@dataclasses.dataclass(repr=False)
class Report:
    layers: dict[str, Layer]
    graphs: list[Graph]
    graph_breaks: list[GraphBreak] = dataclasses.field(default_factory=list)
    output_error: OutputError | None = None
    _module: str = ""
    _step: str | None = None
    # Why some calls run without FP8, whatever `layers` says, and what to do about it.
    warnings: list[str] = dataclasses.field(default_factory=list)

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
            "warnings": list(self.warnings),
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
        return as_html(
            layers, self.graphs, breaks, self.output_error, self.warnings, self._module, self._step
        )

    def __repr__(self) -> str:
        layers = list(self.layers.values())
        return as_text(
            layers, len(self.graphs), self.graph_breaks, self.output_error, self.warnings
        )


def _plain(layer: Layer) -> dict[str, Any]:
    return {key: value for key, value in vars(layer).items() if not key.startswith("_")} | {
        "shape": list(layer.shape),
        "device": str(layer.device),
        "fused": list(layer.fused),
        "prediction": layer.prediction and layer.prediction._asdict(),
    }
