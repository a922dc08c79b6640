"""Checkpoints that other programs wrote."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import fp8_fx
from tests.checkpoint.helpers import (
    K_PROJ,
    SAMPLES,
    bits,
    copied,
    edited,
    logits,
    schemes_in,
    settings,
)
from tests.helpers import compiled, fp8_calls, schemes

SCHEMES = {
    "modelopt_fp8": "tensorwise",
    "modelopt_fp8_pc_pt": "rowwise",
    "modelopt_nvfp4": "nvfp4",
    "ct_fp8_dynamic": "rowwise",
    "ct_nvfp4": "nvfp4",
    "hf_fp8_block": "blockwise",
}


def load(sample, *args, **options):
    return fp8_fx.from_pretrained(SAMPLES / sample, *args, **options)


def assert_logits_match(model, sample):
    expected = load_file(SAMPLES / sample / "expected.safetensors")
    error = (logits(model, expected["input_ids"]) - expected["logits"]).norm()
    assert error / expected["logits"].norm() < 1e-5


@pytest.mark.parametrize("sample", SCHEMES)
def test_weight_only_gives_the_producers_logits(sample):
    model = load(sample, weight_only=True, dtype=torch.float32)
    assert len(settings(model)) == 14
    assert all(scheme.endswith("weight_only") for scheme in schemes_in(model))
    if sample == "ct_nvfp4":  # Its producer rounds the dequantized weights to bf16.
        dequantized = load(sample, {"*": None}, dtype=torch.float32)
        torch.testing.assert_close(logits(model), logits(dequantized))
        model = dequantized
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16().float()
    assert_logits_match(model, sample)


@pytest.mark.parametrize(
    "sample", ["modelopt_fp8", "modelopt_fp8_pc_pt", "ct_fp8_dynamic", "ct_nvfp4"]
)
def test_k_proj_gives_the_producers_output(sample):
    expected = load_file(SAMPLES / sample / "expected.safetensors")
    layer = load(sample, dtype=torch.float32).get_submodule(K_PROJ)
    product = expected["k_proj0_out_act"] - layer.bias
    error = (layer(expected["k_proj0_in"]) - layer.bias - product).norm()
    assert error / product.norm() < (4e-3 if sample == "ct_nvfp4" else 1e-5)


@pytest.mark.parametrize("sample", SCHEMES)
def test_codes_and_biases_arrive_as_they_are(sample):
    model, stored = load(sample), load_file(SAMPLES / sample / "model.safetensors")
    layer = model.get_submodule(K_PROJ)
    codes = stored.get(f"{K_PROJ}.weight_packed", stored.get(f"{K_PROJ}.weight"))
    assert schemes_in(model) == {SCHEMES[sample]}
    assert torch.equal(layer.weight.codes.view(torch.uint8), codes.view(torch.uint8))
    assert torch.equal(layer.bias, stored[f"{K_PROJ}.bias"])
    assert (layer.weight.input_scale is not None) == (SCHEMES[sample] in ("tensorwise", "nvfp4"))
    assert model.dtype == torch.bfloat16 and not model.training
    assert not hasattr(model.config, "quantization_config")


def test_modelopt_generates_with_four_beams_under_the_backend():
    model, prompt = load("modelopt_fp8", dtype="float32"), torch.tensor([[5, 6, 7]])
    options = {"num_beams": 4, "max_new_tokens": 2, "do_sample": False}
    eager = model.generate(prompt, **options)
    model.compile(backend="fp8_fx", dynamic=False)
    assert torch.equal(model.generate(prompt, **options), eager)
    assert list(schemes(model).values()).count("tensorwise") == 14
    assert fp8_calls(model)


def test_an_unquantized_checkpoint_is_quantized_as_quantize_would():
    recipe = {"*.down_proj": "nvfp4", "*.up_proj": "blockwise", "*.q_proj": "tensorwise"}
    plain = load("base_bf16", {"*": None}, dtype=torch.float32)
    assert_logits_match(plain, "base_bf16")
    online = load("base_bf16", recipe, dtype=torch.float32)
    assert schemes_in(online) == {"rowwise", "nvfp4", "blockwise", "tensorwise"}
    assert bits(online) == bits(fp8_fx.quantize_(plain, recipe))
    twins = schemes_in(load("base_bf16", recipe, weight_only=True))
    assert twins == {"weight_only", "nvfp4_weight_only", "blockwise_weight_only"}


@pytest.mark.parametrize("sample", ["modelopt_fp8", "modelopt_nvfp4", "hf_fp8_block"])
def test_a_layer_that_the_recipe_leaves_alone_is_dequantized_with_its_scale(sample):
    model = load(sample, {"*": None}, dtype=torch.float32)
    assert not settings(model)
    assert_logits_match(model, sample)


def test_a_recipe_changes_only_the_layers_that_it_names():
    recipe = {K_PROJ: {"scheme": "blockwise", "ue8m0": True}, "*.down_proj": None}
    model, stored = load("hf_fp8_block", recipe), load("hf_fp8_block")
    before, after = bits(stored), bits(model)
    changed = {name.split(".")[-2] for name in before if before[name] != after[name]}
    assert changed == {"k_proj", "down_proj"}
    new, old = (each.get_submodule(K_PROJ).weight for each in (model, stored))
    assert torch.equal(new.block_scales, old.block_scales.log2().ceil().exp2())
    assert (new.float() - old.float()).norm() / old.float().norm() < 0.04


def test_another_activation_scheme_keeps_the_codes():
    new, old = (
        load("modelopt_fp8", r).get_submodule(K_PROJ).weight for r in ({"*": "rowwise"}, {})
    )
    assert new.setting.scheme == "rowwise" and new.input_scale is None
    assert torch.equal(new.dequantize(), old.dequantize())


def test_compiling_leaves_alone_what_the_checkpoint_did(tmp_path):
    def spare(tensors, config, *ignored):
        config["quantization_config"]["ignore"] += ignored
        del tensors[f"{K_PROJ}.weight_scale"]
        tensors[f"{K_PROJ}.weight"] = torch.randn(128, 128)

    with pytest.warns(UserWarning, match=f"unquantized, against the config: '{K_PROJ}"):
        fp8_fx.from_pretrained(edited("ct_fp8_dynamic", tmp_path, spare))
    folder = edited("ct_fp8_dynamic", tmp_path, lambda *both: spare(*both, K_PROJ))
    attention = fp8_fx.from_pretrained(folder).model.layers[0].self_attn
    both = compiled(lambda x: (attention.q_proj(x), attention.k_proj(x)))
    x = torch.randn(2, 128, dtype=torch.bfloat16)
    assert torch.equal(both(x)[1], attention.k_proj(x))
    assert (schemes(both)["q_proj"], schemes(both)["k_proj"]) == ("rowwise", None)
    assert len(settings(fp8_fx.from_pretrained(folder, {"*": "rowwise"}))) == 14


@pytest.mark.parametrize("sample", [*SCHEMES, "base_bf16"])
def test_a_dummy_needs_only_the_config(sample, tmp_path):
    folder = copied(sample, tmp_path / "copy")
    for file in folder.glob("*.safetensors"):
        file.unlink()
    dummy, real = fp8_fx.from_pretrained(folder, dummy=True), load(sample)
    assert settings(dummy) == settings(real)
    assert torch.equal(dummy.model.rotary_emb.inv_freq, real.model.rotary_emb.inv_freq)
    assert 0.01 < logits(dummy).float().std() < 10
    weight = dummy.get_submodule(K_PROJ).weight
    addresses = weight.quantized.map(torch.Tensor.data_ptr)
    assert bits(fp8_fx.load(dummy, SAMPLES / sample)) == bits(real)
    assert dummy.get_submodule(K_PROJ).weight.quantized.map(torch.Tensor.data_ptr) == addresses


def test_a_second_load_follows_the_request_and_not_the_first_checkpoint():
    request = {"recipe": {"*.down_proj": None}, "weight_only": True}
    model = fp8_fx.load(load("modelopt_nvfp4", **request), SAMPLES / "hf_fp8_block")
    assert bits(model) == bits(load("hf_fp8_block", **request))


def test_shards_may_part_a_weight_from_its_scale(tmp_path):
    folder = copied("modelopt_nvfp4", tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    shard = {name: f"part-{'scale' in name:d}.safetensors" for name in tensors}
    for file in set(shard.values()):
        save_file({name: tensors[name] for name in shard if shard[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard}))
    assert bits(fp8_fx.from_pretrained(folder)) == bits(load("modelopt_nvfp4"))
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="part-1"):
        fp8_fx.from_pretrained(folder)


def test_configs_may_be_older_and_have_a_byte_order_mark(tmp_path):
    folder = edited("modelopt_fp8", tmp_path, lambda _, config: config.pop("quantization_config"))
    (folder / "generation_config.json").write_text('{"max_new_tokens": 7}')
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig")
    model = fp8_fx.from_pretrained(folder)
    assert bits(model) == bits(load("modelopt_fp8"))
    assert model.generation_config.max_new_tokens == 7


def test_unused_tensors_are_named(tmp_path):
    extra = {f"model.layers.{i}.self_attn.k_proj.k_scale": torch.ones(()) for i in range(2)}
    folder = edited("modelopt_fp8", tmp_path, lambda tensors, _: tensors.update(extra))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fp8_fx.from_pretrained(folder)
    (warning,) = (each for each in caught if "does not use" in str(each.message))
    assert f"'{K_PROJ}.k_scale' and 1 more" in str(warning.message)
    assert warning.filename == __file__
