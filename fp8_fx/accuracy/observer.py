"""See each product with a selected weight while a model runs eagerly.

Hooks on modules would miss attention's projections and every use of a weight outside its module.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8_fx.compat.tensors import operator_name, tree_map_only
from fp8_fx.formats.format import FLOATS, Quantized
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog, Place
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


class Observation(NamedTuple):
    selected: Selected
    x: Tensor
    bias: Tensor | None
    whole: bool  # It uses all of the weight.
    transposed: bool  # It reads the weight as [inputs, outputs].
    exact: Tensor
    quantized: Callable[[], Tensor]  # computes the same product in the weight's scheme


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
                found.append(Selected(weight, users, setting))
    return found


class Observer(TorchFunctionMode):
    """The model goes on with what `visit` returns for each product."""

    visit: Callable[[Observation], Tensor]

    def __init__(self, catalog: Catalog) -> None:
        self.by_storage: dict[Any, list[Selected]] = defaultdict(list)
        for each in _select(catalog):
            self.by_storage[each.weight.untyped_storage()].append(each)
        self.quantized: dict[tuple[Selected, bool], Quantized] = {}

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
        result = func(*args, **kwargs)
        if name not in FORMS or "out" in kwargs:
            return result
        x, operand, flipped, bias, *_ = product_of(name, args, kwargs)
        selected = self._behind(operand)
        if selected is None or type(x) not in _ORDINARY:
            return result
        inputs = -2 if flipped else -1
        along = operand.shape[inputs], operand.stride(inputs)
        views = selected.weight.detach(), selected.weight.detach().mT
        matrix = next((m for m in views if (m.shape[-1], m.stride(-1)) == along), None)
        if matrix is None or misfit(selected.setting, along[0]):
            return result

        def quantized() -> Tensor:
            view = self._quantized_view(selected, matrix, operand)
            swapped = tree_map_only(Tensor, lambda t: view if t is operand else t, (args, kwargs))
            return func(*swapped[0], **swapped[1])

        whole, transposed = operand.numel() == matrix.numel(), matrix is views[1]
        return self.visit(Observation(selected, x, bias, whole, transposed, result, quantized))

    def _behind(self, operand: Any) -> Selected | None:
        """Several weights may lie in one storage."""
        if type(operand) not in _ORDINARY or operand.ndim < 2 or operand.layout != torch.strided:
            return None
        for each in () if operand.is_neg() else self.by_storage.get(operand.untyped_storage(), ()):
            offset = operand.storage_offset() - each.weight.storage_offset()
            if operand.dtype == each.weight.dtype and 0 <= offset < each.weight.numel():
                return each
        return None

    def _quantized_view(self, selected: Selected, matrix: Tensor, view: Tensor) -> Tensor:
        """`matrix` is the weight as [outputs, inputs]."""
        transposed = not matrix.is_contiguous()
        if (selected, transposed) not in self.quantized:
            self.quantized[selected, transposed] = quantize_weight(
                matrix, selected.setting.weight_format
            )
        layout = view.shape, view.stride(), int(view.storage_offset() - matrix.storage_offset())
        quantized = self.quantized[selected, transposed]
        return FP8Weight(quantized, selected.setting, transposed, matrix.dtype, layout)
