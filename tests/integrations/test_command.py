"""`fp8-fx quantize`."""

import json
import shutil
import warnings
import weakref
from pathlib import Path

import pytest
import transformers

import fp8_fx
from fp8_fx import cli
from fp8_fx.checkpoint.load.reader import TensorReader
from tests.checkpoint.helpers import SAMPLES, bits, schemes_in, settings
from tests.models import tiny


def quantize(*arguments):
    cli.main(["quantize", *map(str, arguments)])


@pytest.fixture
def source(tmp_path):
    tiny.llama().save_pretrained(tmp_path / "source")
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("build", [tiny.qwen2, tiny.deepseek, tiny.llama4, tiny.flux])
@pytest.mark.parametrize("scheme", ["rowwise", "blockwise"])
def test_streaming_equals_converting_in_memory(build, scheme, tmp_path):
    model = build()
    model.save_pretrained(tmp_path / "source", max_shard_size="200KB")
    quantize(tmp_path / "source", tmp_path / "out", "--scheme", scheme, "--max-shard-size", "50KB")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    loaded = fp8_fx.from_pretrained(tmp_path / "out")
    assert bits(loaded) == bits(fp8_fx.quantize_(model, {"*": scheme}))
    assert schemes_in(loaded) == {scheme}


def test_the_progress_the_summary_and_the_tokenizer(source, tmp_path, capsys):
    capsys.readouterr()
    quantize(source, tmp_path / "out")
    printed = capsys.readouterr()
    assert "Quantizing: 100%" in printed.err
    assert "rowwise: 14 layers, 90.6%" in printed.out and "('lm_head')" in printed.out
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("w5").input_ids == [5]


def test_streaming_holds_one_shard_and_reads_experts_one_by_one(tmp_path, monkeypatch):
    tiny.qwen_moe().save_pretrained(tmp_path / "source")
    alive, held, read = {}, [], TensorReader.read

    def counted(*arguments):
        result = read(*arguments)
        storage = getattr(result, "codes", result).untyped_storage()
        alive[id(storage)] = storage.nbytes()
        weakref.finalize(storage, alive.pop, id(storage))
        held.append(sum(alive.values()))
        return result

    monkeypatch.setattr(TensorReader, "read", counted)
    quantize(tmp_path / "source", tmp_path / "out", "--max-shard-size", 30_000)
    largest = 100 * 64 * 4  # the embedding
    assert len(held) > 48 and max(held) <= 30_000 + 2 * largest


def test_a_quantized_source_keeps_its_codes(tmp_path):
    quantize(SAMPLES / "modelopt_nvfp4", tmp_path)
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(
        fp8_fx.from_pretrained(SAMPLES / "modelopt_nvfp4")
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_file(encoding, source, tmp_path):
    recipe = {"*": "blockwise", "*.mlp": None}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe), encoding=encoding)
    quantize(source, tmp_path / "out", "--recipe", tmp_path / "recipe.json")
    loaded = fp8_fx.from_pretrained(tmp_path / "out")
    assert bits(loaded) == bits(fp8_fx.from_pretrained(source, recipe))
    assert schemes_in(loaded) == {"blockwise"}


def test_calibration_is_gptq_on_the_text(source, tmp_path, capsys):
    text = " ".join(f"w{number * 7 % 99 + 1}" for number in range(700))
    (tmp_path / "text.txt").write_text(text + "\r\n", encoding="utf-8-sig")
    quantize(source, tmp_path / "out", "--scheme", "nvfp4", "--calibration", tmp_path / "text.txt")
    assert "Calibrated on 700 tokens" in capsys.readouterr().out
    batches = tiny.tokenizer()(text, return_tensors="pt").input_ids.split(512, 1)
    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    expected = fp8_fx.quantize_(original, {"*": "nvfp4"}, batches, method="gptq")
    loaded = fp8_fx.from_pretrained(tmp_path / "out")
    assert schemes_in(loaded) == {"nvfp4"} and bits(loaded) == bits(expected)
    assert all(loaded.get_parameter(name).input_scale is not None for name in settings(loaded))


@pytest.mark.parametrize(
    ("arguments", "content", "cause"),
    [
        ("{folder}/absent/model {out}", b"", "absent"),
        ("{source} {source}", b"", "OUT is SOURCE"),
        ("{source} {file}", b"", "must be a folder"),
        ("{source} {out} --scheme fp7", b"", "fp7"),
        ("{source} {out} --max-shard-size big", b"", "max_shard_size"),
        ("{source} {out} --subfolder vae", b"", "no config.json"),
        ("{source} {out} --recipe {folder}/absent", b"", "does not exist"),
        ("{source} {out} --recipe {file}", b"{'*': None}", "not valid JSON"),
        ("{source} {out} --recipe {file}", b'{"*.mpl": null}', "mpl"),
        ("{source} {out} --recipe {file}", b'{"*": 8}', "8"),
        ("{source} {out} --calibration {folder}/absent", b"", "absent"),
        ("{source} {out} --calibration {file}", b" \n", "is empty"),
        ("{source} {out} --calibration {file}", "w1 w2".encode("utf-16"), "not UTF-8"),
        ("{samples}/base_bf16 {out} --calibration {file}", b"w1", "tokenizer"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(arguments, content, cause, source, tmp_path):
    (tmp_path / "file").write_bytes(content)
    paths = {"source": source, "out": tmp_path / "out", "file": tmp_path / "file"}
    with pytest.raises(SystemExit) as exit:
        quantize(
            *(each.format(folder=tmp_path, samples=SAMPLES, **paths) for each in arguments.split())
        )
    assert exit.value.code.startswith("fp8-fx: ") and "\n" not in exit.value.code
    assert cause in exit.value.code and not (tmp_path / "out").exists()


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_other_models_and_files_in_out_are_kept(source, tmp_path):
    models = tmp_path / "models"
    for name in ("7b_chat", "13b_chat"):
        shutil.copytree(source, models / name)
    for name in ("xgb.model", "my_vocab.json", "model-00001-of-00009.safetensors"):
        (models / name).write_text("mine")
    before = contents(models)
    for scheme in ("rowwise", "blockwise"):
        quantize(models / "7b_chat", models, "--scheme", scheme)
        assert before.items() <= contents(models).items()
        assert schemes_in(fp8_fx.from_pretrained(models)) == {scheme}
    quantize(models, tmp_path / "out")
    assert not (tmp_path / "out" / "7b_chat").exists()


def test_an_unquantized_model_in_out_is_replaced_with_a_warning(source, tmp_path, capsys):
    shutil.copytree(source, tmp_path / "out")
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        quantize(source, tmp_path / "out")
    assert "replaces the unquantized model" in capsys.readouterr().err
    assert schemes_in(fp8_fx.from_pretrained(tmp_path / "out")) == {"rowwise"}


@pytest.mark.parametrize("links", [1, 2])
def test_a_source_that_links_into_out_is_refused(links, source, tmp_path):
    folders = [source]
    for number in range(links):
        folders.append(tmp_path / str(number))
        folders[-1].mkdir()
        for file in source.iterdir():
            (folders[-1] / file.name).symlink_to(Path("..", folders[-2].name, file.name))
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="is a link into OUT"):
        quantize(folders[-1], folders[-2])
    assert contents(tmp_path) == before
