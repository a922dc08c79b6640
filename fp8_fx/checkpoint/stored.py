"""One tensor of a checkpoint together with its scales: checked first, and then read in slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.producers import BLOCK, Encoding, QuantConfig
from fp8_fx.formats.format import E4M3, FLOAT32, FLOATS, Quantized

PACKED = "_packed"  # compressed-tensors adds this to the name of four-bit codes.
_E8M0 = (torch.float8_e8m0fnu, torch.uint8)
# What a checkpoint may hold for each type of block scale.
_BLOCK_DTYPES = {"fp32": (*FLOATS, *_E8M0), "e4m3": (E4M3.dtype,), "e8m0": _E8M0}


def beside(weight: str, name: str) -> str:
    """The full name of a weight's scale. A stack of experts has no module to itself."""
    weight = weight.removesuffix(PACKED)
    if weight.rpartition(".")[2] == "weight":
        return weight.removesuffix("weight") + name
    return f"{weight}_{name.removeprefix('weight_')}"


def spellings(weight: str, name: str) -> list[str]:
    """The full names that a weight's scale may have. ModelOpt keeps "weight" after a stack's."""
    return [beside(weight, name), f"{weight}_{name}"]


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


def compact(quantized: Quantized) -> Quantized:
    """With one row of block scales for each 128 outputs, which is faster, if they all agree."""
    if quantized.format.block_rows == 1:
        return quantized
    rows = quantized.by_row().block_scales
    assert rows is not None
    short = quantized._replace(
        block_scales=rows[..., :: quantized.format.block_rows, :].contiguous()
    )
    spread = short.by_row().block_scales
    return short if spread is not None and torch.equal(spread, rows) else quantized


@dataclass
class Stored:
    entry: Entry
    encoding: Encoding | None = None
    scales: dict[str, Entry] = field(default_factory=dict)  # by their fields in `Quantized`
    slices: Sequence[int] = ()  # the heights of the matrices that are fused in this one
    exact: Mapping[str, list[float]] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.encoding:
            return *self.entry.shape[:-1], self.entry.shape[-1] * self.encoding.format.code.packing
        return self.entry.shape

    def values(self, expert: int | None, indices: Sequence[Tensor]) -> Tensor:
        """Some of the tensor, or of one of its experts, dequantized if need be."""
        if self.encoding:
            rows, columns = indices
            first = int(columns[0]) // BLOCK * BLOCK
            stop = min(-(-(int(columns[-1]) + 1) // BLOCK) * BLOCK, self.shape[-1])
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
        entry = self.scales[kind]
        scale = entry.read()
        if self.encoding and self.encoding.inverted and kind != "block_scales":
            stored, scale = scale.float(), invert(scale.float())
            if len(exact := self.exact.get(entry.name, ())) == scale.numel():
                original = scale.new_tensor(exact).view_as(scale)
                scale = original.where(invert(original) == stored, scale)
        if expert is not None and entry.shape[:1] == self.shape[:1]:
            scale = scale[expert]
        if kind == "block_scales" and self.encoding and self.encoding.format.is_microscaled:
            return scale.view(self.encoding.format.block_scale.dtype)  # type: ignore[union-attr]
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
) -> Stored:
    """Find and check the scales of a quantized tensor. If it was `flipped`, so are they."""
    format, dtype = encoding.format, encoding.format.code.dtype
    if entry.dtype != dtype or len(entry.shape) not in (2, 3):
        raise ValueError(f"{entry} must be a matrix of {dtype} for {encoding.setting.scheme}.")
    stored = Stored(entry, encoding, slices=slices, exact=quant.exact)
    *stack, outputs, inputs = stored.shape
    if needed := format.misfit(inputs):
        raise ValueError(f"{entry} must hold {needed}.")
    height, width = encoding.block_shape
    by_row = [(*stack, outputs, 1), (*stack, outputs)]
    single = [(), (1,), (1, 1), *((*stack, *each) for each in ((), (1,), (1, 1)) if stack)]
    single += [(*stack, len(slices)), (*stack, len(slices), 1)] if slices else []
    shapes: dict[str, Sequence[tuple[int, ...]]] = {
        "scale": by_row if encoding.per_row else single + (by_row if quant.ours else []),
        "block_scales": [(*stack, -(-outputs // height), -(-inputs // width))],
        "input_scale": single,
    }
    block_dtypes = _BLOCK_DTYPES.get(format.block_scale.name, ()) if format.block_scale else ()
    for kind, allowed in shapes.items():
        if names := [x for name in getattr(encoding, kind) for x in spellings(entry.name, name)]:
            scale = next((entries[name] for name in names if name in entries), None)
            if scale is None:
                raise ValueError(f"The checkpoint lacks {names[0]!r}, a scale of {entry}.")
            scale = flip(scale) if flipped else scale
            divides = kind == "input_scale" or (kind == "scale" and encoding.inverted)
            _check(scale, block_dtypes if kind == "block_scales" else FLOATS, allowed, divides)
            stored.scales[kind] = scale
    return stored


def _check(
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
