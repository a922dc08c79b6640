"""The weight that `quantize_` leaves in a module: it looks like the original and stores FP8."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8_fx import attention, ops, reference, torch_internals
from fp8_fx.problem import E4M3, FLOATS
from fp8_fx.schemes import Setting
from fp8_fx.torch_internals import return_and_correct_aliasing, tree_leaves, tree_map_only
from fp8_fx.weights.packing import Packed, find_window, pack

aten = torch.ops.aten
FORMAT_VERSION = 1
Layout = tuple[Sequence[int], Sequence[int], int]


class FP8Weight(Tensor):
    """A view, with any strides, of a contiguous matrix that exists only as codes and scales.

    Products run the FP8 op. Other reads see the dequantized values. `copy_` requantizes, and
    every other write is refused.
    """

    codes: Tensor
    scale: Tensor
    setting: Setting
    transposed: bool  # The matrix is [inputs, outputs].

    __torch_function__ = torch_internals.no_torch_function  # type: ignore[assignment]

    def __new__(
        cls, packed: Packed, setting: Setting, transposed: bool, dtype: torch.dtype,
        layout: Layout | None = None,
    ) -> "FP8Weight":  # fmt: skip
        shape = packed.codes.shape[:: -1 if transposed else 1]
        size, stride, offset = layout or (shape, (shape[1], 1), 0)
        self = torch_internals.make_wrapper(
            cls, size, stride, offset, dtype=dtype, device=packed.codes.device
        )
        self.codes, self.scale = packed
        self.setting, self.transposed = setting, transposed
        return self

    @property
    def packed(self) -> Packed:
        return Packed(self.codes, self.scale)

    @property
    def view_layout(self) -> Layout:
        return tuple(self.shape), self.stride(), int(self.storage_offset())

    @property
    def is_whole(self) -> bool:
        shape = self.codes.shape[:: -1 if self.transposed else 1]
        return self.shape == shape and self.is_contiguous()

    def dequantize(self) -> Tensor:
        matrix = reference.dequantize(self.codes, self.scale).to(self.dtype)
        return (matrix.T if self.transposed else matrix).contiguous().as_strided(*self.view_layout)

    @property  # type: ignore[misc]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """PyTorch's own setter would swap the metadata and silently keep the old codes."""
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise _refusal("assigning `.data` of another shape, dtype or device")
        self.detach().copy_(value)

    def share_memory_(self) -> "FP8Weight":
        for each in self.packed:
            each.share_memory_()
        return self

    def storage(self) -> Any:
        """safetensors asks for this, and would fail with a message about invalid storage."""
        raise RuntimeError(
            "An FP8 weight is two tensors, codes and scales. Save it with "
            "torch.save(model.state_dict()), not with safetensors or save_pretrained."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FP8Weight({self.setting.scheme}, {list(self.shape)}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {
            "version": FORMAT_VERSION,
            "codes": self.codes.view(torch.uint8),  # Plain pickle cannot load FP8 tensors.
            "scale": self.scale,
            "setting": dataclasses.asdict(self.setting),
            "transposed": self.transposed,
            "dtype": self.dtype,
            "layout": self.view_layout,
            "parameter": isinstance(self, torch.nn.Parameter),
        }
        return restore, (state,)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scale"], (self.setting, self.transposed, self.dtype, self.view_layout[2])

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> "FP8Weight":
        setting, transposed, dtype, offset = context
        return FP8Weight(Packed(**inner), setting, transposed, dtype, (size, stride, offset))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        name = torch_internals.operator_name(func)
        handler = _HANDLERS.get(name) or (_view if func.is_view else _decompose)
        with torch.no_grad():
            result = handler(func, *args, **kwargs)
            if result is not NotImplemented:
                return result
            written = kwargs.get("out", args[0]) if torch_internals.schema_writes(func) else None
            if any(isinstance(each, FP8Weight) for each in tree_leaves(written)):
                raise _refusal(f"`{name}`")
            args, kwargs = tree_map_only(FP8Weight, FP8Weight.dequantize, (args, kwargs))
            return func(*args, **kwargs)


def restore(state: dict[str, Any]) -> Tensor:
    """Pickles refer to this function by name, so it must stay here."""
    if state["version"] > FORMAT_VERSION:
        raise ValueError(
            f"This FP8 weight has format {state['version']}; upgrade fp8_fx to load it."
        )
    weight = FP8Weight(
        Packed(state["codes"].view(E4M3), state["scale"]),
        Setting(**state["setting"]),
        state["transposed"],
        state["dtype"],
        state["layout"],
    )
    return torch.nn.Parameter(weight, requires_grad=False) if state["parameter"] else weight


torch.serialization.add_safe_globals([restore])


def _refusal(what: str) -> RuntimeError:
    return RuntimeError(
        f"fp8_fx.quantize_ freed this weight's original values, so {what} cannot change it. "
        "Merge adapters or edit weights before quantize_, or load a whole new weight with "
        "load_state_dict or copy_."
    )


def _view(func: Any, weight: FP8Weight, *args: Any, **kwargs: Any) -> Any:
    if (result := _decompose(func, weight, *args, **kwargs)) is not NotImplemented:
        return result  # Such as `to` or `reshape`, which may be a view or a copy.
    with torch_internals.outside_tracing():
        stand_in = torch.empty(weight.codes.numel(), dtype=weight.dtype, device="meta")
        views = func(stand_in.as_strided(*weight.view_layout), *args, **kwargs)

    def wrap(view: Tensor) -> FP8Weight:
        if view.dtype != weight.dtype:
            raise _refusal("a view of its bits")
        layout = (view.shape, view.stride(), int(view.storage_offset()))
        with torch.inference_mode(weight.is_inference()):
            return FP8Weight(weight.packed, weight.setting, weight.transposed, weight.dtype, layout)

    views = tree_map_only(Tensor, wrap, views)
    return return_and_correct_aliasing(func, (weight, *args), kwargs, views)


def _decompose(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Under `inference_mode`, composite ops such as `linear` arrive whole."""
    return func.decompose(*args, **kwargs)


def _duplicate(func: Any, weight: FP8Weight, **options: Any) -> Any:
    dtype = options.get("dtype") or weight.dtype
    if not (weight.is_whole and dtype.is_floating_point):
        return NotImplemented
    device = options.get("device") or weight.device
    packed = Packed(*(each.to(device, copy=True) for each in weight.packed))
    return FP8Weight(packed, weight.setting, weight.transposed, dtype)


def _copy(func: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not (isinstance(target, FP8Weight) and target.is_whole):
        return NotImplemented
    if isinstance(source, FP8Weight):
        if source.is_whole and (source.shape, source.transposed) == (
            target.shape,
            target.transposed,
        ):
            target.codes.copy_(source.codes)
            target.scale.copy_(source.scale)
            return target
        source = source.dequantize()
    source = source.to(target.device).expand(target.shape)
    pack(source.T if target.transposed else source, target.packed)
    return target


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """`x @ weight + bias` in FP8, if `weight` is a range of whole channels as [inputs, outputs]."""
    if not isinstance(weight, FP8Weight) or x.dtype != weight.dtype or x.dtype not in FLOATS:
        return NotImplemented
    stored = weight.codes.shape[:: -1 if weight.transposed else 1]
    shape, stride, offset = weight.view_layout
    window = find_window(stored, (stored[1], 1), offset, shape[:-3:-1], stride[:-3:-1])
    if window is None or window.transposed != weight.transposed or any(stride[:-2]):
        return NotImplemented
    codes, scale = weight.packed.channels(window.start, window.stop)
    x = x.dequantize() if isinstance(x, FP8Weight) else x
    return ops.linear(x, [codes], [scale], [bias], [None], **dataclasses.asdict(weight.setting))[0]


def _addmm(func: Any, bias: Tensor, x: Tensor, weight: Tensor, **factors: Any) -> Any:
    plain = bias.shape == weight.shape[1:] and all(each == 1 for each in factors.values())
    return _product(x, weight, bias) if plain else NotImplemented


def _attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return attention.SPELLED_OUT[torch_internals.operator_name(func)](*args, **kwargs)
    except attention.Unsupported:
        return NotImplemented


_HANDLERS: dict[str | None, Callable[..., Any]] = {
    "clone": _duplicate,
    "_to_copy": _duplicate,
    "copy_": _copy,
    "mm": lambda func, x, weight, *rest, **out: (
        NotImplemented if rest or out else _product(x, weight)
    ),
    "addmm": _addmm,
    **dict.fromkeys(attention.SPELLED_OUT, _attention),
}
_HANDLERS["bmm"] = _HANDLERS["mm"]  # `matmul` expands the weight for some strided inputs.
