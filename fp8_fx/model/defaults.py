"""The layers that stay unquantized unless a recipe names them: heads, routers and adapters."""

import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from torch import nn

if TYPE_CHECKING:
    from diffusers import ModelMixin
    from transformers import PreTrainedConfig, PreTrainedModel

_ADAPTER = re.compile(r"(.*\.)?lora_(embedding_)?[AB]\b")
# PEFT moves a layer that it adapts or trains to one of these names inside it.
_PEFT_SUFFIX = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)$")


class Exemption(NamedTuple):
    why: str
    outermost: str  # the shortest name through which a recipe key selects the layer


def exemption(
    modules: Mapping[str, nn.Module], layer: str, name: str, is_head: bool
) -> Exemption | None:
    """`layer` is a name in `modules`, and `name` is the same layer in the recipe's terms.

    `is_head` says that an embedding shares its weight, or that it scores classes.
    """
    if adapter := _ADAPTER.match(name):
        return Exemption("LoRA adapters are small and are swapped often", adapter[0])
    unwrapped = _PEFT_SUFFIX.sub("", name)
    if is_head or unwrapped.rpartition(".")[2] == "lm_head":
        return Exemption("output heads lose too much accuracy when quantized", unwrapped)
    if router := _router_around(modules, layer, name):
        return Exemption("rounding in a router sends tokens to other experts", router)
    return None


def is_task_head(modules: Mapping[str, nn.Module], layer: str, backbones: dict[str, bool]) -> bool:
    """Whether a linear of a transformers model lies outside its backbone and scores classes.

    Heads go by dozens of names, but each has an output for every token or label, or one or two.
    `backbones` remembers which models hold no other, since finding that out visits all layers.
    """
    outputs, path = getattr(modules.get(layer), "out_features", None), layer
    while outputs and path:
        path = path.rpartition(".")[0]
        model = modules.get(path)
        if is_pretrained(model):
            if path not in backbones:
                backbones[path] = sum(map(is_pretrained, model.modules())) == 1
            if backbones[path]:
                return False
            return outputs <= 2 or outputs in _class_counts(model.config)
    return False


def is_pretrained(model: object) -> "TypeGuard[PreTrainedModel]":
    """Whether it is a model of transformers, which this does not import."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def is_diffusers(model: object) -> "TypeGuard[ModelMixin]":
    """Whether it is a model of diffusers, which this does not import."""
    module = sys.modules.get("diffusers.models.modeling_utils")
    return module is not None and isinstance(model, module.ModelMixin)


def _class_counts(config: "PreTrainedConfig") -> list[object]:
    counts = [value for key, value in vars(config).items() if "vocab" in key]
    for key in config.sub_configs:
        if sub_config := getattr(config, key, None):
            counts += _class_counts(sub_config)
    labels = config.num_labels or 0
    return [*counts, labels, labels + 1]  # Detectors add "no object".


def _router_around(modules: Mapping[str, nn.Module], layer: str, name: str) -> str | None:
    """The name of the outermost router that a layer is, or is a part of."""
    paths, parts, found = layer.split("."), name.split("."), None
    while parts:
        module, parent = modules.get(".".join(paths)), modules.get(".".join(paths[:-1]))
        gates = parts[-1] in ("gate", "shared_expert_gate") and hasattr(parent, "experts")
        if gates or parts[-1] == "router" or type(module).__name__.endswith("Router"):
            found = ".".join(parts)
        paths, parts = paths[:-1], parts[:-1]
    return found
