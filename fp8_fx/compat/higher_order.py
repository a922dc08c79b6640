"""Higher-order ops, such as checkpointing and `torch.cond`, which take graphs as arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch._dynamo import guards
from torch._dynamo.variables import higher_order_ops
from torch._higher_order_ops import utils
from torch._ops import HigherOrderOperator

_METADATA_GUARD = "TENSOR_SUBCLASS_METADATA_MATCH"


class Passing(NamedTuple):
    """How an op passes operands to its bodies. All are positions among its arguments."""

    bodies: tuple[int, ...]
    # The operands that each body gets unchanged, as its last inputs. Loops have others before.
    operands: int
    spread: bool = False  # They are the arguments from there on, and not one list.
    name: int | None = None  # Calls with the same name share one compiled body.
    needs_plain_tensors: bool = True

    def operands_in(self, args: Sequence[Any]) -> list[Any]:
        return list(args[self.operands :] if self.spread else args[self.operands])

    def with_operands(self, args: Sequence[Any], operands: Sequence[Any]) -> tuple[Any, ...]:
        before = args[: self.operands]
        if self.spread:
            return *before, *operands
        return *before, tuple(operands), *args[self.operands + 1 :]


_PASSING = {
    "tag_activation_checkpoint": Passing(
        bodies=(0,), operands=1, spread=True, needs_plain_tensors=False
    ),
    "invoke_subgraph": Passing(bodies=(0,), operands=2, spread=True, name=1),
    "cond": Passing(bodies=(1, 2), operands=3),
    "while_loop": Passing(bodies=(0, 1), operands=3),
    "scan": Passing(bodies=(0,), operands=3),
    "map_impl": Passing(bodies=(0,), operands=2),
}


def is_higher_order(target: object) -> bool:
    return isinstance(target, HigherOrderOperator)


def passing_of(target: object) -> Passing | None:
    return _PASSING.get(target.name()) if isinstance(target, HigherOrderOperator) else None


def intercept_calls(change: Callable[[Passing, tuple[Any, ...]], tuple[Any, ...]]) -> None:
    """Let `change` replace the arguments of each of these ops, before autograd or tracing sees it.

    They have no rule for tensor subclasses, and one that is registered would come too late.
    """
    call = HigherOrderOperator.__call__

    @functools.wraps(call)
    def intercepted(op: HigherOrderOperator, /, *args: Any, **kwargs: Any) -> Any:
        passing = passing_of(op)
        return call(op, *(change(passing, args) if passing else args), **kwargs)

    HigherOrderOperator.__call__ = intercepted  # type: ignore[method-assign, assignment]


def allow_as_operand(subclass: type) -> None:
    """Some versions of Dynamo fail on any tensor subclass when they look for aliased operands."""
    collect, storages_of = utils._collect_fake_inputs, higher_order_ops.get_tensor_storages

    def collect_inner(inputs: Sequence[Any]) -> list[Any]:
        found = []
        for item in inputs:
            value: Any = getattr(getattr(item, "node", item), "meta", {}).get("example_value")
            if type(value) is subclass:
                found += _inner_tensors(value)
            else:
                found += collect([item])
        return found

    def inner_storages(tensor: Any) -> set[Any]:
        parts = _inner_tensors(tensor) if type(tensor) is subclass else [tensor]
        return {storage for part in parts for storage in storages_of(part)}

    utils._collect_fake_inputs = collect_inner
    higher_order_ops.get_tensor_storages = inner_storages


def _inner_tensors(wrapper: Any) -> list[Any]:
    return [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]


def check_type_before_reuse() -> None:
    """To reuse a region's trace, Dynamo compares a subclass's metadata, at times before its type.

    It would then fail on a block that has a plain weight where the traced one has a converted one.
    """
    checks = getattr(guards, "GUARD_VALUE_DISPATCH", {})  # torch 2.11 traces each call anew.
    if (check := checks.get(_METADATA_GUARD)) is None:
        return

    def matches(value: object, expected: object) -> bool:
        return hasattr(value, "__tensor_flatten__") and check.eval_fn(value, expected)

    checks[_METADATA_GUARD] = check._replace(eval_fn=matches)
