"""Names, ties, orientations and experts of transformers' models."""

import contextlib
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fp8_fx
from tests.checkpoint.helpers import (
    BLOCKS,
    PER_TENSOR,
    bits,
    codes,
    logits,
    settings,
    spread,
    write,
)
from tests.models import tiny

EXPERTS = "model.layers.0.mlp.experts"


def tied_llama():
    config = tiny.llama().config
    config.tie_word_embeddings = True
    return transformers.LlamaForCausalLM(config).eval()


def published(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    "build", [tied_llama, tiny.gpt2, tiny.mixtral, tiny.qwen_moe, tiny.deepseek, tiny.gpt_oss]
)
def test_quantizing_while_loading_equals_quantizing_afterwards(build, tmp_path):
    model = build()
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    loaded = fp8_fx.from_pretrained(tmp_path)
    assert bits(loaded) == bits(fp8_fx.quantize_(model))
    assert torch.equal(logits(loaded), logits(model))
    tied = loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert tied == model.config.tie_word_embeddings


@pytest.mark.parametrize("scheme", ["rowwise", "tensorwise", "blockwise", "nvfp4_weight_only"])
@pytest.mark.parametrize("build", [tiny.gpt2, tiny.deepseek, tiny.gpt_oss])
def test_round_trip(build, scheme, tmp_path):
    model = fp8_fx.quantize_(build(), {"*": scheme})
    if scheme == "tensorwise":
        for name in settings(model):
            model.get_parameter(name).set_input_scale(torch.tensor([0.5 + name.count("down")]))
    caveat = "would .* these (NVFP4 )?experts" if build is tiny.deepseek else "no nn.Linear"
    is_portable = build is tiny.deepseek and scheme in ("rowwise", "tensorwise")
    with contextlib.nullcontext() if is_portable else pytest.warns(UserWarning, match=caveat):
        fp8_fx.save(model, tmp_path)
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(model)


def test_experts_are_saved_under_their_published_names(tmp_path):
    model = tiny.mixtral()
    names, _ = published(model, tmp_path)
    fp8_fx.save(fp8_fx.quantize_(model), tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert {name for name in saved if not name.endswith("_scale")} == set(names)
    assert "model.layers.0.block_sparse_moe.experts.3.w3.weight_scale" in saved


def test_unquantized_experts_round_trip(tmp_path):
    model = fp8_fx.quantize_(tiny.mixtral(), {"*.experts": None})
    fp8_fx.save(model, tmp_path)
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(model)


def test_a_quantized_head_leaves_its_embedding_alone(tmp_path):
    model = tied_llama()
    model.save_pretrained(tmp_path / "original")
    loaded = fp8_fx.from_pretrained(tmp_path / "original", {"lm_head": "rowwise"})
    assert "lm_head.weight" in settings(loaded)
    assert torch.equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight)
    before = bits(loaded)
    assert bits(fp8_fx.load(loaded, tmp_path / "original")) == before
    fp8_fx.save(loaded, tmp_path)
    again = fp8_fx.from_pretrained(tmp_path)
    assert bits(again) == before and not again.config.tie_word_embeddings
    assert loaded.config.tie_word_embeddings


def test_a_quantized_head_is_barred_where_the_switch_would_untie_more(tmp_path):
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1, "vocab_size": 64}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
    fp8_fx.quantize_(model, {"lm_head": "rowwise"})
    with pytest.warns(UserWarning, match="use the embedding.*'lm_head"):
        fp8_fx.save(model, tmp_path)
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(model)


def test_a_head_that_is_stored_too_stays_tied_only_if_it_is_equal(tmp_path):
    tensors, config = published(tied_llama(), tmp_path / "original")
    head = tensors["model.embed_tokens.weight"]
    model = fp8_fx.from_pretrained(write(tmp_path, tensors | {"lm_head.weight": head}, **config))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with pytest.warns(UserWarning, match="unties.*lm_head"):
        fp8_fx.load(model, write(tmp_path, tensors | {"lm_head.weight": -head}))
    assert torch.equal(model.lm_head.weight, -head)
    assert torch.equal(model.model.embed_tokens.weight, head)


def test_the_base_models_prefix_may_be_absent(tmp_path):
    model = tiny.gpt2()
    fp8_fx.load(other := tiny.gpt2(), write(tmp_path, model.transformer.state_dict()))
    assert bits(other) == bits(fp8_fx.quantize_(model))


def test_other_producers_codes_for_a_transposed_weight_are_refused(tmp_path):
    model, name = tiny.gpt2(), "transformer.h.0.attn.c_proj.weight"
    tensors = model.state_dict() | {name: codes(64, 64), f"{name}_scale": torch.ones(())}
    with pytest.raises(ValueError, match="which way"):
        fp8_fx.load(model, write(tmp_path, tensors, {"quant_method": "fp8"}))


def test_a_conversion_that_splits_a_tensor(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(num_hidden_layers=1, vocab_size=50, **sizes)
    model = transformers.NomicBertModel(config)
    tensors, _ = published(model, tmp_path)
    assert any("Wqkv" in name for name in tensors)
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(fp8_fx.quantize_(model))
    fp8_fx.save(model, tmp_path)
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(model)


def block_scaled(model, folder):
    """A checkpoint as DeepSeek writes them, and the values that it stands for."""
    tensors, config = published(model, folder / "original")
    values = {}
    for name, weight in list(tensors.items()):
        if "_proj" in name and weight.ndim == 2:
            block_scales = torch.rand([-(-size // 128) for size in weight.shape]) / 1000
            tensors[name], tensors[f"{name}_scale_inv"] = codes(*weight.shape), block_scales
            values[name] = tensors[name].float() * spread(block_scales, weight.shape)
    write(folder, tensors, BLOCKS, **config)
    return tensors, config, values


def test_deepseek_with_block_scales(tmp_path):
    tensors, config, values = block_scaled(tiny.deepseek(), tmp_path)
    model = fp8_fx.from_pretrained(tmp_path, weight_only=True)
    plain = {name: each for name, each in tensors.items() if not name.endswith("_inv")} | values
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        write(tmp_path / "plain", plain, **config)
    )
    assert f"{EXPERTS}.gate_up_proj" in settings(model)
    for name, parameter in theirs.named_parameters():
        assert torch.equal(model.get_parameter(name), parameter), name
    torch.testing.assert_close(logits(model), logits(theirs))
    assert bits(fp8_fx.from_pretrained(tmp_path, {"*": None})) == bits(theirs)

    real, dummy = (
        fp8_fx.from_pretrained(tmp_path, dummy=each, dtype="bfloat16") for each in (0, 1)
    )
    assert settings(dummy) == settings(real)
    assert all(0.01 < logits(each).float().std() < 10 for each in (real, dummy))
    assert real.model.layers[0].mlp.gate.e_score_correction_bias.dtype == torch.float32
    fp8_fx.save(real, tmp_path / "saved")
    assert bits(fp8_fx.from_pretrained(tmp_path / "saved")) == bits(real)


@pytest.mark.parametrize("gone", ["1.up_proj.weight", "3.", "2.down_proj.weight_scale_inv"])
def test_a_missing_expert_is_an_error(gone, tmp_path):
    tensors, config, _ = block_scaled(tiny.deepseek(), tmp_path)
    kept = {name: each for name, each in tensors.items() if f"{EXPERTS}.{gone}" not in name}
    with pytest.raises(ValueError, match=EXPERTS):
        fp8_fx.from_pretrained(write(tmp_path, kept, BLOCKS, **config))


def test_each_expert_keeps_its_input_scale(tmp_path):
    tensors, config = published(tiny.mixtral(), tmp_path / "original")
    for name in [name for name in tensors if ".experts." in name]:
        number = torch.tensor(1.0 + int(name.split(".")[-3]))
        tensors[name], tensors[f"{name}_scale"] = codes(*tensors[name].shape), number / 1024
        tensors[name.replace("weight", "input_scale")] = number
    quantization = PER_TENSOR | {"exclude_modules": ["*.self_attn*"]}
    model = fp8_fx.from_pretrained(write(tmp_path, tensors, quantization, **config))
    weight = model.get_parameter(f"{EXPERTS}.gate_up_proj")
    assert weight.input_scale.tolist() == [1, 2, 3, 4]
    assert (weight.scale[:, 0, 0] * 1024).tolist() == [1, 2, 3, 4]
    fp8_fx.save(model, tmp_path / "again")
    assert bits(fp8_fx.from_pretrained(tmp_path / "again")) == bits(model)


def test_code_that_a_config_names_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text("raise SystemExit")
    write(tmp_path, {}, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(ValueError, match="needs code from its repository"):
        fp8_fx.from_pretrained(tmp_path)


def test_a_path_that_does_not_exist(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        fp8_fx.from_pretrained(str(tmp_path / "absent"))


@pytest.mark.pretrained
def test_gpt2_from_the_hub():
    name = "openai-community/gpt2"
    with pytest.warns(UserWarning, match=r"does not use .*'h\.0\.attn\.bias'"):
        model = fp8_fx.from_pretrained(name, {"*": None, "transformer.h.0": "rowwise"})
    prompt = transformers.AutoTokenizer.from_pretrained(name)("One, two, three,").input_ids
    assert len(settings(model)) == 4
    assert logits(model, torch.tensor([prompt]))[0, -1].argmax() == 1440  # " four"
