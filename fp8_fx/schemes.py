"""The number formats that a recipe can choose."""

from dataclasses import dataclass

E4M3_MAX = 448.0
# The smallest power of two whose scale is still a normal fp32 number.
AMAX_FLOOR = 2.0**-117
FLOAT32_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Scheme:
    quantizes_input: bool


SCHEMES = {
    "rowwise": Scheme(quantizes_input=True),
    "weight_only": Scheme(quantizes_input=False),
}


@dataclass(frozen=True)
class Setting:
    """What a recipe says about one layer."""

    scheme: str = "rowwise"
    scale_ub: float | None = None
    fast_accum: bool = True
