"""Undo a conversion."""

import torch
from torch import nn

from fp8_fx.checkpoint import huggingface
from fp8_fx.checkpoint.load.settings import REQUEST
from fp8_fx.checkpoint.quant_config import OURS
from fp8_fx.compat import hosts
from fp8_fx.compat.modules import remove_load_hooks
from fp8_fx.compat.sharding import is_sharded, is_under_fsdp, local
from fp8_fx.formats.format import as_bytes
from fp8_fx.model.catalog import ATTACHED, EXEMPT, Catalog
from fp8_fx.model.defaults import is_diffusers, is_pretrained
from fp8_fx.model.records import forget
from fp8_fx.weights import convert
from fp8_fx.weights.codes import refuse_codes
from fp8_fx.weights.layers import Method, NVFP4Linear
from fp8_fx.weights.packing import quantize_weight
from fp8_fx.weights.selection import is_convertible
from fp8_fx.weights.tensor import FP8Weight

_HOOKS = (refuse_codes, convert.convert_assigned, convert.clear_added_bias, convert.adopt_converted)
_MARKS = (ATTACHED, EXEMPT, REQUEST, convert.ADDED_BIAS)


def restore_model(model: nn.Module) -> None:
    catalog = Catalog({"": model})
    # Only names are listed, so that each weight's codes are freed when its values exist.
    converted = [
        catalog.users(weight)
        for place, weight in catalog.linears()
        if isinstance(local(weight), FP8Weight) and place == catalog.users(weight)[0]
    ]
    for first, *_ in converted:
        if is_under_fsdp(catalog.modules[first.path]) or catalog.tensor_at(first).is_meta:
            raise ValueError(f"{first.layer!r} is offloaded or under FSDP. Dequantize before that.")
    forget(model)
    with torch.inference_mode(False):
        for module in catalog.modules.values():
            _tie_again(module)
            if getattr(module, convert.ADDED_BIAS, False):
                module.register_parameter("bias", None)
        is_trainable = _is_trainable(model)
        for users in converted:
            if isinstance(local(catalog.tensor_at(users[0])), FP8Weight):
                convert.restore(catalog, users, is_trainable)
    for module in catalog.modules.values():
        _clear(module)


def _is_trainable(model: nn.Module) -> bool:
    """Converting froze the weights. They thaw unless all else is frozen, as under an adapter."""
    others = [
        parameter.requires_grad
        for name, parameter in model.named_parameters()
        if not isinstance(local(parameter), FP8Weight) and "lora_" not in name
    ]
    return any(others) or not others


def _tie_again(model: nn.Module) -> None:
    """A head that was quantized from its embedding gets that back, exactly."""
    parameters = (
        dict(model.named_parameters(remove_duplicate=False)) if is_pretrained(model) else {}
    )
    for name, followed in huggingface.tied_names(model).items():
        head, table = parameters.get(name), parameters.get(followed)
        if not isinstance(head, FP8Weight) or table is None or not is_convertible(table):
            continue
        if table.shape == head.shape and not is_sharded(table):
            codes = quantize_weight(table, head.setting.weight_format).codes
            if torch.equal(as_bytes(codes).to(head.device), as_bytes(head.codes)):
                path, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(path), attribute, table)


def _clear(module: nn.Module) -> None:
    for name, value in list(vars(module).items()):
        if name in _MARKS or isinstance(value, Method):
            del vars(module)[name]
    remove_load_hooks(module, _HOOKS)
    if type(module) is NVFP4Linear:
        module.__class__ = nn.Linear  # type: ignore[assignment]
    if (is_pretrained(module) or is_diffusers(module)) and vars(module).get("is_quantized"):
        method = vars(module).get("quantization_method", OURS)  # Only the outermost model has it.
        if method == OURS:
            hosts.forget_quantizer(module)
