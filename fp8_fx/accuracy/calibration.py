"""Quantize weights to suit the inputs that they will meet.

Each finished layer waits in a temporary file. So memory barely grows with the model's depth, and
the model does not change until all the work is done.
"""

import contextlib
import signal
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from tqdm import tqdm

from fp8_fx.accuracy.batches import Batch, Spool, read_batches
from fp8_fx.accuracy.fitting import experts_have_whole_blocks, fit_weight, round_plainly
from fp8_fx.accuracy.hessians import gather_hessians, gather_in_passes
from fp8_fx.accuracy.isolation import device_for, duplicate, replica_of
from fp8_fx.accuracy.search import search_width
from fp8_fx.accuracy.statistics import Inputs, observe
from fp8_fx.compat.sharding import is_sharded, local
from fp8_fx.formats.format import Quantized, as_bytes, scale_for
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place
from fp8_fx.model.recipe import RecipeLike
from fp8_fx.warning import warn
from fp8_fx.weights.convert import WeightQuantizer, add_bias, restore_changed
from fp8_fx.weights.packing import oriented, prepare
from fp8_fx.weights.selection import plan_conversion
from fp8_fx.weights.sharing import shared_scales, sharing_groups
from fp8_fx.weights.tensor import FP8Weight

_FEWEST_TOKENS = 32  # that an expert is calibrated from


@contextlib.contextmanager
def calibrated(
    model: nn.Module, recipe: RecipeLike, batches: Iterable[object], gptq: bool
) -> Iterator[WeightQuantizer]:
    """Calibrate on entry. The body installs the result, and Ctrl-C waits until it has."""
    with tempfile.TemporaryDirectory(prefix="fp8_fx-") as folder:
        with torch.inference_mode(False), torch.no_grad():
            calibration = _Calibration(replica_of(model, recipe), Path(folder), gptq)
            files, notes = calibration.run(batches)
        scales = calibration.shared_scales
        del calibration  # Its replica would keep the original weights alive.
        for note in notes:
            warn(note)

        def quantizer(
            place: Place, module: nn.Module, weight: Tensor, setting: Setting
        ) -> Quantized:
            if place not in files:
                return round_plainly(weight, setting.weight_format, scales.get(place))
            stored = safetensors.torch.load(files[place].read_bytes())
            tensors = {name: tensor.to(weight.device, copy=True) for name, tensor in stored.items()}
            if (shift := tensors.pop("bias_shift", None)) is not None:
                _shift_bias(module, shift, weight.dtype)
            return prepare(setting.weight_format.wrap(**tensors))

        with _deferring_interrupts():
            yield quantizer


class _Calibration:
    def __init__(self, replica: nn.Module, folder: Path, gptq: bool) -> None:
        self.replica, self.folder, self.gptq = replica, folder, gptq
        restore_changed(Catalog({"": replica}))
        self.catalog = Catalog({"": replica})
        self.settings = {
            place: setting for place, (setting, _) in plan_conversion(self.catalog).items()
        }
        for place in self.settings:
            if self.catalog.tensor_at(place).is_meta:
                raise ValueError(f"{place.layer!r} is on the meta device. Load its weights first.")
        self.shared_scales = shared_scales(self.catalog, self.settings)
        self.input_peaks: dict[Place, float] = {}  # for static scales
        self.files: dict[Place, Path] = {}
        self.notes: dict[str, list[str]] = defaultdict(list)  # layers, by the warning about them

    def run(self, given: Iterable[object]) -> tuple[dict[Place, Path], list[str]]:
        """The file of each calibrated weight, and the warnings to give."""
        kept = []
        # Once tokens are sorted by expert, nothing tells which of them are padding.
        has_experts = any(_is_routed(self.catalog, place) for place in self.settings)

        def batches() -> Iterator[Batch]:
            for whole in read_batches(given, "Calibrating"):
                for batch in whole.without_padding() if has_experts else [whole]:
                    batch = batch.without_cache(self.replica)
                    if self.gptq and not isinstance(given, Spool):
                        kept.append(duplicate(batch))  # A loader may reuse its tensors.
                    yield batch

        widths = {
            place: 1 if self.gptq else search_width(setting.weight_format)
            for place, setting in self.settings.items()
        }
        seen = self._usable(observe(self.replica, batches(), widths))
        self.input_peaks = {place: inputs.amax for place, inputs in seen.items()}
        for group in sharing_groups(self.catalog, self.settings):
            largest = max(self.input_peaks.get(place, 0) for place in group)
            self.input_peaks |= dict.fromkeys(group, largest)
        with tqdm(desc="Quantizing", total=len(seen), leave=False, unit="layer") as progress:

            def fit(place: Place, hessians: Mapping[int, Tensor] | None) -> None:
                self._fit(place, seen[place], hessians)
                progress.update()

            if self.gptq and isinstance(given, Spool):
                gather_in_passes(self.replica, given, seen, fit)
            elif self.gptq:
                gather_hessians(self.replica, kept, seen, fit)
            else:
                for place in seen:
                    fit(place, None)
        return self.files, [f"{note}: {', '.join(names)}." for note, names in self.notes.items()]

    def _usable(self, seen: Mapping[Place, Inputs]) -> dict[Place, Inputs]:
        """Those of `seen` that can be calibrated, in the model's order. It notes the others."""

        def skip(place: Place, fate: str) -> None:
            self._note(f"cannot calibrate layers that {fate}", place)

        for place, weight in self.catalog.linears():
            if isinstance(local(weight), FP8Weight):
                skip(place, "are quantized already, and stay as they are")
        usable = {}
        starved: dict[str, int] = {}  # how many of each layer's experts saw too few tokens
        for place, setting in self.settings.items():
            weight, inputs = self.catalog.tensor_at(place), seen.get(place, Inputs())
            shape = oriented(weight.shape, inputs.transposed)
            if is_sharded(weight):
                skip(place, "are sharded, and get plain scales")
                continue
            if not experts_have_whole_blocks(shape, setting.weight_format, inputs):
                skip(place, "have a block or a rotation across two experts, and get plain scales")
                continue
            if inputs.experts > 1 or _is_routed(self.catalog, place):
                inputs.matrices = {
                    expert: moments
                    for expert, moments in inputs.matrices.items()
                    if moments.count >= _FEWEST_TOKENS
                }
                count = len(weight) if weight.ndim > 2 else inputs.experts
                starved[place.layer] = count - len(inputs.matrices)
            elif not inputs.matrices:
                skip(place, "no batch reached, and get plain scales")
            if self.gptq and getattr(self.catalog.modules[place.path], "bias", None) is None:
                inputs.through_bias = False
            if inputs.matrices:
                usable[place] = inputs
        if total := sum(starved.values()):
            note = (
                f"fp8_fx gives plain scales to {total} matrices of experts that saw fewer than "
                f"{_FEWEST_TOKENS} tokens"
            )
            self.notes[note] = [f"{count} in {name!r}" for name, count in starved.items() if count]
        return usable

    def _fit(self, place: Place, inputs: Inputs, hessians: Mapping[int, Tensor] | None) -> None:
        setting, weight = self.settings[place], self.catalog.tensor_at(place).detach()
        format, device = setting.weight_format, device_for(weight)
        weight = (weight.mT if inputs.transposed else weight).to(device)
        with torch.autocast(device.type, enabled=False):
            quantized, fell_back = fit_weight(
                weight, format, inputs, hessians, self.shared_scales.get(place)
            )
        if fell_back:
            self._note("keeps plain rounding where GPTQ's error was larger", place)
        if hessians is not None and hessians.keys() < inputs.matrices.keys():
            self._note("keeps plain rounding where GPTQ's second run went another way", place)
        tensors = quantized.map(as_bytes).tensors
        if inputs.through_bias:
            error = quantized.dequantize().neg_().add_(weight)
            tensors["bias_shift"] = error.mul_(inputs.matrices[0].mean.to(device)).sum(1)
        if setting.has_tensor_scale and self.input_peaks[place] > 0:
            largest = torch.tensor([self.input_peaks[place]], dtype=torch.float32, device=device)
            tensors["input_scale"] = scale_for(largest, format.largest, setting.scale_ub)
        self.files[place] = self.folder / f"{len(self.files)}.safetensors"
        self.files[place].write_bytes(safetensors.torch.save(tensors))

    def _note(self, what: str, place: Place) -> None:
        if repr(place.layer) not in (names := self.notes[f"fp8_fx {what}"]):
            names.append(repr(place.layer))


def _is_routed(catalog: Catalog, place: Place) -> bool:
    return catalog.tensor_at(place).ndim > 2 or "experts" in place.layer.split(".")


@torch.no_grad()
def _shift_bias(module: nn.Module, shift: Tensor, dtype: torch.dtype) -> None:
    """A new parameter, because another layer or a saved state may share the old one."""
    bias = module.bias
    if isinstance(bias, Tensor):
        module.bias = nn.Parameter((bias + shift).to(bias.dtype), bias.requires_grad)
    else:
        add_bias(module, shift.to(dtype))


@contextlib.contextmanager
def _deferring_interrupts() -> Iterator[None]:
    handler, caught = signal.getsignal(signal.SIGINT), []
    # Only the main thread is interrupted, and a handler from outside Python cannot be put back.
    if threading.current_thread() is not threading.main_thread() or handler is None:
        yield
        return
    signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            signal.raise_signal(signal.SIGINT)
