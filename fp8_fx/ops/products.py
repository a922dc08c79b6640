"""The ways to spell a product with a weight. Graphs, converted weights and observers share them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# The keywords of the arguments that we understand, in order, and the part that each plays.
FORMS = {
    "linear": {"input": "x", "weight": "operand", "bias": "bias"},
    "addmm": {"input": "bias", "mat1": "x", "mat2": "operand"},
    "mm": {"input": "x", "mat2": "operand"},
    "matmul": {"input": "x", "other": "operand"},
    "bmm": {"input": "x", "mat2": "operand"},
    "grouped_mm": {"mat_a": "x", "mat_b": "operand", "offs": "ends"},
    "_grouped_mm": {"input": "x", "mat2": "operand", "offs": "ends"},
    "transformers::grouped_mm_fallback": {"input": "x", "weight": "operand", "offs": "ends"},
}


class Product(NamedTuple):
    """Its fields are tensors, or the nodes of a graph."""

    x: Any
    operand: Any  # the weight as the call sees it, or the stack that `owners` picks from
    flipped: bool  # The operand is [inputs, outputs].
    bias: Any = None
    ends: Any = None  # where each expert's tokens end
    owners: Any = None  # each token's expert
    # It has no `alpha`, `beta`, `out` or other argument that changes the result.
    plain: bool = True


def product_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Product:
    """`name` is one of `FORMS`."""
    form = FORMS[name]
    given = dict(zip(form, args, strict=False)) | dict(kwargs)
    extras = [*args[len(form) :], *(value for key, value in kwargs.items() if key not in form)]
    plain = all(map(_is_neutral, extras))
    parts = {part: given.get(keyword) for keyword, part in form.items()}
    return Product(**parts, flipped=name != "linear", plain=plain)


def _is_neutral(argument: object) -> bool:
    return argument is None or (isinstance(argument, int | float) and argument == 1)
