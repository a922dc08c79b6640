"""What a save leaves in a folder: shards, the tokenizer, and never a broken checkpoint."""

import json
import os
from pathlib import Path

import pytest
import sentence_transformers
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import fp8_fx
from fp8_fx.checkpoint.save import writing
from tests.checkpoint.helpers import bits, logits, settings
from tests.models import tiny


def listing(folder):
    return sorted(each.name for each in folder.iterdir())


def test_shards_keep_to_their_size_and_transformers_reads_them(tmp_path):
    model = fp8_fx.quantize_(tiny.qwen2(), {"*": "weight_only"})
    fp8_fx.save(model, tmp_path, max_shard_size="40KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1 and {each.name for each in shards} == set(index["weight_map"].values())
    for shard in shards:
        header = 8 + int.from_bytes(shard.read_bytes()[:8], "little")
        assert shard.stat().st_size - header <= 40_000
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(model)
    torch.testing.assert_close(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)
    )
    fp8_fx.save(model, tmp_path)
    assert listing(tmp_path) == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("size", "expected"),
    [("5GB", 5 * 10**9), ("1.5 gib", 3 * 2**29), (1000, 1000), ("500M", 5 * 10**8)],
)
def test_sizes(size, expected):
    assert writing.parse_size(size) == expected


@pytest.mark.parametrize("size", ["big", "0GB", -1, "5 GBs"])
def test_a_bad_size(size, tmp_path):
    with pytest.raises(ValueError, match="max_shard_size"):
        fp8_fx.save(fp8_fx.quantize_(tiny.llama()), tmp_path, size)


@pytest.mark.parametrize(
    ("old_size", "new_size"), [(None, "60KB"), ("60KB", "60KB"), ("60KB", None)]
)
def test_a_folder_holds_one_whole_model_at_every_step_of_a_save(
    old_size, new_size, tmp_path, monkeypatch
):
    old, new = fp8_fx.quantize_(tiny.llama()), fp8_fx.quantize_(tiny.llama(), {"*": "blockwise"})
    fp8_fx.save(old, tmp_path, old_size)
    seen = []

    def then_read(step):
        def run(path, *args, **kwargs):
            step(path, *args, **kwargs)
            seen.append([bits(old), bits(new)].index(bits(fp8_fx.from_pretrained(tmp_path))))

        return run

    monkeypatch.setattr(Path, "replace", then_read(Path.replace))
    monkeypatch.setattr(Path, "unlink", then_read(Path.unlink))
    fp8_fx.save(new, tmp_path, new_size)
    assert seen == sorted(seen) and seen[-1] == 1


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    for name in (".fp8_fx-saving", ".fp8_fx-cache"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0").write_bytes(b"half")
    (tmp_path / "notes.txt").write_text("mine")
    fp8_fx.save(fp8_fx.quantize_(tiny.llama()), tmp_path)
    assert listing(tmp_path) == [
        ".fp8_fx-cache",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "notes.txt",
    ]


@pytest.mark.parametrize(
    "load",
    [
        fp8_fx.from_pretrained,
        lambda folder: fp8_fx.quantize_(AutoModelForCausalLM.from_pretrained(folder)),
        lambda x: AutoModelForCausalLM.from_pretrained(x, quantization_config=fp8_fx.FP8FxConfig()),
    ],
)
def test_the_tokenizer_and_the_processor_come_along(load, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny.llama().save_pretrained(source)
    tiny.tokenizer().save_pretrained(source)
    (source / "preprocessor_config.json").write_text("{}")
    fp8_fx.save(load(source), out)
    assert listing(out) == listing(source)
    assert AutoTokenizer.from_pretrained(out)("w7 w42").input_ids == [7, 42]


def test_a_source_that_is_gone_gives_a_warning(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "source")
    model = fp8_fx.from_pretrained(tmp_path / "source")
    os.rename(tmp_path / "source", tmp_path / "moved")
    with pytest.warns(UserWarning, match="cannot copy the tokenizer") as caught:
        fp8_fx.save(model, tmp_path / "out")
    assert caught[0].filename == __file__


@pytest.mark.pretrained
def test_a_tokenizer_from_the_hub_comes_along(tmp_path):
    name, text = "google-t5/t5-small", "Translate these words."
    with pytest.warns(UserWarning, match="does not use"):
        fp8_fx.save(fp8_fx.from_pretrained(name), tmp_path)
    ours, theirs = (
        AutoTokenizer.from_pretrained(each)(text).input_ids for each in (tmp_path, name)
    )
    assert ours == theirs


def siglip():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(
        num_hidden_layers=1, image_size=16, patch_size=8, **sizes
    )
    return transformers.SiglipVisionModel(config)


@pytest.mark.parametrize("build", [siglip, tiny.gpt2, tiny.gpt_oss, tiny.jetmoe])
def test_transformers_refuses_what_it_would_misread(build, tmp_path):
    model = fp8_fx.quantize_(build())
    with pytest.warns(UserWarning, match="told to refuse"):
        fp8_fx.save(model, tmp_path)
    with pytest.raises(ValueError, match=r"needs fp8_fx\.from_pretrained"):
        type(model).from_pretrained(tmp_path)
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(model)


def test_a_sentence_transformer_loads_again(tmp_path):
    modules = sentence_transformers.sentence_transformer.modules
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "vocab_size": 100,
    }
    AutoModel.from_config(transformers.BertConfig(num_hidden_layers=1, **sizes)).save_pretrained(
        tmp_path / "bert"
    )
    tiny.tokenizer().save_pretrained(tmp_path / "bert")

    def build():
        parts = [
            modules.Transformer(str(tmp_path / "bert")),
            modules.Pooling(32),
            modules.Dense(32, 16),
        ]
        return sentence_transformers.SentenceTransformer(modules=parts, device="cpu")

    def encode(model):
        return model.encode(["w1 w2 w3", "w9"], convert_to_tensor=True)

    model = fp8_fx.quantize_(build(), {"*": "weight_only"})
    converted = settings(model)
    fp8_fx.save(model, tmp_path / "out")
    assert settings(model) == converted and any("linear" in name for name in converted)
    theirs = sentence_transformers.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    torch.testing.assert_close(encode(theirs), encode(model))
    ours = fp8_fx.load(fp8_fx.configure(build(), {"*": "weight_only"}), tmp_path / "out")
    assert settings(ours) == converted
    torch.testing.assert_close(encode(ours), encode(model))
