"""A user's batches: their forms, their padding, and running a model on one."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from tqdm import tqdm

from fp8_fx.accuracy.isolation import duplicate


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

    def tokens(self, values: Tensor) -> Tensor:
        """`values` as rows, without those that a 2-D `attention_mask` marks as padding."""
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        mask = self.kwargs.get("attention_mask")
        # A floating-point mask may be additive, in which zero marks the real tokens.
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.is_floating_point():
            return rows
        if values.shape[:-1] not in (mask.shape, (mask.numel(),)):
            return rows
        return rows[mask.flatten().to(rows.device) != 0]


def read_batches(batches: Iterable[object], task: str) -> Iterator[Batch]:
    """Go through `batches` once, and show progress."""
    if isinstance(batches, Tensor | Mapping | str):
        raise TypeError("Batches come in a list or another iterable. For one, pass [batch].")
    count = 0
    for count, batch in enumerate(tqdm(batches, task, leave=False, unit="batch"), 1):
        if isinstance(batch, Mapping):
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
