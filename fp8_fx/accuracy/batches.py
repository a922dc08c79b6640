"""A user's batches: their forms, their padding, and running a model on one."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from fp8_fx.accuracy.isolation import duplicate
from fp8_fx.compat.tensors import tree_leaves, tree_map_only


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: Callable[..., Any]) -> Any:
        """On a copy, because models write to their inputs: to a KV cache, for one."""
        args, kwargs = duplicate((self.args, self.kwargs))
        return model(*args, **kwargs)

    def without_cache(self, model: nn.Module) -> "Batch":
        """Unless it says otherwise, ask for no KV cache, which would grow with every block."""
        signature = inspect.signature(model.forward)
        if "use_cache" not in signature.parameters:
            return self
        given = signature.bind_partial(*self.args, **self.kwargs).arguments
        if given.keys() & {"use_cache", "past_key_values"}:
            return self
        return self._replace(kwargs=self.kwargs | {"use_cache": False})

    @property
    def features(self) -> Mapping[str, Any]:
        """The named inputs. sentence-transformers passes them as one dict."""
        is_one_dict = len(self.args) == 1 and isinstance(self.args[0], Mapping)
        return self.args[0] if is_one_dict else self.kwargs

    def mask(self, name: str = "attention_mask") -> Tensor | None:
        """[sequences, tokens], and False for padding."""
        mask = self.features.get(name)
        # A floating-point mask may be additive, in which zero marks the real tokens.
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.is_floating_point():
            return None
        return mask != 0

    def tokens(self, values: Tensor) -> Tensor:
        """`values` as rows, without those that a 2-D `attention_mask` marks as padding."""
        rows, mask = values.reshape(-1, values.shape[-1] if values.ndim else 1), self.mask()
        if mask is None or values.shape[:-1] not in (mask.shape, (mask.numel(),)):
            return rows
        return rows[mask.flatten().to(rows.device)]

    def without_padding(self) -> list["Batch"]:
        """Each sequence by itself, if some are padded and all tensors have the mask's sizes."""
        mask = self.mask()
        tensors = [x for x in tree_leaves(tuple(self)) if isinstance(x, Tensor)]
        if mask is None or mask.all() or any(x.shape[:2] != mask.shape for x in tensors):
            return [self]

        def sequence(index: int) -> Batch:
            cut = tree_map_only(Tensor, lambda x: x[index][mask[index]][None], tuple(self))
            return Batch(*cut)

        return [sequence(index) for index in range(len(mask)) if mask[index].any()]


class Spool:
    """Batches that wait on disk, and can be read any number of times."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.count = folder, 0

    def append(self, batch: Batch) -> None:
        torch.save(tuple(batch), self.folder / str(self.count))
        self.count += 1

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Batch]:
        for number in range(self.count):
            yield Batch(*torch.load(self.folder / str(number), weights_only=False))


def read_batches(batches: Iterable[object], task: str) -> Iterator[Batch]:
    """Go through `batches` once, and show progress."""
    if isinstance(batches, Tensor | Mapping | str):
        raise TypeError("Batches come in a list or another iterable. For one, pass [batch].")
    count = 0
    for count, batch in enumerate(tqdm(batches, task, leave=False, unit="batch"), 1):
        if isinstance(batch, Batch):
            yield batch
        elif isinstance(batch, Mapping):
            yield Batch((), dict(batch))
        elif isinstance(batch, Tensor):
            yield Batch((batch,), {})
        elif isinstance(batch, tuple | list):  # A DataLoader turns tuples into lists.
            yield Batch(tuple(batch), {})
        else:
            raise TypeError(
                f"Batch {count} is a {type(batch).__name__}. A batch is a tensor, a tuple of "
                "arguments or a dict of keyword arguments."
            )
    if not count:
        raise ValueError("There are no batches. A generator can be used only once.")
