"""Follow a function that rearranges a state dict, without reading any tensor."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8_fx.compat.tensors import TorchDispatchMode, schema_writes, tree_leaves, tree_map_only

aten = torch.ops.aten
Read = Callable[[str], Tensor]
# The position of `dim` among the arguments of each op that can split or join rows.
_ALONG = {aten.slice: 1, aten.split: 2, aten.split_with_sizes: 2, aten.cat: 1}
_COPIES = (aten.alias, aten.clone, aten.detach)


class Derivation(NamedTuple):
    """How a tensor is made from those of the original state dict."""

    sources: tuple[str, ...]
    compute: Callable[[Read], Tensor]
    moves_rows: bool = True  # It does nothing but split and join along the first dimension.


def unchanged(name: str) -> Derivation:
    return Derivation((name,), lambda read: read(name))


def trace(
    function: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], stand_ins: Mapping[str, Tensor]
) -> dict[str, Derivation]:
    """`stand_ins` are on the meta device."""
    with _Tracer(stand_ins) as tracer:
        made = function(dict(stand_ins))
    return {name: tracer.derivation(tensor) for name, tensor in made.items()}


class _Tracer(TorchDispatchMode):
    def __init__(self, stand_ins: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.known = {tensor: unchanged(name) for name, tensor in stand_ins.items()}

    def derivation(self, tensor: Tensor) -> Derivation:
        return self.known.get(tensor) or Derivation((), lambda read: tensor, False)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = (args, kwargs or {})
        result = op(*args, **arguments[1])
        inputs = {x: self.derivation(x) for x in tree_leaves(arguments) if isinstance(x, Tensor)}
        sources = tuple(dict.fromkeys(name for known in inputs.values() for name in known.sources))
        if not sources:
            return result
        if schema_writes(op):
            raise ValueError(f"diffusers changes {sources[0]!r} in place. Load it with diffusers.")
        position = _ALONG.get(op.overloadpacket)
        # A `dim` that is left out is 0.
        along_rows = position is not None and (position >= len(args) or args[position] == 0)
        moves_rows = along_rows or op.overloadpacket in _COPIES
        moves_rows = moves_rows and all(known.moves_rows for known in inputs.values())
        for index, output in enumerate(tree_leaves(result)):

            def compute(read: Read, index: int = index) -> Tensor:
                args, kwargs = tree_map_only(Tensor, lambda x: inputs[x].compute(read), arguments)
                return tree_leaves(op(*args, **kwargs))[index]

            self.known[output] = Derivation(sources, compute, moves_rows)
        return result
