"""The schemes that a recipe can name: each is a format for weights, and one for inputs."""

import functools
from dataclasses import dataclass, replace

from fp8_fx.formats.blockwise import BLOCKWISE_INPUT, BLOCKWISE_WEIGHT
from fp8_fx.formats.format import Format
from fp8_fx.formats.fp8 import ROWWISE, TENSORWISE
from fp8_fx.formats.mx import MXFP8
from fp8_fx.formats.nvfp4 import NVFP4


@dataclass(frozen=True)
class Scheme:
    weights: Format
    inputs: Format | None  # None leaves them unquantized
    weight_only: str  # the scheme that keeps these weights and leaves the inputs alone

    def __post_init__(self) -> None:
        if self.inputs not in (None, replace(self.weights, block_rows=1)):
            raise ValueError(f"{self}: each token needs the format of one row of the weight.")


SCHEMES = {
    "rowwise": Scheme(ROWWISE, ROWWISE, "weight_only"),
    "tensorwise": Scheme(TENSORWISE, TENSORWISE, "weight_only"),
    "blockwise": Scheme(BLOCKWISE_WEIGHT, BLOCKWISE_INPUT, "blockwise_weight_only"),
    "nvfp4": Scheme(NVFP4, NVFP4, "nvfp4_weight_only"),
    "mxfp8": Scheme(MXFP8, MXFP8, "mxfp8_weight_only"),
    "weight_only": Scheme(ROWWISE, None, "weight_only"),
    "blockwise_weight_only": Scheme(BLOCKWISE_WEIGHT, None, "blockwise_weight_only"),
    "nvfp4_weight_only": Scheme(NVFP4, None, "nvfp4_weight_only"),
    "mxfp8_weight_only": Scheme(MXFP8, None, "mxfp8_weight_only"),
}


@dataclass(frozen=True)
class Setting:
    """What a recipe says about one layer."""

    scheme: str = "rowwise"
    scale_ub: float | None = None
    fast_accum: bool = True
    ue8m0: bool = False  # Block scales are powers of two.

    @property
    def weight_format(self) -> Format:
        return _with_options(SCHEMES[self.scheme].weights, self.ue8m0)

    @property
    def input_format(self) -> Format | None:
        plain = SCHEMES[self.scheme].inputs
        return plain and _with_options(plain, self.ue8m0)

    @property
    def has_tensor_scale(self) -> bool:
        """Whether all of an input shares one scale, which may then be static."""
        return self.input_format is not None and self.input_format.per_tensor

    def weight_only(self) -> "Setting":
        return replace(self, scheme=SCHEMES[self.scheme].weight_only, scale_ub=None)


@functools.cache
def _with_options(format: Format, ue8m0: bool) -> Format:
    return replace(format, ue8m0=True) if ue8m0 else format  # type: ignore[call-arg]
