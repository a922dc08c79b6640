"""Quantize while transformers loads. Importing this imports transformers, and registers with it."""

import copy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp8_fx.checkpoint import hub, huggingface
from fp8_fx.checkpoint.producers import read_config
from fp8_fx.checkpoint.quant_config import OURS
from fp8_fx.compat.sharding import is_sharded
from fp8_fx.formats.schemes import Setting
from fp8_fx.integrations.arrivals import converted, finish_loading
from fp8_fx.integrations.placement import refuse_disk
from fp8_fx.model.catalog import attach, join
from fp8_fx.model.recipe import Recipe, RecipeLike, as_entries
from fp8_fx.weights.packing import tensor_scale
from fp8_fx.weights.selection import plan_conversion
from fp8_fx.weights.sharing import sharing_groups


@register_quantization_config(OURS)
class FP8FxConfig(QuantizationConfigMixin):
    """The `quantization_config` for `from_pretrained` of transformers or of diffusers.

    Args:
        recipe: A recipe dict or a scheme's name. None means `rowwise`.
        quant_method: Leave it out. transformers passes it when it copies the config.

    Raises:
        ValueError: The recipe has an unknown scheme or field.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2)).save_pretrained("gpt2-tiny")
        >>> config = fp8_fx.FP8FxConfig({"*.c_attn": None})
        >>> model = GPT2LMHeadModel.from_pretrained("gpt2-tiny", quantization_config=config)
        >>> fp8_fx.report(model).layers["transformer.h.0.mlp.c_fc"].scheme
        'rowwise'
    """

    def __init__(self, recipe: RecipeLike = None, quant_method: str = OURS) -> None:
        Recipe(recipe)  # A mistake shows before any download.
        self.quant_method = quant_method
        self.recipe = None if recipe is None else copy.deepcopy(dict(as_entries(recipe)))

    @property  # type: ignore[override]
    def quant_method(self) -> Any:
        """diffusers reads this just before it looks for the quantizer, and may be imported late."""
        _register_with_diffusers()
        return _MethodName(vars(self)["quant_method"])

    @quant_method.setter
    def quant_method(self, name: str) -> None:
        vars(self)["quant_method"] = str(name)


class _MethodName(str):
    """diffusers takes it for a member of its enum."""

    @property
    def value(self) -> str:
        return str(self)


def _register_with_diffusers() -> None:
    if "diffusers" in sys.modules:
        from fp8_fx.integrations.diffusers_quantizer import register

        register(FP8FxConfig)


@register_quantizer(OURS)
class _Quantizer(HfQuantizer):
    requires_calibration = False
    is_compileable = True
    is_trainable = True  # Gradients pass through to adapters.
    is_qat_trainable = True  # Without an adapter, the model itself warns that they are frozen.
    quantization_config: Any

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: object = None, **kwargs: Any) -> None:
        refuse_disk(device_map)

    def _process_model_before_weight_loading(self, model: nn.Module, **kwargs: Any) -> None:
        if stored := kwargs.get("checkpoint_files"):
            folder = Path(stored[0]).parent
            # transformers skips a format that it does not know, and would load codes as values.
            if read_config(folder, _metadata_of(Path(stored[-1]))):
                raise ValueError(f"{folder} is quantized already. Use fp8_fx.from_pretrained.")
            hub.remember_source(model, folder, complete=False)
        catalog = attach(model, self.quantization_config.recipe)
        tied = huggingface.tied_names(model)
        self.settings: dict[str, Setting] = {}
        planned = plan_conversion(catalog)
        for place, (setting, users) in planned.items():
            name = join(place.path, place.attribute)
            if len(users) == 1 and name not in {*tied, *tied.values()}:
                self.settings[name] = setting
        self.siblings: dict[str, list[str]] = {}
        settings = {place: setting for place, (setting, _) in planned.items()}
        for group in sharing_groups(catalog, settings):
            names = [join(place.path, place.attribute) for place in group]
            self.siblings |= dict.fromkeys(names, names)
            if not all(name in self.settings for name in names):  # One is tied, so all wait.
                for name in names:
                    self.settings.pop(name, None)

    def param_needs_quantization(self, model: nn.Module, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.settings and not is_sharded(model.get_parameter(param_name))

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        setting = self.settings.get(param_name)
        return setting.weight_format.bytes_per_value if setting else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self.settings, self.siblings)

    def _process_model_after_weight_loading(self, model: nn.Module, **kwargs: Any) -> nn.Module:
        finish_loading(model, self.settings)
        return model


def _metadata_of(file: Path) -> dict[str, str]:
    """Ours says that the weights are quantized, even if the config beside them does not."""
    if file.suffix != ".safetensors":
        return {}
    with safetensors.safe_open(file, "numpy") as opened:
        return opened.metadata() or {}


class _Quantize(ConversionOps):
    def __init__(self, settings: Mapping[str, Setting], siblings: Mapping[str, list[str]]) -> None:
        self.settings, self.siblings = settings, siblings

    def convert(self, input_dict: Any, **context: Any) -> dict[str, Any]:  # type: ignore[override]
        made = {}
        for key, values in input_dict.items():
            name = key if len(input_dict) > 1 else context["full_layer_name"]
            value = values[0] if isinstance(values, list) else values
            made[name] = self._weight(context["model"], name, value)
        return made

    def _weight(self, model: nn.Module, name: str, value: Tensor) -> Tensor:
        if name not in self.settings:
            return value
        # transformers leaves this check to the quantizer.
        if value.shape != (shape := model.get_parameter(name).shape):
            raise ValueError(f"{name!r} is {list(shape)} in the model, not {list(value.shape)}.")
        if name not in self.siblings:
            return converted(model, name, value, self.settings[name])
        # Their shared scale needs all their values, so the earlier ones wait in the model.
        earlier = {other: model.get_parameter(other) for other in self.siblings[name]}
        del earlier[name]
        if any(weight.is_meta or is_sharded(weight) for weight in earlier.values()):
            return value
        scale = tensor_scale([value, *earlier.values()], self.settings[name].weight_format)
        for other, values in earlier.items():
            weight = converted(model, other, values, self.settings[other], scale)
            vars(weight).update(vars(values))  # transformers marks what it has loaded.
            path, _, attribute = other.rpartition(".")
            setattr(model.get_submodule(path), attribute, weight)
        return converted(model, name, value, self.settings[name], scale)


_register_with_diffusers()  # for `quant_backend`, which makes the config itself
