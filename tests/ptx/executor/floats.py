"""Float arithmetic and comparisons. Each result is rounded once, even an approximate one."""

import numpy as np

from tests.ptx.executor.decoding import Table, elementwise, reach_of
from tests.ptx.executor.integers import COMPARISONS
from tests.ptx.executor.numbers import (
    F32,
    FLOATS,
    element_of,
    fused_multiply_add,
    unpacked,
)

TABLE = Table()
_TYPE = r"(?P<type>(?:f32|f16|bf16)(?:x2)?)"
_FLUSH = r"(?P<ftz>\.ftz)?"
_FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": fused_multiply_add,
    "neg": np.negative,
    "abs": np.abs,
    "ex2": np.exp2,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda values: 1 / np.sqrt(values),
}


def _arithmetic(op, function, target, *sources):
    type_name, flushes = op["type"], op["ftz"]
    format = FLOATS[element_of(type_name)]

    def compute(*registers):
        values = [unpacked(bits, type_name) for bits in registers]
        if flushes:
            result = format.flush(function(*map(format.flush, values)))
        else:
            result = function(*values)
        return format.encode(result).view(registers[0].dtype)

    sources = map(op.source, sources)
    return elementwise(compute, op.target(target), *sources, reach=reach_of(type_name))


@TABLE.handles(rf"(?P<name>neg|abs){_FLUSH}\.{_TYPE}")
@TABLE.handles(rf"(?P<name>sqrt|rcp)\.rn{_FLUSH}\.(?P<type>f32)")
@TABLE.handles(rf"(?P<name>sqrt|rcp|rsqrt|ex2)\.approx{_FLUSH}\.(?P<type>f32)")
def _unary(op, target, source):
    return _arithmetic(op, _FUNCTIONS[op["name"]], target, source)


@TABLE.handles(rf"(?P<name>add|sub|mul)(?:\.rn)?{_FLUSH}\.{_TYPE}")
@TABLE.handles(rf"(?P<name>div)\.(?:rn|full|approx){_FLUSH}\.(?P<type>f32)")
def _binary(op, target, left, right):
    return _arithmetic(op, _FUNCTIONS[op["name"]], target, left, right)


@TABLE.handles(rf"fma\.rn{_FLUSH}\.{_TYPE}")
def _multiply_add(op, target, left, right, addend):
    return _arithmetic(op, fused_multiply_add, target, left, right, addend)


@TABLE.handles(r"(?P<name>add|sub|fma)(?:\.rn)?\.f32\.(?P<type>f16|bf16)")
def _mixed(op, target, narrow, other, addend=None):
    """The last operand and the result are fp32, and the others 16 bits wide."""
    *narrows, wide = (narrow, other) if addend is None else (narrow, other, addend)

    def compute(*registers):
        values = [unpacked(bits, op["type"]) for bits in registers[:-1]]
        return F32.encode(_FUNCTIONS[op["name"]](*values, F32.decode(registers[-1])))

    sources = *map(op.source, narrows), op.source(wide, "f32")
    return elementwise(compute, op.target(target, "f32"), *sources)


@TABLE.handles(rf"(?P<name>min|max){_FLUSH}(?P<nan>\.NaN)?(?P<xorsign>\.xorsign\.abs)?\.{_TYPE}")
def _extreme(op, target, left, right):
    """Without `.NaN`, a number wins against NaN. Minus zero counts as less than zero."""

    def pick(lefts, rights):
        less = (lefts < rights) | ((lefts == rights) & np.signbit(lefts))
        picked = np.where(less == (op["name"] == "min"), lefts, rights)
        picked = np.where(np.isnan(lefts), rights, np.where(np.isnan(rights), lefts, picked))
        return np.where(np.isnan(lefts) | np.isnan(rights), np.nan, picked) if op["nan"] else picked

    def pick_magnitude(lefts, rights):
        magnitudes = pick(np.abs(lefts), np.abs(rights))
        return np.where(np.signbit(lefts) != np.signbit(rights), -magnitudes, magnitudes)

    return _arithmetic(op, pick_magnitude if op["xorsign"] else pick, target, left, right)


@TABLE.handles(
    rf"setp\.(?:(?P<name>{'|'.join(COMPARISONS)})(?P<or_nan>u)?|(?P<only>num|nan))"
    r"\.(?P<type>f32|f16|bf16)"
)
def _compare(op, target, left, right):
    def compare(*registers):
        lefts, rights = (unpacked(bits, op["type"]) for bits in registers)
        has_nan = np.isnan(lefts) | np.isnan(rights)
        if op["only"]:
            return has_nan if op["only"] == "nan" else ~has_nan
        holds = COMPARISONS[op["name"]](lefts, rights)
        return holds | has_nan if op["or_nan"] else holds

    return elementwise(compare, op.target(target, "pred"), op.source(left), op.source(right))
