"""Read this rank's part of one tensor of the model, from the entries that hold it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8_fx.checkpoint.quant_config import Encoding
from fp8_fx.checkpoint.scaled_entry import ScaledEntry
from fp8_fx.formats.format import Quantized
from fp8_fx.formats.schemes import Setting
from fp8_fx.weights.packing import allocate, oriented, quantize_weight, write


@dataclass
class TensorReader:
    groups: Sequence[Sequence[ScaledEntry]]  # as in `Source`
    per_expert: bool
    # For each dimension of the model's tensor, the positions that this rank holds.
    indices: Sequence[Tensor]
    transposed: bool  # The model has [inputs, outputs]. Codes are always stored the other way.
    # Gives the per-tensor scale, if siblings share it.
    shared_scale: Callable[[], Tensor] | None = None

    @property
    def parts(self) -> list[ScaledEntry]:
        return [part for group in self.groups for part in group]

    @property
    def encoding(self) -> Encoding | None:
        return self.groups[0][0].encoding

    @property
    def local_shape(self) -> tuple[int, ...]:
        """With outputs before inputs."""
        return oriented([len(index) for index in self.indices], self.transposed)

    def check(self, name: str, shape: Sequence[int]) -> None:
        first = self.parts[0]
        for part in self.parts:
            if part.encoding != first.encoding or part.shape[1:] != first.shape[1:]:
                raise ValueError(f"{first.entry} and {part.entry} cannot be joined into {name!r}.")
        for group in self.groups:
            found = first.shape
            if found:  # A scalar has no rows to join.
                found = (sum(part.shape[0] for part in group), *found[1:])
            if self.per_expert:
                found = (len(self.groups), *found)
            if oriented(found, self._is_stored_flipped) != tuple(shape):
                raise ValueError(
                    f"{name!r} is {list(shape)} in the model, and {list(found)} in the "
                    f"checkpoint, from {group[0].entry}."
                )

    def keeps_codes(self, setting: Setting) -> bool:
        """Whether the stored codes and scales are a weight of `setting` as they are."""
        format = setting.weight_format
        if self.encoding is None or not format.can_hold(self.encoding.format):
            return False
        # A shard must be rotated in the same groups as the whole row, and hold whole ones.
        group, columns = format.rotation(self.parts[0].shape[-1]), self._stored_indices[-1]
        return group == format.rotation(len(columns)) and not _cuts(columns // group, group)

    def cuts_blocks(self, setting: Setting) -> bool:
        """Whether a block of this rank's inputs would need two of the stored scales."""
        width = setting.weight_format.block_size
        if not (width and self.encoding):
            return False
        return _cuts(self._stored_indices[-1] // self.encoding.block_shape[1], width)

    def is_static(self, setting: Setting) -> bool:
        """Whether there is a stored input scale that `setting` can use."""
        stored = self.encoding
        return bool(stored and stored.input_scale and stored.setting.scheme == setting.scheme)

    def matrix(self, dtype: torch.dtype, expert: int | None = None) -> Tensor:
        """The values to quantize, as [outputs, inputs]. Those that are stored plain get `dtype`."""
        values = self._values(expert).to(torch.float32 if self.parts[0].is_quantized else dtype)
        return values.mT if self.transposed else values

    def read_values(self, into: Tensor) -> None:
        stacked = self.per_expert or (into.ndim == 3 and self.encoding is not None)
        if not into.numel():
            return
        for position, expert in self._experts(stacked):
            target = into if position is None else into[position]
            target.copy_(self._values(expert))

    def read(
        self, setting: Setting | None, dtype: torch.dtype, expert: int | None
    ) -> Tensor | Quantized:
        """The tensor, or one expert's matrix, on the CPU."""
        part, cpu = self, torch.device("cpu")
        if expert is not None:
            part = self._narrowed(self.indices[0][expert : expert + 1])
        if setting is None:
            values = torch.empty([len(index) for index in part.indices], dtype=dtype, device=cpu)
            if values.ndim == 2:  # In quarters, so that an embedding is never in memory twice.
                for rows, into in zip(part.indices[0].chunk(4), values.chunk(4), strict=True):
                    part._narrowed(rows).read_values(into)
            else:
                part.read_values(values)
            return values if expert is None else values[0]
        quantized = part._read_packed(setting, dtype, cpu)
        return part._finish(quantized if expert is None else quantized.expert(0), setting)

    def read_quantized(
        self, setting: Setting, dtype: torch.dtype, device: torch.device
    ) -> Quantized:
        return self._finish(self._read_packed(setting, dtype, device), setting)

    def _narrowed(self, first: Tensor) -> "TensorReader":
        return replace(self, indices=[first, *self.indices[1:]])

    def _finish(self, quantized: Quantized, setting: Setting) -> Quantized:
        if self.is_static(setting):
            scales = self._input_scales()
            quantized = quantized._replace(input_scale=scales.to(quantized.scale.device))
        return quantized.compact()

    def _input_scales(self) -> Tensor:
        """One for each expert, or one for all if theirs are equal. Joined parts get the largest."""
        largest = []
        for _, expert in self._experts(len(self.indices) == 3):
            group, expert_in_entry = self._group_of(expert)
            scales = [part.read_scale("input_scale", expert_in_entry).amax() for part in group]
            largest.append(torch.stack(scales).amax())
        joined = torch.stack(largest)
        return joined[:1].clone() if joined.amin() == joined.amax() else joined

    def _read_packed(self, setting: Setting, dtype: torch.dtype, device: torch.device) -> Quantized:
        """One matrix at a time, so that a stack never exists unquantized."""
        into = allocate(self.local_shape, setting.weight_format, device)
        keeps_codes = self.keeps_codes(setting)
        if keeps_codes:  # Its parts may start inside a block of rows.
            into = into.by_row().map(Tensor.contiguous)
        for position, expert in self._experts(len(self.indices) == 3):
            matrix = into if position is None else into.expert(position)
            if keeps_codes:
                self._copy_codes(expert, matrix)
            else:
                scale = self.shared_scale() if self.shared_scale else None
                values = self.matrix(dtype, expert).to(device)
                quantize_weight(values, setting.weight_format, matrix, scale)
        return into

    @property
    def _is_stored_flipped(self) -> bool:
        """Codes, and experts that are stored as linears, have their outputs first."""
        return self.transposed and bool(self.encoding or self.per_expert)

    @property
    def _stored_indices(self) -> list[Tensor]:
        indices = list(self.indices)
        if self._is_stored_flipped:
            indices[-2:] = indices[-1], indices[-2]
        return indices

    def _experts(self, stacked: bool) -> Sequence[tuple[int | None, int | None]]:
        """Each local expert's number here and in the checkpoint."""
        return list(enumerate(self.indices[0].tolist())) if stacked else [(None, None)]

    def _group_of(self, expert: int | None) -> tuple[Sequence[ScaledEntry], int | None]:
        """The entries that hold an expert's matrix, and its number in them if they are stacks."""
        if self.per_expert and expert is not None:
            return self.groups[expert], None
        return self.groups[0], expert

    def _pieces(self, expert: int | None) -> Iterator[tuple[ScaledEntry, int | None, list[Tensor]]]:
        """The parts of a matrix, each with the expert and the positions to read from it."""
        indices = self._stored_indices if expert is None else self._stored_indices[1:]
        group, expert_in_entry = self._group_of(expert)
        if len(group) == 1:
            yield group[0], expert_in_entry, indices
            return
        rows, *others = indices
        for part in group:
            if len(inside := rows[(rows >= 0) & (rows < part.shape[0])]):
                yield part, None, [inside, *others]
            rows = rows - part.shape[0]

    def _values(self, expert: int | None) -> Tensor:
        pieces = [part.values(index, indices) for part, index, indices in self._pieces(expert)]
        values = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return values.mT if self._is_stored_flipped else values

    def _copy_codes(self, expert: int | None, into: Quantized) -> None:
        start = 0
        for part, index, (rows, columns) in self._pieces(expert):
            write(into.channels(start, start + len(rows)), part.quantized(index, rows, columns))
            start += len(rows)


def _cuts(labels: Tensor, width: int) -> bool:
    """Whether any run of `width` labels has two different ones."""
    return not torch.equal(labels[::width].repeat_interleave(width)[: len(labels)], labels)
