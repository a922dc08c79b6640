"""What is saved for the other readers, and who is to refuse it."""

import contextlib
import io
import json
import warnings
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fp8_fx
from fp8_fx import cli
from fp8_fx.formats.schemes import SCHEMES
from fp8_fx.weights.tensor import FP8Weight
from tests.checkpoint.helpers import lift_bar

TOKENS = torch.randint(3, 250, (1, 24), generator=torch.Generator().manual_seed(1))
TRANSFORMERS, VLLM, BOTH = ("transformers",), ("vLLM",), ("transformers", "vLLM")

_SIZES = {
    "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 256,
    "num_attention_heads": 4, "max_position_embeddings": 64, "initializer_range": 0.05,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": False}
_VISION = {
    "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 2, "image_size": 28, "patch_size": 14,
}  # fmt: skip
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# The class, and the arguments of its config.
MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "narrow": ("LlamaForCausalLM", _DECODER | {"num_key_value_heads": 1}),
    "tied": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "phi3": ("Phi3ForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", _SIZES),
    "mixtral": ("MixtralForCausalLM", _DECODER | _EXPERTS),
    "moe": ("Qwen3MoeForCausalLM", _DECODER | _EXPERTS | {"moe_intermediate_size": 128}),
    "deep-moe": (
        "Qwen3MoeForCausalLM",
        _DECODER | _EXPERTS | {"moe_intermediate_size": 128, "num_hidden_layers": 2},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": _DECODER | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 255,
            "image_seq_length": 4,
        },
    ),
    "bert": ("BertModel", _SIZES),
}


class Case(NamedTuple):
    model: str
    label: str
    recipe: object
    # "convert", "calibrate", "gptq", "shards", "config", "command" or "older". "plain" is none.
    how: str = "convert"
    refused_by: tuple[str, ...] = ()

    def __str__(self):
        return f"{self.model}-{self.label}-{self.how}"


def _layer(name):
    return f"model.layers.0.{name}"


PLAIN_INT8 = {"scheme": "int8", "rotate": False}
_EXPERTS_REFUSED_BY = {
    "rowwise": (), "mxfp4": (), "mxfp4_weight_only": (), "int8_weight_only": (),
    "tensorwise": VLLM, "weight_only": VLLM, "blockwise": TRANSFORMERS, "mxfp8": TRANSFORMERS,
    "mxfp8_weight_only": TRANSFORMERS, "nvfp4": TRANSFORMERS, "nvfp4_weight_only": TRANSFORMERS,
    "blockwise_weight_only": BOTH, "int8": BOTH,
}  # fmt: skip
CASES = [
    *(Case(model, "control", None, "plain") for model in MODELS),
    *(Case("llama", name, name, refused_by=BOTH if name == "int8" else ()) for name in SCHEMES),
    *(Case("moe", name, name, refused_by=_EXPERTS_REFUSED_BY[name]) for name in SCHEMES),
    Case("llama", "plain-int8", {"*": PLAIN_INT8}),
    Case("moe", "plain-int8", {"*": PLAIN_INT8}, refused_by=TRANSFORMERS),
    Case("llama", "ue8m0", {"*": {"scheme": "blockwise", "ue8m0": True}}),
    Case("narrow", "blockwise", "blockwise", refused_by=VLLM),
    *(
        Case("llama", scheme, scheme, how)
        for scheme in ("nvfp4", "tensorwise")
        for how in ("gptq", "calibrate", "config", "command", "shards")
    ),
    Case("llama", "int8_weight_only", "int8_weight_only", "command"),
    Case("llama", "nvfp4", "nvfp4", "older", BOTH),
    Case("llama", "tensorwise", "tensorwise", "older", BOTH),
    Case("qwen2", "rowwise", "rowwise", "gptq"),
    Case("qwen2", "rowwise", "rowwise", "calibrate", BOTH),  # Its config cannot add those biases.
    Case("phi3", "nvfp4", "nvfp4"),
    Case("gpt2", "rowwise", "rowwise", refused_by=BOTH),
    Case("llama", "mixed", {"*": "rowwise", "*.down_proj": "nvfp4_weight_only", "*.o_proj": None}),
    Case("llama", "spared-siblings", {"*": "mxfp4", "*.self_attn": None}),
    Case("llama", "spared-sibling", {_layer("self_attn.v_proj"): None}, refused_by=VLLM),
    Case("llama", "mixed-siblings", {_layer("self_attn.q_proj"): PLAIN_INT8}, refused_by=BOTH),
    Case("llama", "head", {"lm_head": "rowwise"}),
    Case("tied", "rowwise", "rowwise"),
    Case("tied", "head", {"lm_head": "rowwise"}),
    Case("tied", "head", {"lm_head": "int8_weight_only"}, "command"),
    Case("mixtral", "rowwise", "rowwise", "command"),
    Case("mixtral", "tensorwise", "tensorwise", "gptq"),
    Case("mixtral", "nvfp4", "nvfp4", "gptq", TRANSFORMERS),
    Case("moe", "spared-experts", {"*.experts": None}),
    Case("moe", "only-experts", {"*": None, "*.experts": "mxfp4"}),
    Case("moe", "mixed-experts", {"*.experts.down_proj": "mxfp4"}, refused_by=BOTH),
    Case("deep-moe", "mixed", {_layer("mlp.experts"): "mxfp4"}, refused_by=TRANSFORMERS),
    Case("deep-moe", "spared", {_layer("mlp.experts"): None}),
    Case("llava", "rowwise", "rowwise", "command"),
    Case("llava", "nvfp4", "nvfp4", "config"),
    Case("bert", "rowwise", "rowwise"),
    Case("bert", "nvfp4", "nvfp4", "command"),
]
# What `make test` and CI run.
SAMPLE = (
    "llama-(control-plain|nvfp4-(gptq|command|older)|int8.*-convert|mixed.*)|tied-head-convert"
    "|moe-(rowwise|nvfp4|weight_only)-convert|llava-rowwise-command|bert-rowwise-convert"
)


class Saved(NamedTuple):
    """What a reader must reproduce. Each rounds inputs by rules of its own, so none does here."""

    output: torch.Tensor  # logits, or an encoder's hidden states
    hidden: torch.Tensor
    unquantized_output: torch.Tensor
    input_scales: list[float]  # the distinct static ones of the dense layers
    warnings: list[str]


def build(name):
    class_name, arguments = MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**arguments)).eval()
    with torch.no_grad():
        for index, (key, parameter) in enumerate(model.named_parameters()):
            if key.endswith("bias"):
                parameter.normal_(0, 0.1)
            elif parameter.ndim > 1:  # As in a trained model, siblings differ in size.
                parameter *= (0.5, 1.0, 1.4)[index % 3]
    return model


@torch.no_grad()
def save(case, folder, decodes_to_bf16=lambda weight: False):
    """`decodes_to_bf16` tells which weights the reader rounds so."""
    source = folder.with_name("source")
    _save_unquantized(build(case.model), folder if case.how == "plain" else source)
    model_class = getattr(transformers, MODELS[case.model][0])
    model = model_class.from_pretrained(folder if case.how == "plain" else source)
    unquantized_output = model(TOKENS)[0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if case.how == "command":
            printed = _run_command(case, source, folder)
        elif case.how != "plain":
            model = _quantize(case, model, source)
            fp8_fx.save(model, folder, "200KB" if case.how == "shards" else None)
    messages = printed if case.how == "command" else [str(each.message) for each in caught]
    if case.how == "command":
        model = fp8_fx.from_pretrained(source, case.recipe)
    scales = set()
    for weight in model.parameters():
        if isinstance(weight, FP8Weight):
            if weight.ndim == 2 and weight.input_scale is not None:
                scales.add(float(weight.input_scale))
            if not weight.setting.weight_format.rotates:
                weight.setting, weight.input_scale = weight.setting.weight_only(), None
    for name, weight in list(model.named_parameters()):
        if isinstance(weight, FP8Weight) and decodes_to_bf16(weight):
            path, _, attribute = name.rpartition(".")
            values = torch.nn.Parameter(weight.dequantize().bfloat16().float())
            setattr(model.get_submodule(path), attribute, values)
    hidden = model.base_model(TOKENS)[0]
    return Saved(model(TOKENS)[0], hidden, unquantized_output, sorted(scales), messages)


def _save_unquantized(model, folder):
    """Under the names of the model's published checkpoints."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    renamed = {
        key.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
        for key, tensor in tensors.items()
    }
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


def _run_command(case, source, folder):
    recipe = case.recipe if isinstance(case.recipe, dict) else {"*": case.recipe}
    (file := folder.with_name("recipe.json")).write_text(json.dumps(recipe))
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        cli.main(["quantize", str(source), str(folder), "--recipe", str(file)])
    return stream.getvalue().splitlines()


def _quantize(case, model, source):
    if case.how == "config":
        config = fp8_fx.FP8FxConfig(case.recipe)
        return type(model).from_pretrained(source, quantization_config=config)
    if case.how == "older":  # Older releases gave each sibling a scale of its own.
        for module in model.model.layers.modules():
            if isinstance(module, torch.nn.Linear):
                fp8_fx.quantize_(module, case.recipe)
        return model
    if case.how in ("calibrate", "gptq"):
        batches = [torch.randint(3, 250, (8, 64))]
        method = "gptq" if case.how == "gptq" else None
        return fp8_fx.quantize_(model, case.recipe, batches, method=method)
    return fp8_fx.quantize_(model, case.recipe)


def error_of(got, expected):
    return float((got.float() - expected).norm() / expected.norm())


def assert_reads_rightly(case, saved, output, input_scales):
    assert error_of(output, saved.output) < 1e-4
    torch.testing.assert_close(sorted(set(input_scales)), saved.input_scales, rtol=1e-6, atol=0)
    assert case.how == "plain" or error_of(saved.unquantized_output, saved.output) > 2e-3


def assert_warned(case, saved, reader):
    """A save says whom it bars."""
    starts = (f"fp8_fx tells {reader} to refuse", "Readers other than fp8_fx are told to refuse")
    is_warned = any(start in message for message in saved.warnings for start in starts)
    assert is_warned == (reader in case.refused_by), saved.warnings


def assert_bar_is_needed(saved, folder, read):
    """Without the marks, `read(folder)` must fail or be wrong."""
    lift_bar(folder)
    with pytest.raises((AssertionError, AttributeError, KeyError, RuntimeError, ValueError)):
        assert error_of(read(folder), saved.output) < 1e-4
