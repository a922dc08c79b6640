"""e4m3 codes with one fp32 scale for each row, or for the whole tensor."""

from dataclasses import dataclass

from torch import Tensor

from fp8_fx.formats.format import E4M3, Element, Format, Quantized, scale_for

# Doubling a scale gives the same grid of e4m3 values again, so one octave holds every choice.
STRETCHES = [2 ** (step / 16) for step in range(16)]


def to_e4m3(values: Tensor, scale: Tensor) -> Tensor:
    """Rounded to nearest even, and saturating."""
    return (values * scale.reciprocal()).clamp_(-E4M3.largest, E4M3.largest).to(E4M3.dtype)


@dataclass(frozen=True, kw_only=True)
class FP8(Format):
    kernels = tensor_cores = "fp8"
    has_scaled_mm = True
    options = ("per_tensor",)
    code: Element = E4M3

    def encode(self, values: Tensor, scale: Tensor | None, scale_ub: float | None) -> Quantized:
        if scale is None:
            scale = scale_for(values.abs().amax(-1, keepdim=True), self.largest, scale_ub)
        return Quantized(self, to_e4m3(values, scale), scale)

    def scale_candidates(self, plain: Quantized) -> list[Quantized]:
        if self.per_tensor:
            return [plain]
        return [plain._replace(scale=plain.scale * stretch) for stretch in STRETCHES]


ROWWISE, TENSORWISE = FP8(), FP8(per_tensor=True)
