"""The passes in order."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from fp8_fx.compat.graphs import copy_graph, log_graph
from fp8_fx.passes.activations import fuse_activations
from fp8_fx.passes.additions import fuse_biases, fuse_residuals
from fp8_fx.passes.calls import NOTE, Note, calls
from fp8_fx.passes.gates import fuse_gates
from fp8_fx.passes.linears import Slot, WeightPlan, replace_linears
from fp8_fx.passes.norms import fuse_norms
from fp8_fx.passes.prenorms import fuse_prenorms
from fp8_fx.passes.quantization import expose_quantization
from fp8_fx.passes.siblings import fuse_siblings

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

    def steps(self, added: list[Slot] | None = None) -> Iterator[tuple[str, fx.GraphModule]]:
        """Each pass's name and the module after it, which the next pass edits.

        `added` gets the inputs that the passes add.
        """
        module = copy_graph(self.original)
        yield "attention", module
        slots = replace_linears(module, self.plans, self.kernel)
        if added is not None:
            added += slots
        yield "linears", module
        for name, fuse in {"bias": fuse_biases, **FUSIONS}.items():
            if name == "bias" or name in self.fusions:
                fuse(module.graph)
                yield name, module

    def run(self) -> Rewritten:
        added: list[Slot] = []
        for name, module in self.steps(added):
            log_graph(f"after_{name}", module)
        graph, kept = module.graph, []
        inputs = graph.find_nodes(op="placeholder")
        for position, node in enumerate(inputs[: len(inputs) - len(added)]):
            if position in self.plans and not node.users:
                graph.erase_node(node)
            else:
                kept.append(position)
        graph.lint()
        module.recompile()
        log_graph("after_passes", module)
        notes = [note for call in calls(graph) for note in call.meta[NOTE]]
        return Rewritten(module, kept, added, notes)
