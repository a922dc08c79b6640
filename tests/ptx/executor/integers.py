"""Integer arithmetic and comparisons. Results wrap around, in NumPy as in PTX."""

import numpy as np

from tests.ptx.executor.decoding import Table, elementwise, reach_of
from tests.ptx.executor.numbers import DTYPES, element_of, width_of

TABLE = Table()
_TYPE = r"(?P<type>[us](?:16|32|64))"
COMPARISONS = {
    "eq": np.equal,
    "ne": lambda left, right: (left < right) | (left > right),  # False for NaN, like the others.
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    # Quotients round towards zero, as in C.
    "div": lambda left, right: (left - np.fmod(left, right)) // right,
    "rem": np.fmod,
}


@TABLE.handles(rf"(?P<name>{'|'.join(_BINARY)})\.{_TYPE}")
@TABLE.handles(r"(?P<name>add|min|max)\.(?P<type>[us]16x2)")
@TABLE.handles(r"(?P<name>min|max)\.(?P<relu>relu)\.(?P<type>s32|s16x2)")
def _binary(op, target, left, right):
    function, element = _BINARY[op["name"]], DTYPES[element_of(op["type"])]

    def compute(lefts, rights):
        result = function(lefts.view(element), rights.view(element))
        return (np.maximum(result, 0) if "relu" in op.modifiers else result).view(lefts.dtype)

    sources = op.source(left), op.source(right)
    return elementwise(compute, op.target(target), *sources, reach=reach_of(op["type"]))


@TABLE.handles(r"(?P<name>neg|abs)\.(?P<type>s16|s32|s64)")
def _unary(op, target, source):
    function = np.negative if op["name"] == "neg" else np.abs
    return elementwise(function, op.target(target), op.source(source))


def _product(op):
    """A function for the low half, the high half or all of a product, and its result's type."""
    if op["part"] == "lo":
        return np.multiply, op["type"]
    width = width_of(op["type"])
    wide = f"{op['type'][0]}{2 * width}"

    def whole(left, right):
        return left.astype(DTYPES[wide]) * right

    if op["part"] == "wide":
        return whole, wide
    return lambda left, right: whole(left, right) >> width, op["type"]


@TABLE.handles(rf"mul\.(?P<part>lo)\.{_TYPE}")
@TABLE.handles(r"mul\.(?P<part>hi|wide)\.(?P<type>[us](?:16|32))")
def _multiply(op, target, left, right):
    multiply, result = _product(op)
    return elementwise(multiply, op.target(target, result), op.source(left), op.source(right))


@TABLE.handles(rf"mad\.(?P<part>lo)\.{_TYPE}")
@TABLE.handles(r"mad\.(?P<part>hi|wide)\.(?P<type>[us](?:16|32))")
def _multiply_add(op, target, left, right, addend):
    multiply, result = _product(op)

    def compute(lefts, rights, addends):
        return multiply(lefts, rights) + addends

    sources = op.source(left), op.source(right), op.source(addend, result)
    return elementwise(compute, op.target(target, result), *sources)


@TABLE.handles(rf"setp\.(?P<name>{'|'.join(COMPARISONS)})\.{_TYPE}")
@TABLE.handles(r"setp\.(?P<name>eq|ne)\.(?P<type>b16|b32|b64)")
def _compare(op, target, left, right):
    function = COMPARISONS[op["name"]]
    return elementwise(function, op.target(target, "pred"), op.source(left), op.source(right))
