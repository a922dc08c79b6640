"""The passes in order."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from torch import fx

from fp8_fx import torch_internals
from fp8_fx.passes.activations import fuse_activations
from fp8_fx.passes.additions import fuse_biases, fuse_residuals
from fp8_fx.passes.calls import NOTE, Note, calls
from fp8_fx.passes.gates import fuse_gates
from fp8_fx.passes.linears import Plan, Slot, replace_linears
from fp8_fx.passes.norms import fuse_norms
from fp8_fx.passes.quantization import expose_quantization
from fp8_fx.passes.siblings import fuse_siblings

# Siblings come before residuals: sharing a launch saves more than fusing LoRA's addition.
FUSIONS: dict[str, Callable[[fx.Graph], None]] = {
    "activation": fuse_activations,
    "gate": fuse_gates,
    "siblings": fuse_siblings,
    "residual": fuse_residuals,
    "norm": fuse_norms,
    "quantization": expose_quantization,
}


def fusions_for(kernel: str) -> list[str]:
    if kernel == "scaled_mm":  # It has no epilogues, so they are left to Inductor.
        return ["siblings", "norm", "quantization"]
    return [name for name in FUSIONS if name != "quantization" or kernel == "split"]


class Rewritten(NamedTuple):
    module: fx.GraphModule
    kept: list[int]  # the positions of the original inputs that it takes first
    added: list[Slot]  # and then these
    notes: list[Note]


def rewrite(
    original: fx.GraphModule, plans: Mapping[int, Plan], kernel: str, fusions: Collection[str]
) -> Rewritten:
    """Rewrite a copy of `original`. `plans` selects weights by their position among inputs."""
    module = torch_internals.copy_graph(original)
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    added = replace_linears(module, plans, kernel)
    for _, fuse in _later_passes(fusions):
        fuse(graph)
    kept = []
    for position, node in enumerate(inputs):
        if position in plans and not node.users:
            graph.erase_node(node)
        else:
            kept.append(position)
    graph.lint()
    module.recompile()
    return Rewritten(module, kept, added, [n for call in calls(graph) for n in call.meta[NOTE]])


def replay(
    original: fx.GraphModule, plans: Mapping[int, Plan], kernel: str, fusions: Collection[str]
) -> Iterator[tuple[str, fx.Graph]]:
    """Do the work of `rewrite` again, and yield each pass's name and the graph as it then is."""
    module = torch_internals.copy_graph(original)
    yield "attention", module.graph
    replace_linears(module, plans, kernel)
    yield "linears", module.graph
    for name, fuse in _later_passes(fusions):
        fuse(module.graph)
        yield name, module.graph


def _later_passes(fusions: Collection[str]) -> list[tuple[str, Callable[[fx.Graph], None]]]:
    return [("bias", fuse_biases), *(each for each in FUSIONS.items() if each[0] in fusions)]
