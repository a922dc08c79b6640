"""Hand a rewritten graph to Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fp8_fx import torch_internals
from fp8_fx.choice.store import source_hash
from fp8_fx.passes.pipeline import Rewritten


def lower(
    rewritten: Rewritten, inputs: Sequence[Any], packed: Sequence[Tensor], options: dict[str, Any]
) -> Callable[..., Any]:
    """`inputs` are examples of the original graph's inputs, and `packed` of the added ones."""
    examples = [inputs[position] for position in rewritten.kept]
    examples += map(torch_internals.as_static_example, packed)
    # Inductor may edit the graph it gets, and the report shows ours.
    module = torch_internals.copy_graph(rewritten.module)
    # Its caches know our ops by name only, but hold what they decomposed into.
    with torch_internals.cache_tag(f"fp8_fx {source_hash()}"):
        return torch_internals.inductor(module, examples, options)
