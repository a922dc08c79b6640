"""The number formats that a recipe can choose.

Every format is `value = code * block * scale`: one fp32 scale for each row, and in some formats
a further scale for each block of a row.
"""

from dataclasses import dataclass, replace

E4M3_MAX = 448.0
E2M1_MAX = 6.0
# The smallest power of two whose scale is still a normal fp32 number.
AMAX_FLOOR = 2.0**-117
FLOAT32_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Scheme:
    weight_only: str  # the scheme that keeps these weights and leaves the input alone
    quantizes_input: bool = True
    per_tensor: bool = False  # All rows have the same scale. The input's may be static.
    block: int = 0  # how many inputs share a block scale
    block_rows: int = 1  # how many output channels do
    bits: int = 8  # Four-bit codes have e4m3 block scales, and eight-bit codes have fp32 ones.

    @property
    def limit(self) -> float:
        """The largest magnitude, in units of the row's scale."""
        return E4M3_MAX * (E2M1_MAX if self.bits == 4 else 1)

    def blocks_in(self, depth: int) -> int:
        return -(-depth // self.block) if self.block else 0


_BLOCKWISE = Scheme("blockwise_weight_only", block=128, block_rows=128)
_NVFP4 = Scheme("nvfp4_weight_only", per_tensor=True, block=16, bits=4)
SCHEMES = {
    "rowwise": Scheme("weight_only"),
    "tensorwise": Scheme("weight_only", per_tensor=True),
    "blockwise": _BLOCKWISE,
    "nvfp4": _NVFP4,
    "weight_only": Scheme("weight_only", quantizes_input=False),
    "blockwise_weight_only": replace(_BLOCKWISE, quantizes_input=False),
    "nvfp4_weight_only": replace(_NVFP4, quantizes_input=False),
}


@dataclass(frozen=True)
class Setting:
    """What a recipe says about one layer."""

    scheme: str = "rowwise"
    scale_ub: float | None = None
    fast_accum: bool = True
    ue8m0: bool = False  # Block scales are powers of two.

    @property
    def storage(self) -> tuple[bool, int, bool]:
        """Equal for settings that quantize a weight alike."""
        return SCHEMES[self.scheme].per_tensor, SCHEMES[self.scheme].block, self.ue8m0
