"""What a number format is, and the tensors of a matrix that is quantized in one.

Every format stores `value = code * block scale * row scale`. Some have no block scales.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# The smallest power of two whose e4m3 scale is still a normal fp32 number.
AMAX_FLOOR = 2.0**-117


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


@dataclass(frozen=True)
class Element:
    """The number type of codes or of block scales."""

    name: str
    dtype: torch.dtype  # of a tensor that holds such numbers
    largest: float
    packing: int = 1  # numbers in one element of that tensor
    # From and to fp32. A copy into the tensor does whatever rounding `encode` leaves undone.
    encode: Callable[[Tensor], Tensor] = field(default=Tensor.float, compare=False, repr=False)
    decode: Callable[[Tensor], Tensor] = field(default=Tensor.float, compare=False, repr=False)
    # For codes: the nearest one to each fp32 number, also in fp32. It saturates.
    nearest: Callable[[Tensor], Tensor] = field(default=Tensor.float, compare=False, repr=False)
    # For 8-bit codes: the smallest byte that is no finite number, and all above it are neither.
    # The same holds for the bytes that have the sign bit too.
    first_non_finite: int | None = field(default=None, compare=False, repr=False)

    @property
    def is_float8(self) -> bool:
        return is_float8(self.dtype)

    @property
    def is_integer(self) -> bool:
        """Whether codes are whole numbers, whose products add up exactly."""
        return self.dtype == torch.int8


def nearest_float(values: Tensor, mantissa_bits: int, tiny: float, largest: float) -> Tensor:
    """Round fp32 numbers to a small float type, whose smallest normal number is `tiny`.

    It is several times faster than making codes and reading them, which a search cannot afford.
    """
    values = values.clamp(-largest, largest)
    power_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32)  # the exponent
    step = power_of_two.clamp_(min=tiny).mul_(2.0**-mantissa_bits)
    return values.div_(step).round_().mul_(step)


def _nearest_e4m3(values: Tensor) -> Tensor:
    return nearest_float(values, 3, 2.0**-6, E4M3.largest)


E4M3: Element = Element(
    "e4m3", torch.float8_e4m3fn, 448.0, nearest=_nearest_e4m3, first_non_finite=0x7F
)
FLOAT32 = Element("fp32", torch.float32, torch.finfo(torch.float32).max)


@dataclass(frozen=True, kw_only=True)
class Format:
    """A layout. Each subclass adds the reference arithmetic that fills it."""

    kernels: ClassVar[str]  # the module in `kernels/triton/formats` that has its Triton code
    tensor_cores: ClassVar[str]  # the kind that multiplies its codes as they are
    # If it is microscaled, the 16-bit type that holds any code times its block scale.
    exact_dtype: ClassVar[torch.dtype] = torch.bfloat16
    # A weight-only main loop shrinks its codes by this, so that a sum overflows only where the
    # result does.
    weight_only_gain: ClassVar[float] = 2.0**24
    # `scale_candidates` multiplies a per-tensor scale by this.
    search_headroom: ClassVar[float] = 1.0
    has_scaled_mm: ClassVar[bool] = False  # `torch._scaled_mm` takes it as it is.
    takes_packed_input: ClassVar[bool] = False  # Its layers also take codes with block scales.
    # The fields that its arithmetic and its kernels allow to differ from their defaults.
    options: ClassVar[tuple[str, ...]] = ()

    code: Element
    block_scale: Element | None = None
    block_size: int = 0  # how many inputs share a block scale
    block_rows: int = 1  # how many rows do
    per_tensor: bool = False  # All rows have the same row scale. An input's may be static.

    def __post_init__(self) -> None:
        fixed = {known.name: known.default for known in fields(self)}
        for name, default in fixed.items():
            if name not in self.options and getattr(self, name) != default:
                raise ValueError(f"{type(self).__name__} has no arithmetic for another {name}.")

    def encode(self, values: Tensor, scale: Tensor | None, scale_ub: float | None) -> "Quantized":
        """`values` are fp32. A per-tensor format gets its `scale`, repeated for each row."""
        raise NotImplementedError

    def quantize(
        self, values: Tensor, *, scale: Tensor | None = None, scale_ub: float | None = None
    ) -> "Quantized":
        """`scale` replaces the one that a per-tensor format would take from `values`."""
        values = values.float()
        if not self.per_tensor:
            return self.encode(values, None, scale_ub)
        scale = self.tensor_scale(values, scale_ub) if scale is None else scale
        values = values.where(values.isfinite(), math.nan)  # Infinity must not saturate.
        return self.encode(values, unit_scales(values) * scale, scale_ub)

    def scale_candidates(self, plain: "Quantized") -> list["Quantized"]:
        """`plain` with each set of scales that a search should try. Their codes mean nothing.

        They differ only in their finest scales, so a search may mix them. The first wins ties.
        """
        return [plain]

    def tensor_scale(self, values: Tensor, scale_ub: float | None = None) -> Tensor:
        """One scale, shaped [1]. It ignores NaN and infinity, so that they spoil only their row."""
        amax = values.abs().nan_to_num(0, 0).amax() if values.numel() else values.new_zeros(())
        return scale_for(amax.float().view(1), self.largest, scale_ub)

    @property
    def largest(self) -> float:
        """The magnitude to which a scale maps the maximum that it is taken from."""
        if self.per_tensor and self.block_scale:
            return self.code.largest * self.block_scale.largest
        return self.code.largest

    @property
    def has_global_scale(self) -> bool:
        """Whether one scale for the whole tensor multiplies the block scales."""
        return self.per_tensor and self.block_scale is not None

    @property
    def is_microscaled(self) -> bool:
        """Whether a code times its block scale is exact in 16 bits. Such blocks must be whole."""
        return self.block_scale not in (None, FLOAT32)

    @property
    def has_power_of_two_scales(self) -> bool:
        return False

    @property
    def bytes_per_value(self) -> float:
        scales = self.block_scale.dtype.itemsize / self.block_size if self.block_scale else 0
        return 1 / self.code.packing + scales / self.block_rows

    def blocks_in(self, K: int) -> int:
        return ceil_div(K, self.block_size) if self.block_size else 0

    def misfit(self, K: int) -> str | None:
        """What it needs of a row, if one of K inputs will not do."""
        if self.is_microscaled and K % self.block_size:
            return f"a multiple of {self.block_size} inputs"
        return None

    @property
    def rotates(self) -> bool:
        """Whether rows of some length have a `rotation`."""
        return False

    def rotation(self, K: int) -> int:
        """How many neighbouring inputs of a row are mixed before they become codes."""
        return 1

    def unrotated(self, values: Tensor) -> Tensor:
        """A rotation is its own inverse, so this also applies it."""
        return values

    def can_hold(self, other: "Format") -> bool:
        """Whether codes and scales of `other` are a matrix of this format as they are."""
        same_layout = self.code == other.code and self.block_size == other.block_size
        return type(self) is type(other) and same_layout

    def empty(self, shape: Sequence[int], device: torch.device | str) -> "Quantized":
        """Unwritten storage for a matrix of [rows, K], or a stack of them."""
        *stack, rows, K = shape

        def empty(height: int, width: int, element: Element) -> Tensor:
            return torch.empty(*stack, height, width, dtype=element.dtype, device=device)

        block_rows, blocks = ceil_div(rows, self.block_rows), self.blocks_in(K)
        return Quantized(
            format=self,
            codes=empty(rows, K // self.code.packing, self.code),
            scale=empty(rows, 1, FLOAT32),
            block_scales=empty(block_rows, blocks, self.block_scale) if self.block_scale else None,
        )

    def wrap(
        self,
        codes: Tensor,
        scale: Tensor,
        block_scales: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> "Quantized":
        """From tensors that may have travelled as bytes."""
        if block_scales is not None and self.block_scale is not None:
            block_scales = _viewed(block_scales, self.block_scale.dtype)
        return Quantized(self, _viewed(codes, self.code.dtype), scale, block_scales, input_scale)

    def block_amax(self, values: Tensor) -> Tensor:
        return self.reduce_blocks(values.abs(), torch.amax)

    def reduce_blocks(self, values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        """One number for each block, or for each row if there are none. Zeros fill short blocks."""

        def along_rows(matrix: Tensor, size: int) -> Tensor:
            padded = F.pad(matrix, (0, -matrix.shape[-1] % size))
            return reduce(padded.unflatten(-1, (-1, size)), -1)

        reduced = along_rows(values, self.block_size or values.shape[-1])
        return along_rows(reduced.mT, self.block_rows).mT if self.block_rows > 1 else reduced


class Quantized(NamedTuple):
    """A matrix of [N, K] in some format. A stack of experts has one more leading dimension."""

    format: Format
    codes: Tensor  # [N, K / packing]
    scale: Tensor  # fp32 [N, 1]
    # [N / block_rows, K / block_size], rounded up. A matrix that was cut or joined inside a block
    # has a row for each of its own.
    block_scales: Tensor | None = None
    # For a weight whose input's scale is static: fp32 [1], or [experts] if theirs differ.
    input_scale: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: part for name, part in self._asdict().items() if isinstance(part, Tensor)}

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * self.format.code.packing

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def map(self, function: Callable[[Tensor], Tensor]) -> "Quantized":
        mapped = {name: function(tensor) for name, tensor in self.tensors.items()}
        return Quantized(self.format, **mapped)

    def expert(self, index: int | slice | Tensor) -> "Quantized":
        matrices = self._replace(input_scale=None).map(lambda stack: stack[index])
        input_scale = self.input_scale
        if input_scale is not None and input_scale.shape[0] > 1:
            input_scale = input_scale[index].view(-1)
        return matrices._replace(input_scale=input_scale)

    @property
    def is_by_row(self) -> bool:
        """Whether no two rows share a block scale."""
        if self.block_scales is None or self.format.block_rows == 1:
            return True
        return self.block_scales.shape[-2] == self.codes.shape[-2]

    def can_take(self, other: "Quantized") -> bool:
        """Whether the codes and scales of `other` can be copied into these tensors as they are."""
        has_room_for_scales = self.is_by_row or not other.is_by_row
        same_shape = self.shape == other.shape
        return same_shape and has_room_for_scales and self.format.can_hold(other.format)

    def by_row(self) -> "Quantized":
        """The same, with a row of block scales for each row."""
        if self.block_scales is None or self.is_by_row:
            return self
        N, height = self.codes.shape[-2], self.format.block_rows
        return self._replace(block_scales=scales_of_rows(self.block_scales, height, N, 0, N))

    def compact(self) -> "Quantized":
        """Undo `by_row`, which is slower to run, if the rows of each block have the same scales."""
        height, row_scales = self.format.block_rows, self.by_row().block_scales
        if height == 1 or row_scales is None:
            return self
        N = self.codes.shape[-2]
        block_scales = row_scales[..., ::height, :].contiguous()
        rows_agree = torch.equal(scales_of_rows(block_scales, height, N, 0, N), row_scales)
        return self._replace(block_scales=block_scales) if rows_agree else self

    def channels(self, start: int, stop: int) -> "Quantized":
        """Views of a range of rows. If it starts inside a block, block scales are copied."""
        N = self.codes.shape[-2]
        if stop - start == N:
            return self
        source = self.by_row() if start % self.format.block_rows else self
        block_scales = source.block_scales
        if block_scales is not None:
            height = 1 if source.is_by_row else self.format.block_rows
            block_scales = block_scales[..., start // height : ceil_div(stop, height), :]
        codes, scale = self.codes[..., start:stop, :], self.scale[..., start:stop, :]
        return self._replace(codes=codes, scale=scale, block_scales=block_scales)

    def inputs(self, start: int, stop: int) -> "Quantized | None":
        """Views of a range of a matrix's columns, if that cuts no block and no rotation."""
        format, K = self.format, self.shape[-1]
        if stop - start == K:
            return self
        group, packing = format.rotation(K), format.code.packing
        size = format.block_size or group
        if start % size or stop % size or start == stop or format.rotation(stop - start) != group:
            return None
        block_scales = self.block_scales
        if block_scales is not None:
            block_scales = block_scales[:, start // size : stop // size]
        codes = self.codes[:, start // packing : stop // packing]
        return self._replace(codes=codes, block_scales=block_scales)

    def spread_block_scales(self) -> Tensor:
        """The block scale of each value, in fp32."""
        block_scales, element = self.by_row().block_scales, self.format.block_scale
        assert block_scales is not None and element is not None
        spread = element.decode(block_scales).repeat_interleave(self.format.block_size, -1)
        return spread[..., : self.shape[-1]]

    def value_scales(self) -> Tensor:
        """What each code is multiplied by: [N, K], or [N, 1] if there are no block scales."""
        return self.scale if self.block_scales is None else self.spread_block_scales() * self.scale

    def with_codes(self, numbers: Tensor) -> "Quantized":
        """The same scales, with codes given as `Element.nearest` returns them."""
        code = self.format.code
        return self._replace(codes=code.encode(numbers).to(code.dtype).contiguous())

    def unscaled(self) -> Tensor:
        """The fp32 values in units of their row's scale, and still rotated."""
        values = self.format.code.decode(self.codes)
        return values if self.block_scales is None else values * self.spread_block_scales()

    def dequantize(self) -> Tensor:
        return self.format.unrotated(self.unscaled()) * self.scale


def scale_for(amax: Tensor, largest: float, scale_ub: float | None = None) -> Tensor:
    """The scale that maps `amax` to `largest`."""
    if scale_ub is not None:  # An infinite row must stay visibly broken, not saturate.
        amax = torch.where(amax < math.inf, amax.clamp(max=scale_ub), amax)
    # On a GPU, dividing by a Python number multiplies by its rounded reciprocal.
    return amax.clamp(min=AMAX_FLOOR * largest / E4M3.largest) / amax.new_full((), largest)


def inverse_of(scales: Tensor) -> Tensor:
    """Zero for a scale of zero, which a block of very small values may have."""
    return scales.reciprocal().nan_to_num_(math.nan, posinf=0)


def unit_scales(values: Tensor) -> Tensor:
    return values.new_ones((*values.shape[:-1], 1), dtype=torch.float32)


def scales_of_rows(block_scales: Tensor, block_rows: int, N: int, start: int, stop: int) -> Tensor:
    """A row of block scales for each of a range of a matrix's N rows."""
    if block_scales.shape[-2] != N:
        block_scales = block_scales.repeat_interleave(block_rows, -2)
    return block_scales[..., start:stop, :]


def as_bytes(tensor: Tensor) -> Tensor:
    """For what refuses FP8 tensors: pickle, `opcheck`, and Triton on some GPUs."""
    return tensor.view(torch.uint8) if is_float8(tensor.dtype) else tensor


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_bytes = tensor.dtype == torch.uint8 and dtype != torch.uint8
    return tensor.view(dtype) if is_bytes else tensor
