"""See each product with a selected weight while a model runs eagerly.

Hooks on modules would miss attention's projections and every use of a weight outside its module.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from fp8_fx.accuracy.isolation import device_for
from fp8_fx.compat.tensors import operator_name, tree_map_only, version
from fp8_fx.formats.format import FLOATS
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place, expert_weights
from fp8_fx.ops import attention
from fp8_fx.ops.products import FORMS, product_of
from fp8_fx.weights.packing import misfit, quantize_weight
from fp8_fx.weights.tensor import FP8Weight

_ORDINARY = (nn.Parameter, Tensor)


@dataclass(eq=False)
class Selected:
    """An unquantized weight to which the recipe gives a scheme."""

    weight: Tensor
    users: list[Place]
    setting: Setting
    has_experts: bool  # It is a stack, or one matrix of which each expert uses a range of rows.


class Observation(NamedTuple):
    selected: Selected
    x: Tensor
    source: int  # equal for products that read the same input
    experts: Sequence[int]  # whose matrices it multiplies by, if that is known
    expert_count: int  # of the whole weight
    ends: Tensor | None  # where each expert's tokens end
    bias: Tensor | None
    whole: bool  # It uses all of the weight.
    transposed: bool  # It reads the weight as [inputs, outputs].
    exact: Tensor
    quantized: Callable[[Setting], Tensor]  # computes the same product in a scheme

    def tokens_by_expert(self) -> dict[int, Tensor]:
        """The rows that met each expert's matrix."""
        if self.ends is not None:
            parts = self.x.tensor_split(self.ends.tolist())
        elif self.x.ndim > 2 and self.x.shape[-3] == len(self.experts):
            parts = self.x.unbind(-3)
        else:
            parts = (self.x,) * len(self.experts)
        found = defaultdict(list)
        for expert, part in zip(self.experts, parts, strict=False):
            found[expert].append(part.reshape(-1, part.shape[-1]))
        joined = {expert: torch.cat(pieces) for expert, pieces in found.items()}
        # Llama 4 gives every token to every expert, as zeros where it was not routed.
        return {expert: rows[rows.any(1)] for expert, rows in joined.items()}


def _is_dense(weight: Tensor) -> bool:
    ordinary = type(weight) in _ORDINARY and weight.layout == torch.strided
    return ordinary and (weight.is_contiguous() or weight.mT.is_contiguous())


def _select(catalog: Catalog) -> list[Selected]:
    found = []
    for first, *_ in catalog.places.values():
        weight = getattr(catalog.modules[first.path], first.attribute)
        if _is_dense(weight) and weight.dtype in FLOATS and weight.numel():
            users = catalog.users(weight)
            if setting := catalog.decide(weight, users).setting:
                routed = first.attribute in expert_weights(catalog.modules[first.path])
                found.append(Selected(weight, users, setting, routed or weight.ndim > 2))
    return found


class _Operand(NamedTuple):
    """The memory that a product reads: a selected weight, or a copy of some of its experts."""

    selected: Selected
    stored: Tensor
    experts: Sequence[int]  # whose matrices those are, if they are a stack


class Observer(TorchFunctionMode):
    """The model goes on with what `visit` returns for each product.

    With `offload`, a model on the CPU has those products computed by a GPU, if there is one.
    """

    visit: Callable[[Observation], Tensor]

    def __init__(self, catalog: Catalog, offload: bool = False) -> None:
        self.by_storage: dict[UntypedStorage, list[Selected]] = defaultdict(list)
        for selected in _select(catalog):
            self.by_storage[selected.weight.untyped_storage()].append(selected)
        self.offload = offload
        # By storage, while it lives: the results of `stack[ids]`, and the inputs seen so far.
        self.picks: WeakKeyDictionary[UntypedStorage, tuple[Selected, list[int]]] = (
            WeakKeyDictionary()
        )
        self.sources: WeakKeyDictionary[UntypedStorage, dict[Hashable, int]] = WeakKeyDictionary()
        self.numbers = itertools.count()

    def calling(self, visit: Callable[[Observation], Tensor]) -> "Observer":
        self.visit = visit
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator_name(func) or getattr(func, "__name__", "")
        if name in attention.SPELLED_OUT:
            try:
                with self:
                    return attention.SPELLED_OUT[name](*args, **kwargs)
            except attention.Unsupported:
                return func(*args, **kwargs)
        if name in FORMS and "out" not in kwargs:
            observation = self._observe(name, func, args, kwargs)
            if observation is not None:
                return self.visit(observation)
        result = func(*args, **kwargs)
        if name == "__getitem__":
            self._note_pick(args[0], args[1], result)
        return result

    def _observe(
        self, name: str, func: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Observation | None:
        x, given, flipped, bias, ends, *_ = product_of(name, args, kwargs)
        operand = given
        if name == "bmm" and self._behind(x):  # `w @ x` is the transpose of `x.mT @ w.mT`.
            given, operand, x = x, x.mT, operand.mT
        found = self._behind(operand)
        if found is None or type(x) not in _ORDINARY:
            return None
        selected, stored, experts = found
        offset = int(operand.storage_offset() - stored.storage_offset())
        count = len(selected.weight) if stored.ndim == 3 else 1
        inputs = -2 if flipped else -1
        K, input_stride = operand.shape[inputs], operand.stride(inputs)
        if stored.ndim == 3 and operand.ndim == 2:  # a step of a loop over experts
            index = offset // stored[0].numel()
            stored, experts = stored[index], experts[index : index + 1]
        elif stored.ndim == 2 and selected.has_experts and operand.numel():  # the same, in DBRX
            count, experts = stored.numel() // operand.numel(), [offset // operand.numel()]
            if input_stride == stored.stride(0):  # Its range of the rows is a range of the inputs.
                K = len(stored)
        elif (operand.shape[:-2], operand.stride(0)) != (stored.shape[:-2], stored.stride(0)):
            experts = ()
        views = stored.detach(), stored.detach().mT
        fitting = [view for view in views if (view.shape[-1], view.stride(-1)) == (K, input_stride)]
        if not fitting or misfit(selected.setting, K):
            return None
        matrix = fitting[0]  # as [outputs, inputs]

        def call_with(change: Callable[[Tensor], Tensor]) -> Tensor:
            new_args, new_kwargs = tree_map_only(Tensor, change, (args, kwargs))
            return func(*new_args, **new_kwargs)

        def quantized(setting: Setting) -> Tensor:
            view = _quantized_view(matrix, given, setting)
            return call_with(lambda tensor: view if tensor is given else tensor)

        # A GPU would not follow the CPU's autocast.
        if self.offload and device_for(x) != x.device and not torch.is_autocast_enabled("cpu"):
            exact = call_with(lambda tensor: tensor.to(device_for(x))).to(x.device)
        else:
            exact = func(*args, **kwargs)
        return Observation(
            selected=selected,
            x=x,
            source=self._source(x),
            experts=experts,
            expert_count=count,
            ends=ends,
            bias=bias,
            whole=operand.numel() == matrix.numel(),
            transposed=matrix is views[1],
            exact=exact,
            quantized=quantized,
        )

    def _behind(self, operand: Tensor) -> _Operand | None:
        """Several weights may lie in one storage."""
        if type(operand) not in _ORDINARY or operand.ndim < 2 or operand.layout != torch.strided:
            return None
        if operand.is_neg():
            return None
        if pick := self.picks.get(operand.untyped_storage()):
            selected, ids = pick
            shape = len(ids), *selected.weight.shape[1:]
            return _Operand(selected, operand.as_strided(shape, selected.weight.stride(), 0), ids)
        for selected in self.by_storage.get(operand.untyped_storage(), ()):
            weight = selected.weight
            offset = operand.storage_offset() - weight.storage_offset()
            if operand.dtype == weight.dtype and 0 <= offset < weight.numel():
                return _Operand(selected, weight, range(len(weight)) if weight.ndim == 3 else ())
        return None

    def _note_pick(self, stack: Tensor, ids: object, result: Tensor) -> None:
        if not (isinstance(ids, Tensor) and ids.ndim == 1):
            return
        found = self._behind(stack)
        if found and stack is found.selected.weight and stack.ndim == 3 and result.is_contiguous():
            experts = torch.arange(len(stack), device=ids.device)[ids].tolist()
            self.picks[result.untyped_storage()] = found.selected, experts

    def _source(self, x: Tensor) -> int:
        if x.is_inference() or x.layout != torch.strided:  # Writes to these cannot be seen.
            return next(self.numbers)
        # Each Conv1D flattens its input for itself.
        layout = x.stride(-1) if x.is_contiguous() else (x.shape, x.stride())
        key = x.storage_offset(), x.numel(), x.shape[-1], layout, version(x)
        return self.sources.setdefault(x.untyped_storage(), {}).setdefault(key, next(self.numbers))


def _quantized_view(matrix: Tensor, view: Tensor, setting: Setting) -> Tensor:
    """`matrix` is the weight as [outputs, inputs]. To keep its codes would be to copy the model."""
    layout = view.shape, view.stride(), int(view.storage_offset() - matrix.storage_offset())
    quantized = quantize_weight(matrix, setting.weight_format)
    return FP8Weight(quantized, setting, not matrix.is_contiguous(), matrix.dtype, layout)
