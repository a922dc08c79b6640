"""Meta's FBGEMM, as in Llama 3.1 405B FP8: row scales, and a bound on the inputs."""

from fp8_fx.checkpoint.json_fields import Json
from fp8_fx.checkpoint.quant_config import Encoding, QuantConfig, all_layers_except
from fp8_fx.model.recipe import parse_setting

QUANT_METHOD = "fbgemm_fp8"


def read(config: Json) -> QuantConfig:
    key = "activation_scale_ub"
    setting = parse_setting(key, {"scale_ub": config.get(key, 1200.0)})
    assert setting is not None
    encoding = Encoding(setting, scale=("weight_scale",), per_row=True)
    return all_layers_except(encoding, config, "modules_to_not_convert")
