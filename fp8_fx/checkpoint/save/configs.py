"""The JSON files that describe a saved model to its library."""

import copy
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from fp8_fx.checkpoint import files, hub, huggingface
from fp8_fx.checkpoint.save import readers
from fp8_fx.compat import hosts
from fp8_fx.compat.hosts import DIFFUSERS_CLASS_KEY
from fp8_fx.model.catalog import join
from fp8_fx.model.defaults import is_diffusers, is_pretrained
from fp8_fx.warning import warn
from fp8_fx.weights.convert import ADDED_BIAS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

QUANTIZATION_KEYS = ("quantization_config", "compression_config")


@dataclass
class Description:
    documents: dict[str, dict[str, Any]] = field(default_factory=dict)  # by file name
    objections: readers.Objections = field(default_factory=dict)  # what the config cannot express

    def write(self, folder: Path, quantization: dict[str, Any] | None) -> None:
        for name, fields in self.documents.items():
            if name == files.CONFIG:
                fields = without_quantization(fields)
                if quantization:
                    fields["quantization_config"] = quantization
            files.write_json(folder / name, fields)


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in QUANTIZATION_KEYS}


def describe(model: nn.Module, folder: Path, scratch: Path, heads: set[str]) -> Description:
    """For a save to `folder`, whose config stays if the model has none.

    The model's own code goes into `scratch`. `heads` were tied until they were quantized.
    """
    if any(folder.glob(f"{Path(files.DIFFUSERS_WEIGHTS).stem}*")):
        _check_beside_diffusers(model, folder)
        return Description()
    if is_pretrained(model):
        return _of_transformers(model, scratch, heads)
    if is_diffusers(model):
        return Description({files.CONFIG: _of_diffusers(model)})
    return Description({files.CONFIG: files.read_json(folder / files.CONFIG)})


def _of_transformers(model: "PreTrainedModel", scratch: Path, heads: set[str]) -> Description:
    config, described = copy.deepcopy(model.config), Description()
    config.dtype = model.dtype
    if hosts.has_own_code(model) or not (
        getattr(config, "auto_map", None) and config.architectures
    ):
        config.architectures = [type(model).__name__]
    _add_code(model, config, scratch)
    modules = model.named_modules()
    biases = {join(path, "bias") for path, module in modules if getattr(module, ADDED_BIAS, False)}
    if biases and (undeclared := huggingface.declare_biases(model, config, biases)):
        described.objections[readers.DROPPED_BIASES] = sorted(undeclared)
    if heads and not huggingface.untie(model, config, heads):
        described.objections[readers.TIED] = sorted(heads)
    described.documents[files.CONFIG] = json.loads(config.to_json_string())
    if model.can_generate():
        generation = json.loads(model.generation_config.to_json_string())
        generation.pop("compile_config", None)  # transformers cannot read one back.
        described.documents[files.GENERATION_CONFIG] = generation
    return described


def _add_code(model: "PreTrainedModel", config: "PreTrainedConfig", scratch: Path) -> None:
    """The files that `auto_map` names. They are copied, and none is run."""
    from transformers.dynamic_module_utils import custom_object_save

    hub.copy_code(model, scratch)
    for owner in (model, model.config):
        if hosts.has_own_code(owner):
            custom_object_save(owner, scratch, config=config)  # type: ignore[arg-type]


def _of_diffusers(model: Any) -> dict[str, Any]:
    return json.loads(model.to_json_string()) | {DIFFUSERS_CLASS_KEY: type(model).__name__}


def _check_beside_diffusers(model: nn.Module, folder: Path) -> None:
    """diffusers must go on loading its own weights there, so the config cannot change."""
    theirs = files.read_json(folder / files.CONFIG)
    if is_diffusers(model):
        ours = _of_diffusers(model)
    elif is_pretrained(model):
        ours = {}
    else:  # It has no config that could disagree.
        ours = theirs
    keys = [
        DIFFUSERS_CLASS_KEY,
        *(key for key in theirs if key in ours and not key.startswith("_")),
    ]
    if differing := [key for key in keys if ours.get(key) != theirs.get(key)]:
        raise ValueError(
            f"{folder} holds a diffusers model with another {differing[0]!r}. Save to a new folder."
        )
    warn(
        f"fp8_fx keeps the weights that diffusers saved in {folder}, and diffusers goes on loading "
        "those. fp8_fx.from_pretrained loads the new ones."
    )
