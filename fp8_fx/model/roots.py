"""Which models a compiled module or function runs."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any

from torch import nn

from fp8_fx.compat.dynamo import uncompiled


def module_behind(target: Any) -> nn.Module | None:
    """The module that `target` is, or whose method it is, under any wrappers."""
    while target is not None:
        target = uncompiled(target)
        if isinstance(target, nn.Module):
            return target
        if isinstance(getattr(target, "__self__", None), nn.Module):
            target = target.__self__
        elif isinstance(target, functools.partial):
            target = target.func
        else:
            target = getattr(target, "__wrapped__", None)
    return None


def roots_of(target: Callable[..., Any], arguments: Sequence[object] = ()) -> dict[str, nn.Module]:
    """The models that a compiled callable runs, by prefix. A sole model has none."""
    if (module := module_behind(target)) is not None:
        return {"": module}
    values = _values_in_reach(target, arguments)
    modules = {name: value for name, value in values.items() if isinstance(value, nn.Module)}
    inner = {id(part) for module in modules.values() for part in list(module.modules())[1:]}
    # A model that goes by several names keeps the last.
    outer = {id(module): name for name, module in modules.items() if id(module) not in inner}
    roots = {name: uncompiled(modules[name]) for name in outer.values()}
    return {"": next(iter(roots.values()))} if len(roots) == 1 else roots


def _values_in_reach(target: Callable[..., Any], arguments: Sequence[object]) -> dict[str, object]:
    """A function's arguments, the globals and closure that it uses, and its object's attributes."""
    values = {f"arg{index}": value for index, value in enumerate(arguments)}
    function = inspect.unwrap(target)
    while isinstance(function, functools.partial):
        values |= {f"partial{index}": value for index, value in enumerate(function.args)}
        values |= function.keywords
        function = function.func
    if hasattr(function, "__code__"):
        code = function.__code__
        values |= {name: function.__globals__.get(name) for name in code.co_names}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != CellType():  # An empty cell has no contents to read.
                values[name] = cell.cell_contents
    owner = getattr(function, "__self__", function)
    return values | getattr(owner, "__dict__", {})
