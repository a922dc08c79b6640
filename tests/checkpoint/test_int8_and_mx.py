"""Checkpoints that their producers' own code writes or reads while the test runs."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import fp8_fx
from tests.checkpoint.helpers import schemes_in
from tests.helpers import compiled, distance, launch_count
from tests.models import tiny


def written_by_compressed_tensors(preset, folder):
    """A tiny Llama, quantized by that package's functions, and that package's own reading of it."""
    ct = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = tiny.llama()
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            size = scheme.weights.group_size or layer.in_features
            groups = layer.weight.unflatten(1, (-1, size))
            scale, _ = quantization.utils.calculate_qparams(
                groups.amin(2), groups.amax(2), scheme.weights
            )
            layer.weight_scale.data = scale.float()
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs.hf_quantizer.compressor.decompress_model(theirs)
    return nn.Module.float(theirs)


@pytest.mark.parametrize(
    "preset, scheme", [("W8A8", "int8"), ("MXFP8", "mxfp8"), ("MXFP4", "mxfp4")]
)
@torch.no_grad()
def test_files_of_compressed_tensors(preset, scheme, tmp_path):
    theirs, ours = written_by_compressed_tensors(preset, tmp_path), fp8_fx.from_pretrained(tmp_path)
    assert schemes_in(ours) == {scheme}
    for name, layer in ours.model.named_modules():
        if isinstance(layer, nn.Linear):
            other, x = theirs.model.get_submodule(name), torch.randn(1, 4, layer.in_features)
            torch.testing.assert_close(layer.weight + 0, other.weight.data, rtol=1e-6, atol=0)
            # That package takes input scales by other rules, so each is held to the exact product.
            exact = x @ other.weight.T
            assert 0 < distance(layer(x), exact) < 1.5 * distance(other(x), exact)


def test_other_readers_refuse_a_rotated_layer(tmp_path):
    pytest.importorskip("compressed_tensors")
    with pytest.warns(UserWarning, match="would not rotate the inputs"):
        fp8_fx.save(fp8_fx.quantize_(tiny.llama(), {"*": "int8"}), tmp_path)
    with pytest.raises(ValueError, match=r"needs fp8_fx\.from_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.fixture
def gpt_oss(tmp_path):
    """A folder in the released layout, with random codes."""
    sizes = {
        "hidden_size": 160,
        "intermediate_size": 192,
        "num_hidden_layers": 1,
        "vocab_size": 100,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.GptOssConfig(**sizes, **heads, num_local_experts=4, num_experts_per_tok=2)
    transformers.GptOssForCausalLM(config).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, K, N = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, N, K // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(
            119, 124, (experts, N, K // 32), dtype=torch.uint8
        )
        tensors[f"{name}_bias"] = torch.randn(experts, N)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    spared = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    fields = json.loads((tmp_path / "config.json").read_text())
    fields["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": spared}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    return tmp_path


@pytest.mark.filterwarnings("error:fp8_fx")
@torch.no_grad()
def test_gpt_oss_as_it_was_released(gpt_oss):
    dequantizing = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        gpt_oss, dtype=torch.float32, quantization_config=dequantizing
    )
    torch.nn.Module.float(theirs)  # 5.17 decodes experts to bf16, which holds them exactly.
    ours, x = fp8_fx.from_pretrained(gpt_oss, dtype=torch.float32), tiny.tokens()
    before = launch_count()
    for run in (ours, compiled(ours)):
        torch.testing.assert_close(run(x).logits, theirs(x).logits, rtol=0, atol=1e-4)
    assert launch_count() == before + 4 and schemes_in(ours) == {"mxfp4_weight_only"}
    name = "model.layers.0.mlp.experts.down_proj"
    weight, stored = ours.get_parameter(name), load_file(gpt_oss / "model.safetensors")
    assert torch.equal(weight.codes, stored[f"{name}_blocks"].flatten(2))
    assert weight.quantized.nbytes <= 0.28 * 2 * weight.numel()
    assert fp8_fx.from_pretrained(gpt_oss, dummy=True)(x).logits.isfinite().all()
