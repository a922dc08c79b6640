"""Stacks of experts as other producers store them, and checkpoints with several algorithms."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fp8_fx
from tests.checkpoint.helpers import (
    BLOCKS,
    K_PROJ,
    PER_TENSOR,
    SAMPLES,
    bits,
    codes,
    settings,
    spread,
    write,
)
from tests.checkpoint.test_architectures import published
from tests.models import tiny

EXPERTS = "model.layers.0.feed_forward.experts"
STACKS = [f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"]
BY_CHANNEL = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "group_0": {
            "targets": ["re:.*experts"],
            "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
            "input_activations": {
                "num_bits": 8,
                "type": "float",
                "strategy": "token",
                "dynamic": True,
            },
        }
    },
}


def assert_holds(model, values, scheme):
    assert {name: each.scheme for name, each in settings(model).items()} == dict.fromkeys(
        values, scheme
    )
    for name, expected in values.items():
        assert torch.equal(model.get_parameter(name).dequantize(), expected), name


def test_llama4_from_modelopt(tmp_path):
    tensors, config = published(tiny.llama4(), tmp_path / "original")
    values = {}
    for number, name in enumerate(STACKS, 1):
        tensors[name] = codes(*tensors[name].shape)
        tensors[f"{name}_weight_scale"] = torch.tensor(number / 1000)
        tensors[f"{name}_input_scale"] = torch.tensor(number / 8)
        values[name] = tensors[name].float() * tensors[f"{name}_weight_scale"]
    quantization = PER_TENSOR | {"exclude_modules": ["*self_attn*", "*shared_expert*"]}
    model = fp8_fx.from_pretrained(write(tmp_path, tensors, quantization, **config))
    assert_holds(model, values, "tensorwise")
    assert [model.get_parameter(name).input_scale for name in STACKS] == [1 / 8, 2 / 8]


def test_llama4_from_compressed_tensors(tmp_path):
    tensors, config = published(tiny.llama4(), tmp_path / "original")
    del tensors[STACKS[0]], tensors[STACKS[1]]

    def stack(leaf, outputs, inputs):
        matrices = []
        for expert in range(4):
            name = f"{EXPERTS}.{expert}.{leaf}.weight"
            tensors[name], tensors[f"{name}_scale"] = codes(outputs, inputs), torch.rand(outputs, 1)
            matrices.append((tensors[name].float() * tensors[f"{name}_scale"]).T)
        return torch.stack(matrices)

    values = {
        STACKS[0]: torch.cat([stack("gate_proj", 96, 64), stack("up_proj", 96, 64)], -1),
        STACKS[1]: stack("down_proj", 64, 96),
    }
    model = fp8_fx.from_pretrained(write(tmp_path, tensors, BY_CHANNEL, **config))
    assert_holds(model, values, "rowwise")
    del tensors[f"{EXPERTS}.2.up_proj.weight"]
    with pytest.raises(ValueError, match=r"lacks the experts \[2\]"):
        fp8_fx.from_pretrained(write(tmp_path, tensors, BY_CHANNEL, **config))


@pytest.mark.parametrize("inner", [128, 256])  # Each makes one of the stacks square.
def test_qwen3_vl_with_block_scales(inner, tmp_path):
    text = {
        "hidden_size": 256, "moe_intermediate_size": inner, "intermediate_size": 32,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16,
        "num_experts": 2, "num_experts_per_tok": 1, "vocab_size": 100,
    }  # fmt: skip
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 256,
    }
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"deepstack_visual_indexes": []}
    )
    tensors, config = published(
        transformers.Qwen3VLMoeForConditionalGeneration(config), tmp_path / "original"
    )
    values = {}
    for leaf, shape in (("gate_up_proj", (256, 2 * inner)), ("down_proj", (inner, 256))):
        name = f"model.language_model.layers.0.mlp.experts.{leaf}"
        block_scales = torch.rand(2, shape[0] // 128, shape[1] // 128)
        tensors[name], tensors[f"{name}_scale_inv"] = codes(2, *shape), block_scales
        scales = torch.stack([spread(each, shape) for each in block_scales])
        values[name] = (tensors[name].float() * scales).mT
    quantization = BLOCKS | {"ignored_layers": ["visual", "self_attn"]}
    model = fp8_fx.from_pretrained(write(tmp_path, tensors, quantization, **config))
    assert_holds(model, values, "blockwise")


@pytest.mark.parametrize("build", [tiny.llama4, tiny.dbrx, tiny.jetmoe, tiny.granite_moe])
@pytest.mark.filterwarnings("ignore:Readers other than fp8_fx")
def test_round_trip(build, tmp_path):
    model = build()
    model.save_pretrained(tmp_path / "original")
    loaded = fp8_fx.from_pretrained(tmp_path / "original")
    assert bits(loaded) == bits(fp8_fx.quantize_(model))
    fp8_fx.save(loaded, tmp_path)
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(model)


def test_mixed_precision(tmp_path):
    samples = {"FP8": "modelopt_fp8", "NVFP4": "modelopt_nvfp4"}
    stored = {x: load_file(SAMPLES / y / "model.safetensors") for x, y in samples.items()}
    models = {x: fp8_fx.from_pretrained(SAMPLES / y) for x, y in samples.items()}

    def algorithm(name):
        return "NVFP4" if ".mlp." in name else "FP8"

    tensors = {
        x: y for kind, each in stored.items() for x, y in each.items() if algorithm(x) == kind
    }
    layers = [name.removesuffix(".weight") for name in settings(models["FP8"])]
    listed = {name: {"quant_algo": algorithm(name)} for name in layers}
    quantization = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    config = json.loads((SAMPLES / "modelopt_fp8" / "config.json").read_text())
    loaded = bits(fp8_fx.from_pretrained(write(tmp_path, tensors, quantization, **config)))
    assert loaded == {name: bits(models[algorithm(name)])[name] for name in loaded}
    listed[K_PROJ] = {"quant_algo": "W4A8_AWQ"}
    with pytest.raises(ValueError, match="'quant_algo': 'W4A8_AWQ'"):
        fp8_fx.from_pretrained(write(tmp_path, tensors, quantization, **config))
