"""Quantize while diffusers loads. Importing this imports diffusers."""

from typing import Any

from diffusers.quantizers import DiffusersQuantizer, auto
from torch import Tensor, nn

from fp8_fx.checkpoint.quant_config import OURS
from fp8_fx.formats.schemes import Setting
from fp8_fx.integrations.arrivals import converted, finish_loading
from fp8_fx.integrations.placement import refuse_disk
from fp8_fx.model.catalog import attach, join
from fp8_fx.weights.selection import plan_conversion
from fp8_fx.weights.sharing import sharing_groups


def register(config_class: type) -> None:
    auto.AUTO_QUANTIZER_MAPPING[OURS] = _Quantizer
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[OURS] = config_class


class _Quantizer(DiffusersQuantizer):
    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True
    quantization_config: Any

    def validate_environment(self, *args: Any, device_map: object = None, **kwargs: Any) -> None:
        refuse_disk(device_map)

    def _process_model_before_weight_loading(self, model: nn.Module, **kwargs: Any) -> None:
        catalog = attach(model, self.quantization_config.recipe)
        planned = plan_conversion(catalog)
        settings = {place: setting for place, (setting, _) in planned.items()}
        # Weights that share something are converted when all have arrived.
        waiting = {place for group in sharing_groups(catalog, settings) for place in group}
        self.settings: dict[str, Setting] = {
            join(place.path, place.attribute): setting
            for place, (setting, users) in planned.items()
            if len(users) == 1 and place not in waiting
        }

    def check_if_quantized_param(
        self, model: nn.Module, param_value: Tensor, param_name: str, *args: Any, **kwargs: Any
    ) -> bool:
        return param_name in self.settings

    def create_quantized_param(  # type: ignore[override]
        self, model: nn.Module, value: Tensor, name: str, device: Any, *args: Any, **kwargs: Any
    ) -> None:
        if value.itemsize == 1:
            raise ValueError(f"{name!r} is quantized already. Use fp8_fx.from_pretrained.")
        path, _, attribute = name.rpartition(".")
        weight = converted(model, name, value.to(device), self.settings[name])
        setattr(model.get_submodule(path), attribute, weight)

    def _process_model_after_weight_loading(self, model: nn.Module, **kwargs: Any) -> nn.Module:
        finish_loading(model, self.settings)
        return model
