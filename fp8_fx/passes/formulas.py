"""Elementwise nodes as sympy expressions, to tell which activation a formula spells.

Expressions are kept expanded, with sigmoid written as tanh, so that equal functions have equal
terms. Sampling would not do: two functions can agree at every point tried and differ elsewhere.
"""

import inspect
import math
from collections.abc import Callable, Mapping

import sympy
from torch import fx

from fp8_fx.passes.nodes import name_of

INPUT = sympy.Symbol("y")
# Models round the constants of these formulas to as few as eight digits.
_TOLERANCE = 1e-7
# No activation needs more, and a limit keeps expansion cheap.
_MOST_TERMS = 4


def _sigmoid(input: sympy.Expr) -> sympy.Expr:
    return (1 + sympy.tanh(input / 2)) / 2


def _gelu(input: sympy.Expr, approximate: str = "none") -> sympy.Expr:
    if approximate == "tanh":
        return input * (1 + sympy.tanh(math.sqrt(2 / math.pi) * (input + 0.044715 * input**3))) / 2
    return input * (1 + sympy.erf(input / math.sqrt(2))) / 2


def _divide(input: sympy.Expr, other: object) -> sympy.Expr | None:
    """Only by a constant: sympy would cancel `y / y`, which is NaN at zero."""
    return input / other if isinstance(other, int | float) and other else None


# The parameters have PyTorch's names, because calls may pass them by keyword.
_OPERATIONS: dict[str, Callable[..., sympy.Expr | None]] = {
    "add": lambda input, other, alpha=1: input + alpha * other,
    "radd": lambda input, other: input + other,
    "sub": lambda input, other, alpha=1: input - alpha * other,
    "rsub": lambda input, other: other - input,
    "mul": lambda input, other: input * other,
    "rmul": lambda input, other: input * other,
    "div": _divide,
    "truediv": _divide,
    "neg": lambda input: -input,
    "square": lambda input: input**2,
    "pow": lambda input, exponent: input ** int(exponent) if exponent in (2, 3) else None,
    "tanh": lambda input: sympy.tanh(input),
    "erf": lambda input: sympy.erf(input),
    "sigmoid": _sigmoid,
    "silu": lambda input, inplace=False: input * _sigmoid(input),
    "gelu": _gelu,
}
_ACTIVATIONS = {
    "silu": sympy.expand(INPUT * _sigmoid(INPUT)),
    "gelu": sympy.expand(_gelu(INPUT)),
    "gelu_tanh": sympy.expand(_gelu(INPUT, "tanh")),
}


def formula_of(node: fx.Node, known: Mapping[fx.Node, sympy.Expr]) -> sympy.Expr | None:
    """What a node computes from the nodes in `known`, if it is a short formula of them alone."""
    operation = _OPERATIONS.get(name_of(node))
    if operation is None or not all(source in known for source in node.all_input_nodes):
        return None
    if not node.kwargs.keys() <= inspect.signature(operation).parameters.keys():
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
    if len(args) > 2 or (formula := operation(*args, **kwargs)) is None:
        return None
    formula = sympy.expand(formula)
    return formula if len(sympy.Add.make_args(formula)) <= _MOST_TERMS else None


def activation_like(formula: sympy.Expr) -> str | None:
    for name, activation in _ACTIVATIONS.items():
        if _alike(formula, activation):
            return name
    return None


def _alike(one: sympy.Expr, other: sympy.Expr) -> bool:
    """Whether two expanded expressions are the same, but for rounding in their constants."""
    (factor, one), (other_factor, other) = one.as_coeff_Mul(), other.as_coeff_Mul()
    if not math.isclose(factor, other_factor, rel_tol=_TOLERANCE):
        return False
    if not one.args or one.func != other.func or len(one.args) != len(other.args):
        return bool(one == other)
    if one.is_Add or one.is_Mul:  # The order of their terms depends on the constants.
        return all(any(_alike(a, b) for a in one.args) for b in other.args)
    return all(map(_alike, one.args, other.args))
