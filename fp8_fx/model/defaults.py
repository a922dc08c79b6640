"""The layers that stay unquantized unless a recipe names them, and why."""

import functools
import re
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from torch import nn

from fp8_fx.compat import hosts

if TYPE_CHECKING:
    from diffusers import ModelMixin
    from transformers import PreTrainedConfig, PreTrainedModel

_ADAPTER = re.compile(r"(.*\.)?lora_(embedding_)?[AB]\b")
# PEFT moves a layer that it adapts or trains to one of these names inside it.
_PEFT_SUFFIX = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)$")
_IN_A_BLOCK = re.compile(r"(^|\.)\d+\.")
_HEAD_NAMES = ("lm_head", "class_embed", "bbox_embed")
_HEAD_CLASSES = ("MLPPredictionHead", "RCNNPredictor")
_TORCHVISION_HEADS = re.compile(r"(fc|classifier|heads?|AuxLogits|aux\d)\b")
_HEAD = "output heads lose too much accuracy when quantized"


class Exemption(NamedTuple):
    why: str
    # A recipe key selects the layer through its own name, or through so many of its parents'.
    parents: int = 0


class Defaults:
    """For one model. What takes a walk over its modules is worked out only once."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.modules = modules
        self._is_backbone = functools.cache(_is_backbone)
        self._has_blocks = functools.cache(_has_blocks)
        self._declared_heads = functools.cache(_declared_heads)

    def exemption(self, layer: str, name: str, is_tied: bool) -> Exemption | None:
        """`layer` is a name in `modules`, and `name` is the same layer in the recipe's terms.

        `is_tied` says that an embedding shares its weight.
        """
        if adapter := _ADAPTER.match(name):
            return _through(adapter[0], name, "LoRA adapters are small and are swapped often")
        unwrapped = _PEFT_SUFFIX.sub("", name)
        if is_tied or unwrapped.rpartition(".")[2] in _HEAD_NAMES or self._is_head(layer):
            return _through(unwrapped, name, _HEAD)
        if router := _router_around(self.modules, layer, name):
            return _through(router, name, "rounding in a router sends tokens to other experts")
        for path, module in self._around(layer):
            if found := self._by_parent(module, path, layer):
                return found
        return None

    def _around(self, layer: str) -> Iterator[tuple[str, nn.Module]]:
        """The modules that hold a layer, from the outermost on."""
        parts = layer.split(".")
        for count in range(len(parts)):
            if (module := self.modules.get(path := ".".join(parts[:count]))) is not None:
                yield path, module

    def _by_parent(self, module: nn.Module, path: str, layer: str) -> Exemption | None:
        inner = layer[len(path) :].lstrip(".")
        child = inner.partition(".")[0]
        if type(module).__name__.endswith(_HEAD_CLASSES) or path.rpartition(".")[2] in _HEAD_NAMES:
            return _through(path, layer, _HEAD)
        if is_pretrained(module) or is_diffusers(module):
            for kept in hosts.modules_kept_in_fp32(module):
                pattern = re.escape(kept).replace(r"\*", ".*")
                if match := re.match(rf"(.*\.)?{pattern}(?=\.|$)", inner):
                    return _through(match[0], inner, "the model lists it in _keep_in_fp32_modules")
        is_denoiser = is_diffusers(module) and not _IN_A_BLOCK.search(f"{path}.")
        is_outside_blocks = "embed" in child or not _IN_A_BLOCK.search(inner)
        if is_denoiser and is_outside_blocks and self._has_blocks(module):
            why = "a denoiser's embedders and final projection are small, and cause much error"
            return _through(child, inner, why)
        return None

    def _is_head(self, layer: str) -> bool:
        """Heads go by dozens of names, so this goes by what a linear computes."""
        linear = self.modules.get(layer)
        if not (outputs := getattr(linear, "out_features", None)):
            return False
        around = [module for _, module in self._around(layer)]
        if any(linear in self._declared_heads(module) for module in around):
            return True
        models = list(filter(is_pretrained, around))
        if models and not self._is_backbone(models[-1]):
            return outputs <= 2 or outputs in _class_counts(models[-1].config)
        if _IN_A_BLOCK.search(layer) or outputs == getattr(linear, "in_features", None):
            return False
        if not models:
            return outputs in self._vocabularies
        # Some backbones hold the head of the model around them.
        has_task = not self._is_backbone(models[0])
        labels = _label_counts(models[0].config) if has_task else []
        return outputs in labels or outputs in self._vocabularies

    @functools.cached_property
    def _vocabularies(self) -> set[int]:
        tables = {
            path: module
            for path, module in self.modules.items()
            if isinstance(module, nn.Embedding)
        }
        sizes = {x.num_embeddings for path, x in tables.items() if not re.search("pos|wpe", path)}
        return sizes - {table.embedding_dim for table in tables.values()}


def _through(outermost: str, name: str, why: str) -> Exemption:
    """`outermost` is the shortest start of `name` through which a key selects the layer."""
    return Exemption(why, name[len(outermost) :].count("."))


def _is_backbone(model: nn.Module) -> bool:
    return sum(map(is_pretrained, model.modules())) == 1


def _has_blocks(model: nn.Module) -> bool:
    return any(_IN_A_BLOCK.search(name) for name, _ in model.named_modules())


def _declared_heads(model: nn.Module) -> set[nn.Module]:
    """The linears that score classes in a model of timm or torchvision."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    heads: list[nn.Module] = []
    if "timm" in libraries and callable(get_classifier := getattr(model, "get_classifier", None)):
        found = get_classifier()
        heads = list(found) if isinstance(found, tuple) else [found]
    elif "torchvision" in libraries:
        heads = [part for name, part in model.named_children() if _TORCHVISION_HEADS.match(name)]
    # A head may have hidden layers, and VGG's hold most of its weights.
    linears = [
        [x for x in head.modules() if hasattr(x, "out_features")]
        for head in heads
        if head is not None
    ]
    return {found[-1] for found in linears if found}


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
    return [*counts, *_label_counts(config)]


def _label_counts(config: "PreTrainedConfig") -> list[object]:
    labels = config.num_labels or 0
    return [labels, labels + 1]  # Detectors add "no object".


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
