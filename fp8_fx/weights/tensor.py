"""The weight that `quantize_` leaves in a module: it looks like the original and holds codes."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fp8_fx.compat.sharding import fsdp_layout, running_sharder
from fp8_fx.compat.tensors import (
    OpOverload,
    is_in_backward,
    is_jit_tracing,
    make_wrapper,
    never_trace,
    no_torch_function,
    operator_name,
    outside_tracing,
    return_and_correct_aliasing,
    schema_writes,
    tree_leaves,
    tree_map_only,
)
from fp8_fx.formats.format import Quantized, as_bytes
from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels.devices import gpu_of
from fp8_fx.kernels.problem import contiguous_strides
from fp8_fx.ops.usage import share_usage, usage_of
from fp8_fx.weights import fsdp
from fp8_fx.weights.codes import are_codes, codes_error
from fp8_fx.weights.eager import SHORTCUTS, KnownLaunch
from fp8_fx.weights.packing import oriented, prepare, quantize_weight, write
from fp8_fx.weights.products import PRODUCTS, nested_product

FORMAT_VERSION = 2
_OTHER_PRODUCTS = ("linear", "matmul", "addmv", "baddbmm", "addbmm", "convolution")
_NOT_ONE_ARRAY = (
    "A quantized weight is several tensors, codes and scales, so it has no single array of bytes. "
    "Save it with fp8_fx.save or torch.save. Offload it to the CPU, not to disk, or give the "
    "modules that must go to disk the recipe entry None."
)
NO_TORCHSCRIPT = (
    "TorchScript would save a quantized weight without its codes and scales. "
    "Use torch.export.export in place of torch.jit.trace and torch.jit.script."
)
_DEFAULT = Setting()
_Context = tuple[Setting, bool, torch.dtype, int]  # all of a weight but its tensors and strides
ViewLayout = tuple[Sequence[int], Sequence[int], int]  # size, stride and offset


class FP8Weight(Tensor):
    """A view, with any strides, of a matrix or a stack that exists only as codes and scales.

    Products run our op. Other reads see the dequantized values. `copy_` requantizes, and
    every other write is refused.
    """

    codes: Tensor
    scale: Tensor
    block_scales: Tensor | None
    input_scale: Tensor | None
    setting: Setting
    transposed: bool  # The matrix is [inputs, outputs].
    # What `eager.py` has worked out for each form of call.
    launches: dict[Hashable, KnownLaunch | None]
    is_padded = False  # FSDP2 made it, to hold one rank's part.

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(
        cls,
        quantized: "Quantized | FP8Weight",
        setting: Setting = _DEFAULT,
        transposed: bool = False,
        dtype: torch.dtype = torch.float32,
        layout: ViewLayout | None = None,
        requires_grad: bool = False,
    ) -> "FP8Weight":
        # accelerate calls a parameter's type on its new value.
        if isinstance(quantized, FP8Weight):
            return torch.nn.Parameter(quantized, requires_grad)  # type: ignore[return-value]
        if isinstance(quantized, Tensor):
            raise TypeError(
                "A quantized weight cannot be made from a plain tensor. Load a checkpoint into a "
                "converted model with fp8_fx.load(model, path)."
            )
        shape = oriented(quantized.shape, transposed)
        size, stride, offset = layout or (shape, contiguous_strides(shape), 0)
        self = make_wrapper(cls, size, stride, offset, dtype=dtype, device=quantized.codes.device)
        _, self.codes, self.scale, self.block_scales, self.input_scale = quantized
        self.setting, self.transposed, self.launches = setting, transposed, {}
        return self

    @property
    def quantized(self) -> Quantized:
        return Quantized(
            self.setting.weight_format, self.codes, self.scale, self.block_scales, self.input_scale
        )

    @property
    def view_layout(self) -> ViewLayout:
        return tuple(self.shape), self.stride(), int(self.storage_offset())

    @property
    def is_whole(self) -> bool:
        return (
            self.shape == oriented(self.quantized.shape, self.transposed) and self.is_contiguous()
        )

    def set_input_scale(self, scale: Tensor | None) -> None:
        """In place if there is one, so that CUDA graphs see it. None makes the scale dynamic."""
        usage_of(self.codes).rescalings += 1
        if scale is None:
            self.input_scale = None
            return
        if self.input_scale is None or self.input_scale.numel() < scale.numel():
            with torch.inference_mode(False):
                self.input_scale = self.scale.new_empty(scale.numel())
        self.input_scale.data.copy_(scale)

    def dequantize(self) -> Tensor:
        # In the body of a higher-order op, the codes are bytes.
        matrix = (
            self.setting.weight_format.wrap(**self.quantized.tensors).dequantize().to(self.dtype)
        )
        return (matrix.mT if self.transposed else matrix).contiguous().as_strided(*self.view_layout)

    @property  # type: ignore[misc]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Take over another `FP8Weight`'s storage, as offloading does, or quantize plain values."""
        if isinstance(value, FP8Weight):
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]  # This sets only the metadata.
            _, self.codes, self.scale, self.block_scales, self.input_scale = value.quantized
            self.setting, self.transposed, self.launches = value.setting, value.transposed, {}
            return
        _require_values(value)
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise _refusal("assigning `.data` of another shape, dtype or device")
        with torch.no_grad():
            self.copy_(value)

    def map(self, function: Callable[[Tensor], Tensor]) -> "FP8Weight":
        """The same view of what `function` makes of the codes and of each scale."""
        quantized = self.quantized.map(function)
        return FP8Weight(quantized, self.setting, self.transposed, self.dtype, self.view_layout)

    def share_memory_(self) -> "FP8Weight":
        self.quantized.map(Tensor.share_memory_)
        return self

    def pin_memory(self) -> "FP8Weight":  # type: ignore[override]
        pinned = self.map(Tensor.pin_memory)
        share_usage(self.codes, pinned.codes)
        return pinned

    def is_pinned(self) -> bool:  # type: ignore[override]
        return all(tensor.is_pinned() for tensor in self.quantized.tensors.values())

    def record_stream(self, stream: torch.Stream) -> None:  # type: ignore[override]
        for tensor in self.quantized.tensors.values():
            tensor.record_stream(stream)

    def fsdp_pre_all_gather(self, mesh: object) -> tuple[list[Tensor], fsdp.Gathering]:
        """The form with more arguments demands that all tensors have the weight's own shape."""
        return fsdp.before_gather(self)

    def fsdp_post_all_gather(
        self,
        gathered: Sequence[Tensor],
        about: fsdp.Gathering,
        dtype: torch.dtype,
        *,
        out: "FP8Weight | None" = None,
    ) -> tuple["FP8Weight", tuple[()]] | None:
        if out is not None:  # It is a view of `gathered` already.
            return None
        whole = fsdp.after_gather(self, gathered, about)
        return FP8Weight(whole, self.setting, self.transposed, dtype), ()

    def data_ptr(self) -> int:
        """accelerate takes tensors with the same address for one, and a wrapper's own is zero.

        It is negative, so that a kernel that is given this tensor cannot read codes as values.
        """
        return -self.codes.data_ptr()

    def storage(self) -> NoReturn:
        """safetensors asks for this, and would fail with a message about invalid storage."""
        raise RuntimeError(_NOT_ONE_ARRAY)

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise RuntimeError(_NOT_ONE_ARRAY)

    def __dlpack__(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(_NOT_ONE_ARRAY)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FP8Weight({self.setting.scheme}, {list(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "FP8Weight":
        """PyTorch's own takes a tensor whose `data_ptr` is not zero to have a storage."""
        clone = self.map(lambda tensor: copy.deepcopy(tensor, memo))
        memo[id(self)] = clone
        # Such as the mark that makes it a parameter.
        marks = {name: mark for name, mark in vars(self).items() if name not in vars(clone)}
        vars(clone).update(copy.deepcopy(marks, memo))
        clone.requires_grad_(self.requires_grad)
        return clone

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        quantized = self.quantized.map(as_bytes)
        state = {
            "version": FORMAT_VERSION,
            "codes": quantized.codes,
            "scale": quantized.scale,
            "blocks": quantized.block_scales,
            "input_scale": quantized.input_scale,
            "setting": self.setting.as_dict(),
            "transposed": self.transposed,
            "dtype": self.dtype,
            "layout": self.view_layout,
            "parameter": isinstance(self, torch.nn.Parameter),
        }
        return restore, (state,)

    def __tensor_flatten__(self) -> tuple[list[str], _Context]:
        """Dynamo's guards call this twice for each weight on every call, so it must be quick."""
        names = ["codes", "scale"]
        if self.block_scales is not None:
            names.append("block_scales")
        if self.input_scale is not None:
            names.append("input_scale")
        return names, (self.setting, self.transposed, self.dtype, int(self.storage_offset()))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: _Context, size: Sequence[int], stride: Sequence[int]
    ) -> "FP8Weight":
        setting, transposed, dtype, offset = context
        quantized = Quantized(setting.weight_format, **inner)
        return FP8Weight(quantized, setting, transposed, dtype, (size, stride, offset))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_jit_tracing():
            raise RuntimeError(NO_TORCHSCRIPT)
        shortcut = None if kwargs else SHORTCUTS.get(func)
        if shortcut and (result := shortcut(*args)) is not None:
            return result
        kwargs = kwargs or {}
        name = operator_name(func)
        handler = _HANDLERS.get(name) or (_view if func.is_view else _decompose)
        if name in ("linear", "matmul") and any(operand.is_nested for operand in args[:2]):
            handler = nested_product
        with torch.no_grad():
            result = handler(func, *args, **kwargs)
            if result is NotImplemented:
                result = _on_dequantized(func, args, kwargs)
            return result


# Where Dynamo gives up on a frame, such as a loop over experts, it tries the frames called from it.
never_trace(FP8Weight.__torch_dispatch__)


def restore(state: dict[str, Any]) -> Tensor:
    """Pickles refer to this function by name, so it must stay here."""
    if state["version"] > FORMAT_VERSION:
        raise ValueError(
            f"This FP8 weight has format {state['version']}; upgrade fp8_fx to load it."
        )
    setting = Setting(**state["setting"])
    block_scales, input_scale = state.get("blocks"), state.get("input_scale")  # not in version 1
    quantized = prepare(
        setting.weight_format.wrap(state["codes"], state["scale"], block_scales, input_scale)
    )
    weight = FP8Weight(quantized, setting, state["transposed"], state["dtype"], state["layout"])
    return torch.nn.Parameter(weight, requires_grad=False) if state["parameter"] else weight


torch.serialization.add_safe_globals([restore])


def _refusal(what: str) -> RuntimeError:
    return RuntimeError(
        f"fp8_fx.quantize_ freed this weight's original values, so {what} cannot change it. "
        "Merge adapters or edit weights before quantize_, or load a whole new weight with "
        "load_state_dict or copy_."
    )


def _on_dequantized(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op that only reads, on the values of each converted weight."""
    name = operator_name(func)
    written = kwargs.get("out", args[0]) if schema_writes(func) else None
    if any(isinstance(tensor, FP8Weight) for tensor in tree_leaves(written)):
        raise _refusal(f"`{name}`")
    if sharder := running_sharder():
        raise RuntimeError(
            f"{sharder} would replace quantized weights with unquantized ones. Shard the "
            "model first, and then call fp8_fx.quantize_ or fp8_fx.load."
        )
    # The report must not call these quantized. A gradient always takes the values.
    if (name in PRODUCTS or name in _OTHER_PRODUCTS) and not is_in_backward():
        for operand in args:
            if isinstance(operand, FP8Weight):
                usage_of(operand.codes).dequantized = True
    args, kwargs = tree_map_only(FP8Weight, FP8Weight.dequantize, (args, kwargs))
    return func(*args, **kwargs)


def _require_values(source: Tensor) -> None:
    if are_codes(source):
        raise codes_error(f"This tensor of {source.dtype}")


def _view(func: OpOverload, weight: FP8Weight, *args: Any, **kwargs: Any) -> Any:
    if (result := _decompose(func, weight, *args, **kwargs)) is not NotImplemented:
        return result  # Such as `to` or `reshape`, which may be a view or a copy.
    with outside_tracing():
        meta = torch.empty(math.prod(weight.quantized.shape), dtype=weight.dtype, device="meta")
        views = func(meta.as_strided(*weight.view_layout), *args, **kwargs)

    if any(view.is_neg() for view in tree_leaves(views)):  # A layout cannot hold a sign.
        return NotImplemented

    def wrap(view: Tensor) -> FP8Weight:
        if view.dtype != weight.dtype:
            raise RuntimeError(_NOT_ONE_ARRAY)
        layout = (view.shape, view.stride(), int(view.storage_offset()))
        with torch.inference_mode(weight.is_inference()):
            return FP8Weight(
                weight.quantized, weight.setting, weight.transposed, weight.dtype, layout
            )

    views = tree_map_only(Tensor, wrap, views)
    return return_and_correct_aliasing(func, (weight, *args), kwargs, views)


def _decompose(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Under `inference_mode`, composite ops such as `linear` arrive whole."""
    return func.decompose(*args, **kwargs)


def _duplicate(func: OpOverload, weight: FP8Weight, **options: Any) -> Any:
    dtype = options.get("dtype") or weight.dtype
    if not (weight.is_whole and dtype.is_floating_point):
        return NotImplemented
    device = options.get("device") or weight.device
    non_blocking = options.get("non_blocking", False)
    quantized = weight.quantized.map(lambda part: part.to(device, None, non_blocking, copy=True))
    if (device, dtype) != (weight.device, weight.dtype):
        # A layer's report must survive offloading, and a cast in each call.
        share_usage(weight.codes, quantized.codes)
    if device != weight.device and gpu_of(quantized.codes.device).architecture.fnuz:
        prepare(quantized)
    return FP8Weight(quantized, weight.setting, weight.transposed, dtype)


def _pick_experts(func: OpOverload, weight: Tensor, indices: Sequence[Tensor]) -> Any:
    if not (isinstance(weight, FP8Weight) and weight.is_whole and weight.ndim == 3):
        return NotImplemented
    if len(indices) != 1 or indices[0].ndim > 1:
        return NotImplemented
    quantized = weight.quantized.expert(indices[0])
    return FP8Weight(quantized, weight.setting, weight.transposed, weight.dtype)


def _copy(func: OpOverload, target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not (isinstance(target, FP8Weight) and target.is_whole):
        return NotImplemented
    _require_values(source)
    if isinstance(source, FP8Weight):
        shown = source.quantized if source.is_whole else fsdp.leading_range(source)
        has_static_scale = source.input_scale is not None or target.input_scale is not None
        if has_static_scale and source.setting.scheme == target.setting.scheme:
            target.set_input_scale((shown or source).input_scale)
        if shown and source.transposed == target.transposed and target.quantized.can_take(shown):
            write(target.quantized, shown)
            return target
        source = source.dequantize()
    source = source.to(target.device).expand(target.shape)
    quantize_weight(
        source.mT if target.transposed else source, target.setting.weight_format, target.quantized
    )
    return target


def _new_zeros(func: OpOverload, weight: FP8Weight, size: Sequence[int], **options: Any) -> Any:
    if layout := fsdp_layout():
        padding = fsdp.zeros_like(weight, size[0], layout)
        padded = FP8Weight(padding, weight.setting, weight.transposed, weight.dtype)
        padded.is_padded = True
        return padded
    return NotImplemented


def _slice(func: OpOverload, weight: FP8Weight, *args: Any) -> Any:
    """A rank's part of a weight is a whole weight, so that it moves, saves and loads as one."""
    view = _view(func, weight, *args)
    if weight.is_padded and (part := fsdp.leading_range(view)):
        return FP8Weight(part, weight.setting, weight.transposed, weight.dtype)
    return view


_HANDLERS: dict[str | None, Callable[..., Any]] = {
    "clone": _duplicate,
    "_to_copy": _duplicate,
    "index": _pick_experts,
    "copy_": _copy,
    "new_zeros": _new_zeros,
    "slice": _slice,
    **PRODUCTS,
}
