"""The report that users hold."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from torch import fx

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
    """What runs quantized in a model, what does not, and why. `report` and `explain` return one.

    It prints as a table, and shows as a page with the rewritten graphs in a notebook.

    Attributes:
        layers: Each layer's record, by name. Its `scheme` is None if the layer was left alone,
            and then `reason` and `remedy` say why and what to do.
        graphs: Each compiled graph, with its `fx.GraphModule` as `before` and as `after`.
        graph_breaks: Where Dynamo ended a graph.
        output_error: From `explain`: the output's `snr` in dB, and its `kl` if it has logits.
        warnings: Why some calls run unquantized, whatever `layers` says.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
        >>> report = fp8_fx.report(fp8_fx.quantize_(model, {"1": None}))
        >>> report.layers["1"].reason
        "the recipe key '1' leaves it alone"
    """

    layers: dict[str, Layer]
    graphs: list[Graph]
    graph_breaks: list[GraphBreak] = dataclasses.field(default_factory=list)
    output_error: OutputError | None = None
    _module: str = ""
    _step: str | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)

    def narrow(self, module: str | None = None, step: str | None = None) -> "Report":
        """The report of one module, or of one pass.

        Args:
            module: A module's full name. Only its layers and its part of each graph remain.
            step: A pass, such as "linears" or "siblings". Graphs show what that pass changed.

        Returns:
            A new report.

        Raises:
            ValueError: There is no such pass, or the module has no layer.

        Example:
            >>> model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8))
            >>> list(fp8_fx.report(fp8_fx.quantize_(model)).narrow("1").layers)
            ['1']
        """
        module = self._module if module is None else module
        if step is not None and step not in PASSES:
            raise ValueError(f"There is no pass {step!r}. {nearest(step, PASSES)}")
        layers = {name: layer for name, layer in self.layers.items() if inside(name, module)}
        if module and not layers:
            paths = [name.split(".") for name in self.layers]
            known = {join(*path[: count + 1]) for path in paths for count in range(len(path))}
            raise ValueError(f"The report has no layer in {module!r}. {nearest(module, known)}")
        graphs = []
        for graph in self.graphs:
            served = [
                names for names in graph.layer_names if not module or layers.keys() & names.values()
            ]
            if served:
                graphs.append(dataclasses.replace(graph, layer_names=served))
        return dataclasses.replace(
            self, layers=layers, graphs=graphs, _module=module, _step=step or self._step
        )

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data.

        Returns:
            A dict that `json` can write, with the totals, the layers and each graph's code.

        Example:
            >>> fp8_fx.report(fp8_fx.quantize_(nn.Linear(64, 8))).to_dict()["totals"]["rewritten"]
            1
        """
        return {
            "totals": totals(list(self.layers.values()))._asdict(),
            "warnings": list(self.warnings),
            "output_error": self.output_error and self.output_error._asdict(),
            "layers": {name: _plain(layer) for name, layer in self.layers.items()},
            "graphs": [
                {"before": _code(graph.before), "after": _code(graph.after)}
                for graph in self.graphs
            ],
            "graph_breaks": [graph_break._asdict() for graph_break in self.graph_breaks],
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as a page that needs no script and no network.

        Args:
            path: A file name that ends in `.html`.

        Raises:
            ValueError: `path` has another suffix.

        Example:
            >>> fp8_fx.report(fp8_fx.quantize_(nn.Linear(64, 8))).save("report.html")
        """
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


def _code(module: fx.GraphModule) -> str:
    """Of the graph, and then of each nested one under its name."""
    nested = [(name, part) for name, part in module.named_modules() if hasattr(part, "graph")]
    return "".join(f"\n# {name}{part.code}" if name else part.code for name, part in nested)


def _plain(layer: Layer) -> dict[str, Any]:
    public = {key: value for key, value in vars(layer).items() if not key.startswith("_")}
    return public | {
        "shape": list(layer.shape),
        "device": str(layer.device),
        "fused": list(layer.fused),
        "prediction": layer.prediction and layer.prediction._asdict(),
    }
