"""A save over a folder loses no other file, and no mix of two saves loads."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import fp8_fx
from fp8_fx.checkpoint.save import streaming
from fp8_fx.integrations.pretrained import planned
from tests.checkpoint.helpers import bits, logits, schemes_in
from tests.helpers import assert_matches, simulate
from tests.models import tiny


def llama(layers):
    config = tiny.llama().config
    config.num_hidden_layers = layers
    return transformers.LlamaForCausalLM(config).eval()


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def from_source(folder, **companions):
    tiny.llama().save_pretrained(folder)
    for name, text in companions.items():
        (folder / name.replace("__", ".")).write_text(text)
    return fp8_fx.from_pretrained(folder)


def test_only_the_unchanged_files_of_the_earlier_save_are_removed(tmp_path):
    out = tmp_path / "out"
    first = from_source(tmp_path / "a", tokenizer__json="a", merges__txt="a", spiece__model="a")
    fp8_fx.save(first, out)
    (out / "spiece.model").write_text("edited")
    (out / "xgb.model").write_text("mine")
    fp8_fx.save(fp8_fx.from_pretrained(out), out)  # This must not make them ours.
    fp8_fx.save(from_source(tmp_path / "b", tokenizer__json="b"), out)
    found = contents(out)
    assert "merges.txt" not in found and found["tokenizer.json"] == b"b"
    assert (found["spiece.model"], found["xgb.model"]) == (b"edited", b"mine")


def test_a_list_of_files_cannot_reach_outside_the_folder(tmp_path):
    out, model = tmp_path / "out", from_source(tmp_path / "source", tokenizer__json="a")
    fp8_fx.save(model, out)
    config = json.loads((out / "config.json").read_text())
    recorded = config["quantization_config"]["fp8_fx"]["files"]
    recorded["../source/tokenizer.json"] = recorded["tokenizer.json"]
    (out / "config.json").write_text(json.dumps(config))
    fp8_fx.save(model, out)
    assert (tmp_path / "source" / "tokenizer.json").exists()


def test_files_that_must_give_way_are_kept_as_copies(tmp_path):
    model, out = from_source(tmp_path / "source", LICENSE="the model's"), tmp_path / "project"
    mine = {"config.json": b'{"port": 80}', "LICENSE": b"mine", "hf_quant_config.json": b"{}"}
    out.mkdir()
    for name, text in mine.items():
        (out / name).write_bytes(text)
    with pytest.warns(UserWarning, match="keeps copies in"):
        fp8_fx.save(model, out)
    assert contents(out / "fp8_fx-replaced-1") == mine
    assert bits(fp8_fx.from_pretrained(out)) == bits(model)


def test_shards_that_no_reader_takes_are_not_the_replaced_checkpoint(tmp_path):
    model = fp8_fx.quantize_(tiny.llama())
    tiny.llama().save_pretrained(tmp_path, max_shard_size="200KB")
    shards = {name: data for name, data in contents(tmp_path).items() if "-of-" in name}
    fp8_fx.save(model, tmp_path / "single.safetensors")
    (tmp_path / "single.safetensors").rename(tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="index.json.*keeps copies"):
        fp8_fx.save(model, tmp_path)
    assert shards and shards.items() <= contents(tmp_path).items()


def test_the_config_of_weights_that_stay_is_kept_as_a_copy(tmp_path):
    model = fp8_fx.quantize_(tiny.llama())
    fp8_fx.save(model, tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "rowwise.safetensors")
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match="keeps copies in"):
        fp8_fx.save(model, tmp_path)
    assert contents(tmp_path / "fp8_fx-replaced-1") == {"config.json": before["config.json"]}


def test_a_stray_tokenizer_file_is_named(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "added_tokens.json").write_text("{}")
    from_source(tmp_path / "source", tokenizer__json="a")
    with (
        planned(tmp_path / "source", None, False, False, None, {}) as plan,
        pytest.warns(UserWarning, match="keeps these files.*added_tokens"),
    ):
        streaming.convert(plan, tmp_path / "out", "1GB", {})
    assert {"added_tokens.json", "tokenizer.json"} <= contents(tmp_path / "out").keys()


def test_a_config_that_was_saved_first_needs_no_copy(tmp_path):
    model = fp8_fx.quantize_(tiny.llama())
    model.config.save_pretrained(tmp_path)
    fp8_fx.save(model, tmp_path)
    assert len(contents(tmp_path)) == 3


def test_a_file_beside_a_config_is_no_way_for_codes_to_pass_as_values(tmp_path):
    tiny.llama().save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="codes for values"):
        fp8_fx.save(fp8_fx.quantize_(tiny.llama()), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="quantized already"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=fp8_fx.FP8FxConfig())


def states_of_a_save(model, folder, size, monkeypatch):
    """Copies of the folder as a kill after each step would leave it."""
    states = []

    def then_copy(step):
        def run(path, *args, **kwargs):
            step(path, *args, **kwargs)
            states.append(shutil.copytree(folder, folder.with_name(f"state{len(states)}")))

        return run

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", then_copy(Path.replace))
        patch.setattr(Path, "unlink", then_copy(Path.unlink))
        fp8_fx.save(model, folder, size)
    return states


@pytest.mark.parametrize(("quantized", "size"), [(True, None), (True, "60KB"), (False, None)])
def test_a_kill_at_any_step_gives_the_new_model_or_an_error(quantized, size, tmp_path, monkeypatch):
    folder, new = tmp_path / "out", fp8_fx.quantize_(llama(3))
    old = fp8_fx.quantize_(llama(2)) if quantized else llama(2)
    old.save_pretrained(folder, max_shard_size=size or "1GB")
    states = states_of_a_save(new, folder, size, monkeypatch)
    finished = [state for state in states if contents(folder).items() <= contents(state).items()]
    assert 0 < len(finished) < len(states) - 1
    for state in states:
        if state in finished:
            assert bits(fp8_fx.from_pretrained(state)) == bits(new)
            continue
        with pytest.raises(ValueError, match="was interrupted"):
            fp8_fx.from_pretrained(state)
        with pytest.raises(ValueError, match="was interrupted"):
            AutoModelForCausalLM.from_pretrained(state)
        fp8_fx.save(new, state)
        assert contents(state).keys() == {
            "config.json",
            "generation_config.json",
            "model.safetensors",
        }


def test_a_failure_before_the_switch_restores_the_folder(tmp_path, monkeypatch):
    fp8_fx.save(fp8_fx.quantize_(llama(2)), tmp_path, "60KB")
    before, replace = contents(tmp_path), Path.replace

    def interrupt(path, target):
        if path.name == "model.safetensors.index.json":
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fp8_fx.save(fp8_fx.quantize_(llama(3)), tmp_path, "60KB")
    assert contents(tmp_path) == before


def test_weights_with_the_config_of_another_save_are_refused(tmp_path):
    for layers in (2, 3):
        fp8_fx.save(fp8_fx.quantize_(llama(layers)), tmp_path / str(layers))
    shutil.copy(tmp_path / "3" / "model.safetensors", tmp_path / "2")
    with pytest.raises(ValueError, match="different saves"):
        fp8_fx.from_pretrained(tmp_path / "2")


def test_a_shard_of_another_save_is_refused(tmp_path):
    for name in "ab":
        fp8_fx.save(fp8_fx.quantize_(tiny.llama()), tmp_path / name, "40KB")
    shards = sorted((tmp_path / "b").glob("*.safetensors"))
    assert len(shards) > 2
    for shard in shards:
        mixed = shutil.copytree(tmp_path / "a", tmp_path / shard.stem)
        shutil.copy(shard, mixed)
        with pytest.raises(ValueError, match="not those of one save"):
            fp8_fx.from_pretrained(mixed)


def test_an_edited_config_and_an_added_shard_still_load(tmp_path):
    original, tokens = tiny.llama(), tiny.tokens()
    expected = simulate(original, tokens, spared=tiny.heads(original)).logits
    fp8_fx.save(fp8_fx.quantize_(original), tmp_path, "40KB")
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"eos_token_id": 7, "max_position_embeddings": 99}
    (tmp_path / "config.json").write_text(json.dumps(config, sort_keys=True))
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"]["mtp.bias"] = "extra.safetensors"
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({"mtp.bias": torch.ones(1)}, tmp_path / "extra.safetensors")
    with pytest.warns(UserWarning, match="does not use"):
        model = fp8_fx.from_pretrained(tmp_path)
    assert model.config.eos_token_id == 7 and schemes_in(model) == {"rowwise"}
    assert_matches(logits(model, tokens), expected)
