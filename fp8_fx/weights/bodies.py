"""Converted weights as operands of higher-order ops, which take only plain tensors.

The op gets the codes and scales, and its bodies put the weight together again.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fp8_fx.compat.higher_order import (
    Passing,
    allow_as_operand,
    check_type_before_reuse,
    intercept_calls,
)
from fp8_fx.formats.format import Quantized, as_bytes
from fp8_fx.weights.tensor import FP8Weight


class _Outline(NamedTuple):
    """A converted weight without its tensors."""

    position: int  # among the operands
    fields: list[str]
    build: Callable[..., FP8Weight]


def _unpack_weights(passing: Passing, args: tuple[Any, ...]) -> tuple[Any, ...]:
    operands = passing.operands_in(args)
    if not (passing.needs_plain_tensors and any(isinstance(x, FP8Weight) for x in operands)):
        return args
    plain: list[Any] = []
    outlines = []
    for position, operand in enumerate(operands):
        if isinstance(operand, FP8Weight):
            tensors = operand.quantized.map(as_bytes).tensors
            about = operand.setting, operand.transposed, operand.dtype, operand.view_layout
            outlines.append(_Outline(position, list(tensors), functools.partial(_build, about)))
            plain += tensors.values()
        else:
            plain.append(operand)
    changed = list(passing.with_operands(args, plain))
    for at in passing.bodies:
        changed[at] = _taking_plain(args[at], outlines, len(plain))
    if passing.name is not None:  # Blocks share a compiled body only if their settings are equal.
        settings = [(x.position, x.fields, x.build.args) for x in outlines]  # type: ignore[attr-defined]
        changed[passing.name] = f"{args[passing.name]}_{_digest(settings)}"
    return tuple(changed)


def _build(about: tuple[Any, ...], **tensors: Tensor) -> FP8Weight:
    """The codes stay bytes. `scan` would keep a view of them for each step, and fail on FP8."""
    return FP8Weight(Quantized(about[0].weight_format, **tensors), *about)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _taking_plain(
    body: Callable[..., Any], outlines: Sequence[_Outline], count: int
) -> Callable[..., Any]:
    """`count` is that of the plain operands, which are the body's last inputs."""

    def run(*inputs: Any) -> Any:
        carried, operands = inputs[:-count], list(inputs[-count:])
        for position, fields, build in outlines:
            parts = slice(position, position + len(fields))
            operands[parts] = [build(**dict(zip(fields, operands[parts], strict=True)))]
        return body(*carried, *operands)

    return run


allow_as_operand(FP8Weight)
check_type_before_reuse()
intercept_calls(_unpack_weights)
