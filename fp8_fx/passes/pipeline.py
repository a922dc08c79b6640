"""The passes in order."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from fp8_fx.compat.graphs import copy_graph, log_graph
from fp8_fx.passes.activations import fuse_activations
from fp8_fx.passes.additions import fuse_biases, fuse_residuals
from fp8_fx.passes.attention import open_attention
from fp8_fx.passes.calls import Note, notes_in
from fp8_fx.passes.gates import fuse_gates
from fp8_fx.passes.linears import Inputs, Slot, WeightPlan, replace_linears
from fp8_fx.passes.norms import fuse_norms
from fp8_fx.passes.prenorms import fuse_prenorms
from fp8_fx.passes.quantization import expose_quantization
from fp8_fx.passes.regions import all_graphs
from fp8_fx.passes.shards import open_shards
from fp8_fx.passes.siblings import fuse_siblings
from fp8_fx.passes.spellings import respell

# Siblings come before residuals: sharing a launch saves more than fusing LoRA's addition.
FUSIONS: dict[str, Callable[[fx.Graph], None]] = {
    "activation": fuse_activations,
    "gate": fuse_gates,
    "siblings": fuse_siblings,
    "residual": fuse_residuals,
    "norm": fuse_norms,
    "prenorm": fuse_prenorms,
    "quantization": expose_quantization,
}


def open_up(module: fx.GraphModule) -> None:
    """The passes that only bring linears to light, and so do not depend on any recipe."""
    for nested in all_graphs(module):
        open_attention(nested.graph)
        open_shards(nested.graph)
        respell(nested.graph)


def fusions_for(kernel: str) -> list[str]:
    if kernel == "scaled_mm":  # It has no epilogues, so they are left to Inductor.
        return ["siblings", "norm", "quantization"]
    # With `split`, Inductor fuses the quantizer into whatever comes before it.
    left_out = "prenorm" if kernel == "split" else "quantization"
    return [name for name in FUSIONS if name != left_out]


class Rewritten(NamedTuple):
    module: fx.GraphModule
    kept: list[int]  # the positions of the original inputs that it takes first
    added: list[Slot]  # and then these
    notes: list[Note]


@dataclass
class Rewrite:
    """The passes, run on a copy of `original`."""

    original: fx.GraphModule
    # For the weights to quantize, by their position among the inputs.
    plans: Mapping[int, WeightPlan]
    kernel: str
    fusions: Collection[str]

    def steps(self, inputs: list[Inputs] | None = None) -> Iterator[tuple[str, fx.GraphModule]]:
        """Each pass's name and the module after it, which the next pass edits.

        `inputs` gets one item, which says what the module then takes.
        """
        module = copy_graph(self.original)
        yield "attention", module
        settled = replace_linears(module, self.plans, self.kernel)
        if inputs is not None:
            inputs.append(settled)
        yield "linears", module
        graphs = [nested.graph for nested in all_graphs(module)]
        for name, fuse in {"bias": fuse_biases, **FUSIONS}.items():
            if name == "bias" or name in self.fusions:
                for graph in graphs:
                    fuse(graph)
                yield name, module

    def run(self) -> Rewritten:
        inputs: list[Inputs] = []
        for name, module in self.steps(inputs):
            log_graph(f"after_{name}", module)
        for nested in all_graphs(module):
            nested.graph.lint()
            nested.recompile()
        log_graph("after_passes", module)
        return Rewritten(module, *inputs[0], notes_in(module))
