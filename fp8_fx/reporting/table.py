"""The totals and the rows that the text and the page both show."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fp8_fx.model.records import Layer, OutputError
from fp8_fx.tuning.cost import Prediction


class Totals(NamedTuple):
    rewritten: int
    left_alone: int
    weight_share: float  # of all layers' weights, in quantized layers
    flop_share: float  # the same of the FLOPs in graphs, or without graphs `weight_share`
    bytes_before: int  # of the quantized layers' weights
    bytes_after: int
    bytes_held: int  # of originals that are in memory beside their quantized copies


def totals(layers: Sequence[Layer]) -> Totals:
    rewritten = [layer for layer in layers if layer.scheme]
    names = {layer.name for layer in layers}
    # A product of two activations is listed, and has no weight.
    distinct = [layer for layer in layers if layer.shares_with not in names and layer.bytes_before]
    quantized = [layer for layer in distinct if layer.scheme]
    weights = sum(math.prod(layer.shape) for layer in distinct)
    flops = sum(layer.flops for layer in layers)
    share = sum(math.prod(layer.shape) for layer in quantized) / max(weights, 1)
    return Totals(
        rewritten=len(rewritten),
        left_alone=len(layers) - len(rewritten),
        weight_share=share,
        flop_share=sum(layer.flops for layer in rewritten) / flops if flops else share,
        bytes_before=sum(layer.bytes_before for layer in quantized),
        bytes_after=sum(layer.bytes_after for layer in quantized),
        bytes_held=sum(layer.bytes_before for layer in quantized if layer.keeps_original),
    )


def quantized_to(layers: Iterable[Layer]) -> str:
    """Such as "quantized to rowwise and nvfp4", with the commonest scheme first."""
    counts = Counter(layer.scheme for layer in layers if layer.scheme)
    schemes = [scheme for scheme, _ in counts.most_common()]
    if len(schemes) > 2:
        return f"quantized to {len(schemes)} schemes"
    return f"quantized to {' and '.join(schemes)}" if schemes else "quantized"


def percent(share: float) -> str:
    """Never 0% or 100% unless it is exactly that."""
    if 0 < share < 1:
        share = min(max(share, 0.01), 0.99)
    return f"{share:.0%}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.4g} {unit}"
        count /= 1000
    return f"{count:.4g} GB"


def output_text(error: OutputError) -> str:
    divergence = "" if error.kl is None else f"KL {error.kl:.3g} nats a token, "
    return f"{divergence}SNR {error.snr:.1f} dB"


def own_prediction(layer: Layer) -> Prediction | None:
    """A layer that is on no GPU has an H100's, which must not pass for this machine's."""
    return layer.prediction if layer.device.type == "cuda" else None


class Row(NamedTuple):
    """Layers that differ only in block indices."""

    name: str
    layers: list[Layer]

    @property
    def first(self) -> Layer:
        return self.layers[0]

    @property
    def shape(self) -> str:
        return " × ".join(map(str, self.first.shape))

    @property
    def key(self) -> str:
        first, *others = dict.fromkeys(layer.key for layer in self.layers)
        return (first or "") + (f" and {len(others)} more" if others else "")

    @property
    def kernel(self) -> str:
        return self.first.kernel or ("has not run" if self.first.scheme else "")

    @property
    def speedup(self) -> str:
        found = own_prediction(self.first)
        return f"{found.speedup_1:.1f}× / {found.speedup_4096:.1f}×" if found else ""

    @property
    def payoff(self) -> str:
        prediction = own_prediction(self.first)
        tokens = prediction.break_even if prediction else 1
        return {None: "will not pay off", 1: ""}.get(tokens, f"pays from {tokens} tokens")

    @property
    def snr(self) -> str:
        ratios = [layer.snr for layer in self.layers if layer.snr is not None]
        if not ratios or any(map(math.isnan, ratios)):
            return "nan" if ratios else ""
        return "–".join(dict.fromkeys(f"{ratio:.0f}" for ratio in (min(ratios), max(ratios))))


def fold(layers: Sequence[Layer]) -> list[Row]:
    """Fold one index at a time, so that `layers.{0-3,7}.experts.{0-63}` means just what it says."""
    groups = [(tuple(layer.name.split(".")), [layer]) for layer in layers]
    places = {at for parts, _ in groups for at, part in enumerate(parts) if is_index(part)}
    for at in sorted(places, reverse=True):
        alike = defaultdict(list)
        for parts, members in groups:
            foldable = at < len(parts) and is_index(parts[at])
            rest = (*parts[:at], None, *parts[at + 1 :]) if foldable else parts
            alike[rest, _looks(members[0])].append((parts, members))
        groups = [_merged(foldable_groups, at) for foldable_groups in alike.values()]
    return [Row(".".join(parts) or "(model)", members) for parts, members in groups]


def is_index(part: str) -> bool:
    return part.isdecimal() and str(int(part)) == part


def _looks(layer: Layer) -> tuple[object, ...]:
    return layer.shape, layer.scheme, layer.fused, layer.kernel, layer.prediction, layer.reason


Group = tuple[tuple[str, ...], list[Layer]]


def _merged(groups: list[Group], at: int) -> Group:
    if len(groups) == 1:
        return groups[0]
    first, indices = groups[0][0], _ranges({int(parts[at]) for parts, _ in groups})
    members = [layer for _, layers in groups for layer in layers]
    return (*first[:at], f"{{{indices}}}", *first[at + 1 :]), members


def _ranges(numbers: set[int]) -> str:
    starts = sorted(n for n in numbers if n - 1 not in numbers)
    stops = sorted(n for n in numbers if n + 1 not in numbers)
    return ",".join(f"{a}" if a == b else f"{a}-{b}" for a, b in zip(starts, stops, strict=True))


def reasons(rows: Iterable[Row]) -> dict[tuple[str, str, str | None], list[str]]:
    """The names of the rows, by verdict, reason and remedy."""
    found = defaultdict(list)
    for row in rows:
        if row.first.reason:
            verdict = "Quantized with a limit" if row.first.scheme else "Left alone"
            found[verdict, row.first.reason, row.first.remedy].append(row.name)
    return found


def prediction_cards(layers: Iterable[Layer]) -> str:
    predictions = filter(None, map(own_prediction, layers))
    return ", ".join(sorted({prediction.card for prediction in predictions}))


def prediction_note(layers: Sequence[Layer]) -> str:
    if cards := prediction_cards(layers):
        return f"Speed-ups are predictions for 1 / 4096 tokens against bf16 on {cards}."
    if any(layer.scheme and layer.device.type == "cpu" for layer in layers):
        return "Speed-ups are predicted only on a GPU. To measure them here, run fp8-fx check."
    return ""


def noisiest(layers: Iterable[Layer]) -> list[Layer]:
    """The three with the lowest measured SNR. One that is not a number counts as the lowest."""

    def rank(layer: Layer) -> float:
        return -math.inf if layer.snr is None or math.isnan(layer.snr) else layer.snr

    return sorted((layer for layer in layers if layer.snr is not None), key=rank)[:3]
