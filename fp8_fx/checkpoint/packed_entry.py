"""Integers that compressed-tensors has packed into int32 words ("pack-quantized").

Each code is stored plus half its range, so that it is unsigned. A row's codes follow each other
from the lowest bit on, also across words. Zero points are packed likewise, but along the outputs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_fx.checkpoint.files import Entry
from fp8_fx.checkpoint.names import beside
from fp8_fx.checkpoint.quant_config import PackedIntegers
from fp8_fx.checkpoint.scaled_entry import ScaledEntry, check_scale, take
from fp8_fx.formats.format import FLOATS, ceil_div

_PIECE = 2**20  # values that are unpacked at a time


@dataclass(kw_only=True)
class PackedEntry(ScaledEntry):
    """A matrix whose codes no scheme can hold, so it is only ever read as values."""

    layout: PackedIntegers
    inputs: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape[0], self.inputs

    @property
    def is_quantized(self) -> bool:
        return True

    def values(self, expert: int | None, indices: Sequence[Tensor]) -> Tensor:
        rows, columns = indices
        words, bits = self.entry.read(), self.layout.bits
        scales = self.scales["scale"].read().float()
        scales = scales.view(-1, scales.shape[-1]).expand(len(words), -1)
        zero_points = torch.zeros_like(scales)
        if "zero_point" in self.scales:
            zero_points = _unpack(self.scales["zero_point"].read().T, bits, len(words)).T
        groups = columns // (self.layout.group_size or self.inputs)
        if "g_idx" in self.scales:  # Its inputs were grouped in the order of their activations.
            groups = self.scales["g_idx"].read().long()[columns]
        values = scales.new_empty(len(rows), len(columns))
        height = ceil_div(_PIECE, self.inputs)
        for piece, into in zip(rows.split(height), values.split(height), strict=True):
            codes = take(_unpack(words[piece], bits, self.inputs), 1, columns)
            into.copy_((codes - zero_points[piece][:, groups]) * scales[piece][:, groups])
        return values


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` signed codes of each row."""
    data = F.pad(words.contiguous().view(torch.uint8), (0, 1)).int()
    first_bits = torch.arange(count, device="cpu", dtype=torch.int32) * bits
    pairs = data[:, first_bits // 8] | data[:, first_bits // 8 + 1] << 8
    return (pairs >> first_bits % 8 & 2**bits - 1) - 2 ** (bits - 1)


def pack_int8(codes: Tensor) -> Tensor:
    """For rows whose length is a multiple of four."""
    return (codes.contiguous().view(torch.uint8) ^ 128).view(torch.int32)


def unpacked_int8(entry: Entry, layout: PackedIntegers, entries: Mapping[str, Entry]) -> Entry:
    inputs = _count_inputs(entry, layout, entries)
    return entry.then(lambda words: (words.view(torch.uint8) ^ 128).view(torch.int8)[:, :inputs])


def with_groups(entry: Entry, layout: PackedIntegers, entries: Mapping[str, Entry]) -> PackedEntry:
    """Find and check the scales, zero points and groups of a packed matrix."""
    inputs = _count_inputs(entry, layout, entries)
    outputs, groups = entry.shape[0], ceil_div(inputs, layout.group_size or inputs)
    scales = {"scale": _beside(entry, "weight_scale", entries)}
    shapes = [(outputs, groups), *([] if layout.group_size else [(1,)])]
    check_scale(scales["scale"], FLOATS, shapes, divides=False)
    if not layout.symmetric:
        scales["zero_point"] = _beside(entry, "weight_zero_point", entries)
        _require_words(scales["zero_point"], (ceil_div(outputs * layout.bits, 32), groups))
    if order := entries.get(beside(entry.name, "weight_g_idx")):
        numbers = order.read()
        if order.shape != (inputs,) or not ((numbers >= 0) & (numbers < groups)).all():
            raise ValueError(f"{order} must give one of {groups} groups to {inputs} inputs.")
        scales["g_idx"] = order
    return PackedEntry(entry, scales=scales, layout=layout, inputs=inputs)


def _count_inputs(entry: Entry, layout: PackedIntegers, entries: Mapping[str, Entry]) -> int:
    shape = _beside(entry, "weight_shape", entries)
    if len(entry.shape) != 2 or shape.shape != (2,):
        raise ValueError(f"{entry} must be one matrix, and {shape} must hold its two sizes.")
    outputs, inputs = map(int, shape.read())
    _require_words(entry, (outputs, ceil_div(inputs * layout.bits, 32)))
    return inputs


def _beside(entry: Entry, leaf: str, entries: Mapping[str, Entry]) -> Entry:
    name = beside(entry.name, leaf)
    if name not in entries:
        raise ValueError(f"The checkpoint lacks {name!r}, which {entry} needs.")
    return entries[name]


def _require_words(entry: Entry, shape: tuple[int, int]) -> None:
    if entry.dtype != torch.int32 or entry.shape != shape:
        raise ValueError(f"{entry} must be int32 {list(shape)} for its 'num_bits'.")
