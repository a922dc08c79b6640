"""A second pass over the batches, for the XᵀX of each layer's inputs, a block at a time.

Those of a whole model take more memory than its weights. So every batch runs the model's own
`forward`, and pauses at each block until the others have got there. The first pass has counted
each weight's products, and after the last of them its Hessian is handed on and freed. Where the
blocks begin therefore decides only how much memory is used, and never the result.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor, nn

from fp8_fx.accuracy.batches import Batch
from fp8_fx.accuracy.isolation import device_for, isolated, replica_of
from fp8_fx.accuracy.lockstep import Enter, in_lockstep
from fp8_fx.accuracy.observer import Observation, Observer
from fp8_fx.accuracy.statistics import Inputs, is_as_stored, tokens_of
from fp8_fx.compat.tensors import version
from fp8_fx.model.catalog import Catalog, Place

_BAND = 256  # rows of a Hessian that one product adds to
_BYTES_IN_A_PASS = 4 * 2**30


class _Siblings:
    """Weights that meet the same inputs, and the sums that they share."""

    def __init__(self, places: list[Place], inputs: Inputs, block: int) -> None:
        self.places, self.inputs, self.block = places, inputs, block
        self.products_left = len(inputs.sources)
        self.hessians: dict[int, Tensor] = {}  # by expert

    def add(self, expert: int, rows: Tensor) -> None:
        moments, device = self.inputs.matrices[expert], device_for(rows)
        rows = rows.to(device).float()
        if self.inputs.through_bias:  # The bias takes back the error of the mean.
            rows = rows - moments.mean.to(device)
        rows = rows / (self.inputs.amax or 1)  # so that no sum overflows
        if expert not in self.hessians:
            self.hessians[expert] = rows.new_zeros(rows.shape[1], rows.shape[1])
        hessian = self.hessians[expert] = self.hessians[expert].to(device)
        for start in range(0, len(hessian), _BAND):  # It is symmetric, so half the work will do.
            stop = start + _BAND
            hessian[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])

    def finish(self) -> dict[int, Tensor]:
        """The whole Hessians, which it then forgets. A paused batch may still refer to `self`."""
        hessians, self.hessians = self.hessians, {}
        for hessian in hessians.values():
            for start in range(_BAND, len(hessian), _BAND):
                band = slice(start, start + _BAND)
                hessian[:start, band] = hessian[band, :start].T
        return hessians


def _block_of(layer: str) -> str:
    """The innermost numbered module around a layer, or else the layer itself."""
    numbered = re.match(r"(.*\.)?\d+(?=\.|$)", layer)
    return numbered[0] if numbered else layer


def _group_siblings(seen: Mapping[Place, Inputs]) -> dict[Place, _Siblings]:
    """By the first of each group."""
    groups = defaultdict(list)
    for place, inputs in seen.items():
        routed = inputs.experts > 1  # Two such weights may share one input out differently.
        key = place if routed else (inputs.through_bias, *inputs.sources)
        groups[key].append(place)
    blocks: dict[str, int] = {}
    found = {}
    for places in groups.values():
        block = blocks.setdefault(_block_of(places[0].layer), len(blocks))
        found[places[0]] = _Siblings(places, seen[places[0]], block)
    return found


def _finish_and_use(
    siblings: _Siblings, use: Callable[[Place, Mapping[int, Tensor]], None]
) -> None:
    hessians = siblings.finish()
    for place in siblings.places:
        use(place, hessians)


def _adding(
    catalog: Catalog, pending: Mapping[Place, _Siblings], batch: Batch, enter: Enter
) -> Callable[[Observation], Tensor]:
    def note(product: Observation) -> Tensor:
        siblings = pending.get(product.selected.users[0])
        if siblings is not None and is_as_stored(catalog, product):
            enter(siblings.block)
            for expert, rows in tokens_of(product, batch).items():
                if expert in siblings.inputs.matrices:
                    siblings.add(expert, rows)
            siblings.products_left -= 1
        return product.exact

    return note


def gather_in_passes(
    model: nn.Module,
    batches: Iterable[Batch],
    seen: Mapping[Place, Inputs],
    use: Callable[[Place, Mapping[int, Tensor]], None],
) -> None:
    """`gather_hessians` for batches that are too many to pause at once, such as denoising steps.

    They run one after another, and again for each few gigabytes of Hessians.
    """
    catalog, waiting = Catalog({"": model}), list(_group_siblings(seen).items())
    while waiting:
        pending, size = {}, 0
        while waiting and size < _BYTES_IN_A_PASS:
            first, siblings = waiting.pop(0)
            pending[first] = siblings
            size += sum(4 * len(sums.mean) ** 2 for sums in siblings.inputs.matrices.values())
        observer = Observer(catalog, offload=True)
        for batch in batches:
            with (
                isolated(model),
                observer.calling(_adding(catalog, pending, batch, lambda _: None)),
            ):
                batch.run(model)
        for siblings in pending.values():
            _finish_and_use(siblings, use)


def gather_hessians(
    model: nn.Module,
    batches: Sequence[Batch],
    seen: Mapping[Place, Inputs],
    use: Callable[[Place, Mapping[int, Tensor]], None],
) -> None:
    """Call `use` once for each weight of `seen`, with its Hessians by expert.

    `model` has run these batches before, and `seen` is in the order of its modules.
    """
    catalog = Catalog({"": model})
    pending = _group_siblings(seen)
    # Batches take turns, so what a model stores during `forward` must not be shared between them.
    constants = [buffer for buffer in model.buffers() if not version(buffer)]

    def run(replica: nn.Module, batch: Batch, enter: Enter) -> None:
        with Observer(catalog, offload=True).calling(_adding(catalog, pending, batch, enter)):
            batch.run(replica)

    def hand_on(first: Place) -> None:
        _finish_and_use(pending.pop(first), use)

    runs = [functools.partial(run, replica_of(model, None, constants), batch) for batch in batches]
    with isolated(model), contextlib.closing(in_lockstep(runs)) as blocks:
        for _ in blocks:
            for first, siblings in list(pending.items()):
                if siblings.products_left <= 0:
                    hand_on(first)
                for expert, hessian in siblings.hessians.items():  # Its block will run again.
                    siblings.hessians[expert] = hessian.cpu()
            if not pending:
                break
    for first in list(pending):  # A model that draws random numbers may have gone another way.
        hand_on(first)
