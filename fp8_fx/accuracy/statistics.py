"""One pass over the calibration batches, for a few numbers about each input channel."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fp8_fx.accuracy.batches import Batch
from fp8_fx.accuracy.isolation import device_for, isolated
from fp8_fx.accuracy.observer import Observation, Observer
from fp8_fx.model.catalog import Catalog, Place, is_linear, is_transposed


class Moments:
    """Running sums over the tokens that met one matrix. They stay on the CPU."""

    def __init__(self) -> None:
        self.count = 0
        self.amax = 0.0
        self.sums = torch.zeros((), dtype=torch.float64, device="cpu")  # [K]
        # [K / width, width, width]: within groups of neighbouring inputs
        self.products = torch.zeros_like(self.sums)

    def add(self, rows: Tensor, width: int) -> None:
        self.count += len(rows)
        self.amax = max(self.amax, float(rows.abs().amax().nan_to_num(torch.inf, torch.inf)))
        rows = rows.to(device_for(rows)).double()
        groups = rows.unflatten(1, (-1, width)).transpose(0, 1)
        products = groups.square().sum(1, keepdim=True) if width == 1 else groups.mT @ groups
        self.sums = self.sums + rows.sum(0).cpu()
        self.products = self.products + products.cpu()

    @property
    def mean(self) -> Tensor:
        return (self.sums / self.count).float()

    def local_hessians(self, centered: bool, unit: float) -> Tensor:
        """The groups' pieces of XᵀX, with X divided by `unit`, and less its mean if `centered`."""
        sums = self.sums.view(len(self.products), -1, 1)
        hessians = self.products - sums * sums.mT / self.count if centered else self.products
        return (hessians / (unit or 1) ** 2).float()


@dataclass(eq=False)
class Inputs:
    """What met one weight."""

    # By expert. An ordinary weight has only number 0.
    matrices: dict[int, Moments] = field(default_factory=lambda: defaultdict(Moments))
    experts: int = 1  # how many it has, reached or not
    transposed: bool = False  # Its module stores it as [inputs, outputs].
    sources: list[int] = field(default_factory=list)  # of each product. Siblings have the same.
    amax: float = 0.0  # over all its matrices, which share a static input scale
    through_bias: bool = True  # Every product used the whole weight and its module's bias.


def is_as_stored(catalog: Catalog, product: Observation) -> bool:
    """A tied decoder reads the weight the other way, and meets it with other channels."""
    place = product.selected.users[0]
    return product.transposed == is_transposed(catalog.modules[place.path], place.attribute)


def tokens_of(product: Observation, batch: Batch) -> dict[int, Tensor]:
    """The rows that met each matrix that any did."""
    routed = product.selected.has_experts
    found = product.tokens_by_expert() if routed else {0: batch.tokens(product.x)}
    return {expert: rows for expert, rows in found.items() if len(rows)}


def observe(
    model: nn.Module, batches: Iterable[Batch], widths: Mapping[Place, int]
) -> dict[Place, Inputs]:
    """Run the unquantized model. `widths` names the weights to observe, by their first users."""
    catalog = Catalog({"": model})
    observer = Observer(catalog, offload=True)
    seen: dict[Place, Inputs] = defaultdict(Inputs)

    def note(product: Observation) -> Tensor:
        first, *others = product.selected.users
        if first not in widths or not is_as_stored(catalog, product):
            return product.exact
        inputs, module = seen[first], catalog.modules[first.path]
        biased = is_linear(module) and product.bias is getattr(module, "bias", False)
        inputs.through_bias &= biased and product.whole and not others
        inputs.sources.append(product.source)
        inputs.experts, inputs.transposed = product.expert_count, product.transposed
        for expert, rows in tokens_of(product, batch).items():
            inputs.matrices[expert].add(rows, widths[first])
            inputs.amax = max(inputs.amax, inputs.matrices[expert].amax)
            if inputs.amax == torch.inf:
                raise ValueError(f"Calibration gave {first.layer!r} an input that is not finite.")
        return product.exact

    for batch in batches:
        with isolated(model), observer.calling(note):
            batch.run(model)
    return dict(seen)
