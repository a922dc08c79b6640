"""One tensor of a checkpoint together with its scales: checked first, and then read in slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.names import spellings
from fp8_fx.checkpoint.quant_config import BLOCK, Encoding, QuantConfig
from fp8_fx.formats.format import E4M3, FLOAT32, FLOATS, Quantized, ceil_div, round_up

_E8M0 = (torch.float8_e8m0fnu, torch.uint8)
# What a checkpoint may hold for each type of block scale.
_BLOCK_DTYPES = {"fp32": (*FLOATS, *_E8M0), "e4m3": (E4M3.dtype,), "e8m0": _E8M0}


def flip(entry: Entry) -> Entry:
    """Exchange inputs and outputs in a stack's codes or scales."""
    return entry.then(lambda stack: stack.mT) if len(entry.shape) == 3 else entry


def invert(scale: Tensor) -> Tensor:
    return scale.reciprocal().clamp(max=FLOAT32.largest)


def take(tensor: Tensor, dimension: int, index: Tensor) -> Tensor:
    """A view where it can be one, so that nothing is read twice."""
    if bool((index.diff() == 1).all()):
        return tensor.narrow(dimension, int(index[0]) if len(index) else 0, len(index))
    return tensor[(slice(None),) * dimension + (index,)]


@dataclass
class ScaledEntry:
    entry: Entry
    encoding: Encoding | None = None
    scales: dict[str, Entry] = field(default_factory=dict)  # by their fields in `Quantized`
    slices: Sequence[int] = ()  # the heights of the matrices that are fused in this one
    exact_scales: Mapping[str, list[float]] = field(default_factory=dict)  # see `QuantConfig`

    @property
    def shape(self) -> tuple[int, ...]:
        if self.encoding:
            return *self.entry.shape[:-1], self.entry.shape[-1] * self.encoding.format.code.packing
        return self.entry.shape

    @property
    def is_quantized(self) -> bool:
        return self.encoding is not None

    def values(self, expert: int | None, indices: Sequence[Tensor]) -> Tensor:
        """Some of the tensor, or of one of its experts, dequantized if need be."""
        if self.encoding:
            rows, columns = indices
            first = int(columns[0]) // BLOCK * BLOCK
            stop = min(round_up(int(columns[-1]) + 1, BLOCK), self.shape[-1])
            if self.encoding.format.rotation(self.shape[-1]) > 1:  # Undoing it takes whole rows.
                first, stop = 0, self.shape[-1]
            quantized = self.quantized(expert, rows, torch.arange(first, stop, device="cpu"))
            return take(quantized.dequantize(), 1, columns - first)
        tensor = self.entry.read() if expert is None else self.entry.read()[expert]
        for dimension, index in enumerate(indices):
            tensor = take(tensor, dimension, index)
        return tensor

    def quantized(self, expert: int | None, rows: Tensor, columns: Tensor) -> Quantized:
        """Each row gets its own block scales. `columns` must not cut a block."""
        assert self.encoding
        outputs = self.shape[-2]
        format = self.encoding.format
        codes = self.entry.read() if expert is None else self.entry.read()[expert]
        scale, block_scales = torch.ones(1, device="cpu"), None
        if "scale" in self.scales:
            scale = self.read_scale("scale", expert).flatten()
        if len(scale) not in (1, outputs):
            scale = scale.repeat_interleave(torch.tensor(self.slices, device="cpu"))
        if "block_scales" in self.scales:
            height, width = self.encoding.block_shape
            block_scales = take(self.read_scale("block_scales", expert), 0, rows // height)
            block_scales = take(block_scales, 1, columns[:: format.block_size] // width)
        per_byte = format.code.packing
        codes = take(take(codes, 0, rows), 1, columns[::per_byte] // per_byte)
        return Quantized(format, codes, scale.expand(outputs)[rows, None], block_scales)

    def read_scale(self, kind: str, expert: int | None = None) -> Tensor:
        """As `Quantized` has it: a factor, in fp32 unless it is a microscaled block's."""
        assert self.encoding
        entry, format = self.scales[kind], self.encoding.format
        scale = entry.read()
        if self.encoding.inverted and kind != "block_scales":
            stored, scale = scale.float(), invert(scale.float())
            if len(exact := self.exact_scales.get(entry.name, ())) == scale.numel():
                original = scale.new_tensor(exact).view_as(scale)
                scale = original.where(invert(original) == stored, scale)
        if expert is not None and entry.shape[:1] == self.shape[:1]:
            scale = scale[expert]
        if kind == "block_scales" and format.block_scale and format.is_microscaled:
            return scale.view(format.block_scale.dtype)
        return _as_float(scale)


def _as_float(scale: Tensor) -> Tensor:
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype in _E8M0 else scale).float()


def with_scales(
    entry: Entry,
    encoding: Encoding,
    quant: QuantConfig,
    entries: Mapping[str, Entry],
    slices: Sequence[int],
    flipped: bool,
) -> ScaledEntry:
    """Find and check the scales of a quantized tensor. If it was `flipped`, so are they."""
    format, dtype = encoding.format, encoding.format.code.dtype
    if entry.dtype != dtype or len(entry.shape) not in (2, 3):
        raise ValueError(f"{entry} must be a matrix of {dtype} for {encoding.setting.scheme}.")
    stored = ScaledEntry(entry, encoding, slices=slices, exact_scales=quant.exact_scales)
    if needed := format.misfit(stored.shape[-1]):
        raise ValueError(f"{entry} must hold {needed}.")
    block_dtypes = _BLOCK_DTYPES.get(format.block_scale.name, ()) if format.block_scale else ()
    for kind, shapes in _scale_shapes(stored.shape, encoding, slices, quant.ours).items():
        names = [full for name in getattr(encoding, kind) for full in spellings(entry.name, name)]
        if not names:
            continue
        scale = next((entries[name] for name in names if name in entries), None)
        if scale is None:
            raise ValueError(f"The checkpoint lacks {names[0]!r}, a scale of {entry}.")
        scale = flip(scale) if flipped else scale
        divides = kind == "input_scale" or (kind == "scale" and encoding.inverted)
        check_scale(scale, block_dtypes if kind == "block_scales" else FLOATS, shapes, divides)
        stored.scales[kind] = scale
    return stored


def _scale_shapes(
    shape: tuple[int, ...], encoding: Encoding, slices: Sequence[int], is_ours: bool
) -> dict[str, list[tuple[int, ...]]]:
    """The shapes that each kind of scale may have, for a weight of `shape`."""
    *stack, outputs, inputs = shape
    by_row = [(*stack, outputs, 1), (*stack, outputs)]
    single: list[tuple[int, ...]] = [(), (1,), (1, 1)]
    if stack:  # one for each expert
        single += [(*stack, *unit) for unit in single]
    if slices:  # one for each matrix that is fused in this one
        single += [(*stack, len(slices)), (*stack, len(slices), 1)]
    scale = by_row if encoding.per_row else single
    if is_ours and not encoding.per_row:  # Parts that were joined keep their own scales.
        scale = single + by_row
    height, width = encoding.block_shape
    blocks = (*stack, ceil_div(outputs, height), ceil_div(inputs, width))
    return {"scale": scale, "block_scales": [blocks], "input_scale": single}


def check_scale(
    scale: Entry, dtypes: Sequence[torch.dtype], shapes: Sequence[tuple[int, ...]], divides: bool
) -> None:
    if scale.shape not in shapes:
        raise ValueError(f"The scale {scale} must have the shape {list(shapes[0])}.")
    if scale.dtype not in dtypes:
        raise ValueError(f"The scale {scale} must be one of {list(dtypes)}.")
    values = _as_float(scale.read())
    # Some producers give a row or a block of zeros the scale zero.
    valid = values.isfinite() & (values > 0 if divides else values >= 0)
    if not valid.all():
        raise ValueError(f"The scale {scale} holds {float(values[~valid][0])}.")
