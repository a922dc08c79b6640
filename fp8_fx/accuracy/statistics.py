"""What calibration needs to know of each layer's inputs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fp8_fx.accuracy.batches import each_batch
from fp8_fx.accuracy.stand_in import aside
from fp8_fx.accuracy.tap import Product, Tap
from fp8_fx.catalog import Catalog, Place, is_linear, is_transposed


class Inputs:
    """Running figures over the tokens that met one weight."""

    def __init__(self) -> None:
        self.count = 0
        self.sums: Any = 0  # of each channel's values, and of their squares
        self.amax: Any = None
        self.through_bias = True  # Every product used the whole weight and its module's bias.

    def add(self, rows: Tensor) -> None:
        rows = rows.double()
        self.count += len(rows)
        self.sums = self.sums + torch.stack([rows.sum(0), rows.square().sum(0)])
        amax = rows.abs().amax().float()
        self.amax = amax if self.amax is None else self.amax.maximum(amax)

    @property
    def mean(self) -> Tensor:
        return (self.sums[0] / self.count).float()

    @property
    def importance(self) -> Tensor:
        """Each channel's mean square, less the part whose error a bias can take back."""
        mean, squares = self.sums / self.count
        energy = (squares - mean.square()).clamp(min=0) if self.through_bias else squares
        return (energy / energy.amax().clamp(min=torch.finfo().tiny)).float()


def observe(model: nn.Module, batches: Iterable[Any]) -> dict[Place, Inputs]:
    """Run the unquantized model. The keys are each weight's first user."""
    catalog = Catalog({"": model})
    tap = Tap(catalog)
    seen: dict[Place, Inputs] = defaultdict(Inputs)

    def note(product: Product) -> Tensor:
        first, *others = product.selected.users
        rows, module = batch.tokens(product.x), catalog.modules[first.path]
        # A tied decoder reads the weight the other way, and meets it with other channels.
        as_stored = product.transposed == is_transposed(module)
        if len(rows) and product.selected.weight.ndim == 2 and as_stored:
            biased = is_linear(module) and product.bias is getattr(module, "bias", False)
            seen[first].add(rows)
            seen[first].through_bias &= biased and product.whole and not others
        return product.exact

    for batch in each_batch(batches, "Calibrating"):
        with aside(model), tap.calling(note):
            batch.run(model)
    for place, inputs in seen.items():
        if not inputs.amax.isfinite():
            raise ValueError(f"Calibration gave {place.layer!r} an input that is not finite.")
    return dict(seen)
