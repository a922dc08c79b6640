"""The schemes that a recipe can name: each is a format for weights, and one for inputs."""

import functools
from dataclasses import asdict, dataclass, replace
from typing import Any

from fp8_fx.formats.blockwise import BLOCKWISE_INPUT, BLOCKWISE_WEIGHT
from fp8_fx.formats.format import Format
from fp8_fx.formats.fp8 import ROWWISE, TENSORWISE
from fp8_fx.formats.int8 import PLAIN_INT8, ROTATED_INT8
from fp8_fx.formats.mx import MXFP4, MXFP8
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
    "mxfp4": Scheme(MXFP4, MXFP4, "mxfp4_weight_only"),
    "int8": Scheme(ROTATED_INT8, ROTATED_INT8, "int8_weight_only"),
    "weight_only": Scheme(ROWWISE, None, "weight_only"),
    "blockwise_weight_only": Scheme(BLOCKWISE_WEIGHT, None, "blockwise_weight_only"),
    "nvfp4_weight_only": Scheme(NVFP4, None, "nvfp4_weight_only"),
    "mxfp8_weight_only": Scheme(MXFP8, None, "mxfp8_weight_only"),
    "mxfp4_weight_only": Scheme(MXFP4, None, "mxfp4_weight_only"),
    # With no quantizer, nothing would rotate the input.
    "int8_weight_only": Scheme(PLAIN_INT8, None, "int8_weight_only"),
}


@dataclass(frozen=True)
class Setting:
    """What a recipe says about one layer."""

    scheme: str = "rowwise"
    scale_ub: float | None = None
    fast_accum: bool = True
    ue8m0: bool = False  # Block scales are powers of two.
    rotate: bool = True  # if the scheme has a rotation

    @property
    def weight_format(self) -> Format:
        return _with_options(SCHEMES[self.scheme].weights, self.ue8m0, self.rotate)

    @property
    def input_format(self) -> Format | None:
        format = SCHEMES[self.scheme].inputs
        return None if format is None else _with_options(format, self.ue8m0, self.rotate)

    @property
    def has_tensor_scale(self) -> bool:
        """Whether all of an input shares one scale, which may then be static."""
        return self.input_format is not None and self.input_format.per_tensor

    def as_dict(self) -> dict[str, Any]:
        """For files. They name `rotate` only where it is off, so older releases read the rest."""
        fields = asdict(self)
        if self.rotate:
            del fields["rotate"]
        return fields

    def weight_only(self) -> "Setting":
        return replace(self, scheme=SCHEMES[self.scheme].weight_only, scale_ub=None)


@functools.cache
def _with_options(format: Format, ue8m0: bool, rotate: bool) -> Format:
    """Only options that differ from their defaults are set, since most formats have neither."""
    changes: dict[str, Any] = {}
    if ue8m0:
        changes["ue8m0"] = True
    if not rotate:
        changes["rotate"] = False
    return replace(format, **changes)
