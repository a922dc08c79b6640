"""Layouts that released checkpoints have. Their producer, or transformers, is the judge."""

import json

import pytest
import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors import transform
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file

import fp8_fx
from tests.checkpoint.helpers import (
    E4M3,
    K_PROJ,
    SAMPLES,
    bits,
    copied,
    edited,
    logits,
    schemes_in,
    settings,
    write,
)  # fmt: skip
from tests.checkpoint.test_samples import assert_logits_match
from tests.helpers import compiled, distance, schemes
from tests.models import tiny


def edit_json(file, edit):
    content = json.loads(file.read_text())
    edit(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("sample", "scheme"),
    [("modelopt_mxfp8", "mxfp8"), ("modelopt_fp8_block", "blockwise_weight_only")],
)
def test_modelopt(sample, scheme):
    assert schemes_in(fp8_fx.from_pretrained(SAMPLES / sample)) == {scheme}
    model = fp8_fx.from_pretrained(SAMPLES / sample, weight_only=True)
    assert len(settings(model)) == 7
    assert_logits_match(model, sample)


def test_mixed_precision_with_block_scales_and_an_algorithm_for_a_missing_layer(tmp_path):
    folder = copied("modelopt_fp8_block", tmp_path / "copy")
    names = [name.removesuffix(".weight") for name in settings(fp8_fx.from_pretrained(folder))]
    layers = {name: {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128} for name in names}
    layers["mtp.fc"] = {"quant_algo": "W4A8_AWQ"}
    section = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(folder / "hf_quant_config.json", lambda config: config.update(quantization=section))
    assert schemes_in(fp8_fx.from_pretrained(folder)) == {"blockwise"}
    assert_logits_match(fp8_fx.from_pretrained(folder, weight_only=True), "modelopt_fp8_block")
    layers[K_PROJ] = layers["mtp.fc"]
    edit_json(folder / "hf_quant_config.json", lambda config: config.update(quantization=section))
    with pytest.raises(ValueError, match=f"'quant_algo': 'W4A8_AWQ'.*{K_PROJ}"):
        fp8_fx.from_pretrained(folder)


@pytest.mark.parametrize("method", ["mxfp8", "fp8"])
def test_minimaxs_mxfp8(method, tmp_path):
    def edit(tensors, config):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[f"{name}_inv"] = tensors.pop(name)
        config["quantization_config"] = {
            "quant_method": method, "weight_block_size": [1, 32], "ignored_layers": ["lm_head"],
        }  # fmt: skip

    folder = edited("modelopt_mxfp8", tmp_path, edit)
    assert schemes_in(fp8_fx.from_pretrained(folder)) == {"mxfp8"}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    assert distance(logits(fp8_fx.from_pretrained(folder, weight_only=True)), logits(theirs)) < 1e-5


def deepseek_v4(folder, expert_dtype):
    """In the released layout, with random codes."""
    config = transformers.DeepseekV4Config(
        vocab_size=32, hidden_size=128, moe_intermediate_size=128, num_hidden_layers=1,
        num_attention_heads=2, head_dim=128, q_lora_rank=128, o_groups=2, o_lora_rank=64,
        n_routed_experts=4, num_experts_per_tok=2, mlp_layer_types=["moe"],
        layer_types=["sliding_attention"], max_position_embeddings=64,
    )  # fmt: skip
    transformers.DeepseekV4ForCausalLM(config).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if not (weight.ndim == 2 and name.split(".")[-2:][0].startswith("w")):
            continue
        N, K = weight.shape
        tensors[name], blocks = (torch.randn(N, K) * 16).to(E4M3), (N // 128, K // 128)
        exponents = torch.randint(117, 120, blocks)
        if ".experts." in name and expert_dtype == "fp4":
            tensors[name] = torch.randint(-128, 128, (N, K // 2), dtype=torch.int8)
            exponents = torch.randint(120, 123, (N, K // 32))
        scale = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
        tensors[name.removesuffix("weight") + "scale"] = scale
    quantization = {
        "quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3",
        "scale_fmt": "ue8m0", "weight_block_size": [128, 128],
    }  # fmt: skip
    fields = json.loads((folder / "config.json").read_text()) | {"expert_dtype": expert_dtype}
    return write(folder, tensors, quantization, **fields)


@pytest.mark.parametrize("expert_dtype", ["fp8", "fp4"])
def test_deepseek_v4(expert_dtype, tmp_path):
    folder = deepseek_v4(tmp_path, expert_dtype)
    model = fp8_fx.from_pretrained(folder)
    found = {name: setting.scheme for name, setting in settings(model).items()}
    expected = "mxfp4_weight_only" if expert_dtype == "fp4" else "blockwise"
    assert found["model.layers.0.mlp.experts.down_proj"] == expected
    assert (
        found["model.layers.0.mlp.shared_experts.up_proj.weight"] == "blockwise"
        and len(found) == 10
    )
    config = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    exact = logits(fp8_fx.from_pretrained(folder, weight_only=True))
    assert distance(exact, logits(theirs)) < 1e-5
    assert 0 < distance(logits(model), exact) < 0.3


@torch.no_grad()
def compress(model, folder, *groups):
    """Quantize and save with compressed-tensors. Return the logits of its dequantized weights."""
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    config = ct.QuantizationConfig(config_groups=named, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            blocks = layer.weight.view(*layer.weight_scale.shape, -1)
            scale, zero_point = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights)
            layer.weight_scale.copy_(scale)
            layer.weight_zero_point.copy_(zero_point)
    expected = logits(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expected


def group(*targets, **weights):
    return ct.QuantizationScheme(targets=list(targets), weights=ct.QuantizationArgs(**weights))


def test_eight_packed_bits_are_int8_weight_only(tmp_path):
    expected = compress(tiny.qwen2(), tmp_path, group("Linear", num_bits=8, strategy="channel"))
    assert load_file(tmp_path / "model.safetensors")[f"{K_PROJ}.weight_packed"].dtype == torch.int32
    fast = compiled(model := fp8_fx.from_pretrained(tmp_path))
    assert distance(logits(fast), expected) < 1e-5
    assert schemes_in(model) == {schemes(fast)[K_PROJ]} == {"int8_weight_only"}


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "group_size": 32},
        {"num_bits": 4, "group_size": 16, "symmetric": False},
        {"num_bits": 3, "strategy": "channel", "symmetric": False},
        {"num_bits": 8, "group_size": 32},
    ],
    ids=str,
)
def test_other_packed_integers_need_a_recipe(weights, tmp_path):
    expected = compress(tiny.qwen2(), tmp_path, group("Linear", **weights))
    plain = fp8_fx.from_pretrained(tmp_path, {"*": None})
    assert not settings(plain) and distance(logits(plain), expected) < 1e-5
    again = fp8_fx.from_pretrained(tmp_path, "nvfp4_weight_only")
    assert bits(again) == bits(fp8_fx.quantize_(plain, "nvfp4_weight_only"))
    before = bits(model := tiny.qwen2())
    with pytest.raises(ValueError, match=r"weight_packed.*'num_bits'.*Give a recipe.*None"):
        fp8_fx.load(model, tmp_path)
    assert bits(model) == before


def test_packed_experts_and_inputs_in_the_order_of_their_activations(tmp_path):
    tiny.mixtral().save_pretrained(tmp_path / "plain")
    plain, packed = load_file(tmp_path / "plain/model.safetensors"), {}
    for name, weight in plain.items():
        if ".experts." not in name:
            packed[name] = weight
            continue
        N, K = weight.shape
        codes, scales = torch.randint(-8, 8, (N, K), dtype=torch.int8), torch.rand(N, K // 32) / 32
        groups = (torch.randperm(K) // 32).int()
        plain[name] = codes * scales[:, groups]
        parts = pack_to_int32(codes, 4), scales, torch.tensor([N, K]), groups
        names = [f"{name}_{leaf}" for leaf in ("packed", "scale", "shape", "g_idx")]
        packed |= dict(zip(names, parts, strict=True))
    config = json.loads((tmp_path / "plain/config.json").read_text())
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    quantization = {
        "quant_method": "compressed-tensors", "format": "pack-quantized",
        "config_groups": {"a": {"targets": [r"re:.*experts\.\d"], "weights": weights}},
    }  # fmt: skip
    write(tmp_path / "packed", packed, quantization, **config)
    write(tmp_path / "plain", plain, **config)
    recipe = {"*": None, "*.experts": "mxfp4"}
    loaded = fp8_fx.from_pretrained(tmp_path / "packed", recipe)
    assert bits(loaded) == bits(fp8_fx.from_pretrained(tmp_path / "plain", recipe))


def test_overlapping_patterns_go_in_the_producers_order(tmp_path):
    fp8 = group("re:.*self_attn.*", num_bits=8, type="float", strategy="channel")
    int8 = group("re:.*k_proj", num_bits=8, strategy="channel")
    expected = compress(tiny.qwen2(), tmp_path, fp8, int8)
    model = fp8_fx.from_pretrained(tmp_path)
    assert settings(model)[f"{K_PROJ}.weight"].scheme == "int8_weight_only"
    assert distance(logits(model), expected) < 1e-5


def test_a_rotation_loads_only_if_it_is_folded(tmp_path):
    model = tiny.llama()
    uses = [
        transform.TransformArgs(targets=["re:.*v_proj"], location="weight_output"),
        transform.TransformArgs(targets=["re:.*o_proj"], location="weight_input", inverse=True),
    ]
    scheme = transform.TransformScheme(type="hadamard", head_dim=16, apply=uses)
    transform.apply_transform_config(model, transform.TransformConfig(config_groups={"R2": scheme}))
    expected = compress(model, tmp_path, group("Linear", type="float", strategy="channel"))
    assert distance(logits(fp8_fx.from_pretrained(tmp_path)), expected) < 1e-5

    def make_online(config):
        scheme = config["quantization_config"]["transform_config"]["config_groups"]["R2"]
        scheme["apply"][1]["location"] = "input"

    edit_json(tmp_path / "config.json", make_online)
    with pytest.raises(ValueError, match="'R2' in 'transform_config' has the 'location' 'input'"):
        fp8_fx.from_pretrained(tmp_path)


@pytest.mark.parametrize("fault", ["missing", "asymmetric", "static by token"])
def test_weight_only_needs_no_input_scales(fault, tmp_path):
    def edit(tensors, config):
        inputs = config["quantization_config"]["config_groups"]["group_0"]["input_activations"]
        inputs.update(dynamic=False, symmetric=fault != "asymmetric")
        if fault != "static by token":
            inputs["strategy"] = "tensor"
        if fault == "asymmetric":
            tensors[f"{K_PROJ}.input_scale"] = torch.ones(1)
            tensors[f"{K_PROJ}.input_zero_point"] = torch.ones(1)

    folder = edited("ct_fp8_dynamic", tmp_path, edit)
    with pytest.raises(ValueError, match=r"input_scale|weight_only=True"):
        fp8_fx.from_pretrained(folder)
    for options in ({"weight_only": True}, {"recipe": "weight_only"}):
        model = fp8_fx.from_pretrained(folder, dtype=torch.float32, **options)
        assert_logits_match(model, "ct_fp8_dynamic")
