"""Quantize weights to suit the inputs that they will meet."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from fp8_fx.accuracy.observer import Observation, Observer
from fp8_fx.accuracy.running import aside, each_batch
from fp8_fx.compat.sharding import is_sharded, local
from fp8_fx.formats.format import Quantized, scale_for
from fp8_fx.formats.fp8 import ROWWISE, to_e4m3
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place, is_linear, is_transposed
from fp8_fx.weights.convert import add_bias, quantize_in_place
from fp8_fx.weights.packing import quantize_weight
from fp8_fx.weights.tensor import FP8Weight


class InputStatistics:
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


def observe(model: nn.Module, batches: Iterable[Any]) -> dict[Place, InputStatistics]:
    """Run the unquantized model. The keys are each weight's first user."""
    catalog = Catalog({"": model})
    observer = Observer(catalog)
    seen: dict[Place, InputStatistics] = defaultdict(InputStatistics)

    def note(product: Observation) -> Tensor:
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
        with aside(model), observer.calling(note):
            batch.run(model)
    for place, inputs in seen.items():
        if not inputs.amax.isfinite():
            raise ValueError(f"Calibration gave {place.layer!r} an input that is not finite.")
    return dict(seen)


# Doubling a scale gives the same grid again, so one octave holds every choice. None clips.
_STRETCHES = [2 ** (step / 16) for step in range(1, 16)]
_SLICE = 2**18  # elements, which keeps a CPU's temporaries in its cache
_GPU_SLICE = 2**24


def quantize_calibrated(catalog: Catalog, seen: Mapping[Place, InputStatistics]) -> None:
    skipped = defaultdict(list)
    skipped["are quantized already, and stay as they are"] = [
        place.layer for place, weight in catalog.linears() if isinstance(local(weight), FP8Weight)
    ]

    @torch.no_grad()
    def quantizer(place: Place, module: nn.Module, matrix: Tensor, setting: Setting) -> Quantized:
        quantized = quantize_weight(matrix, setting.weight_format)
        if place not in seen:
            why = _why_unseen(getattr(module, place.attribute))
            skipped[f"{why}, and get plain scales"].append(place.layer)
            return quantized
        quantized = _calibrate(quantized, module, matrix, setting, seen[place])
        progress.update()
        return quantized

    with tqdm(desc="Quantizing", total=len(seen), leave=False, unit="layer") as progress:
        quantize_in_place(catalog, quantizer)
    for fate, names in skipped.items():
        if listed := ", ".join(map(repr, names)):
            warnings.warn(f"fp8_fx cannot calibrate layers that {fate}: {listed}.", stacklevel=3)


def _why_unseen(weight: Tensor) -> str:
    if is_sharded(weight):
        return "are sharded"
    return "are stacked experts" if weight.ndim > 2 else "no batch reached"


def _calibrate(
    quantized: Quantized,
    module: nn.Module,
    matrix: Tensor,
    setting: Setting,
    inputs: InputStatistics,
) -> Quantized:
    format, importance, mean = setting.weight_format, inputs.importance, inputs.mean
    elements = _SLICE if matrix.is_cpu else _GPU_SLICE
    rows = -(-elements // (matrix.shape[1] * format.block_rows)) * format.block_rows
    shifts = []
    for start in range(0, len(matrix), rows):
        values = matrix[start : start + rows].float().contiguous()
        part = quantized.channels(start, start + len(values))
        if format == ROWWISE:
            part.scale.copy_(_best_scales(values, part.scale, importance))
            part.codes.copy_(to_e4m3(values, part.scale))
        shifts.append(((values - part.dequantize()) * mean).sum(1))
    if inputs.through_bias:
        _shift_bias(module, torch.cat(shifts), matrix.dtype)
    if setting.has_tensor_scale and inputs.amax > 0:
        scale = scale_for(inputs.amax.view(1), format.largest, setting.scale_ub)
        quantized = quantized._replace(input_scale=scale)
    return quantized


def _best_scales(values: Tensor, plain: Tensor, importance: Tensor) -> Tensor:
    """For each row, the scale whose squared errors, weighted by `importance`, sum to the least."""
    candidates = torch.cat([plain, *(plain * stretch for stretch in _STRETCHES)], 1)
    costs = []
    for scale in candidates.split(1, 1):
        error = to_e4m3(values, scale).float().mul_(scale).sub_(values)
        costs.append(error.div_(plain).square_().mul_(importance).sum(1))
    return candidates.gather(1, torch.stack(costs, 1).argmin(1, keepdim=True))


def _shift_bias(module: Any, shift: Tensor, dtype: torch.dtype) -> None:
    """A new parameter, because another layer or a saved state may share the old one."""
    if module.bias is None:
        add_bias(module, shift.to(dtype))
    else:
        shifted = (module.bias + shift).to(module.bias.dtype)
        module.bias = nn.Parameter(shifted, requires_grad=module.bias.requires_grad)
