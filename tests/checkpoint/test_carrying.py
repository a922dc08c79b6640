"""What a save keeps of its source, beyond the model's own tensors."""

import json
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fp8_fx
from fp8_fx import cli
from tests.checkpoint.helpers import K_PROJ, SAMPLES, codes, copied, edited, write
from tests.helpers import python
from tests.models import tiny

ATTENTION = K_PROJ.removesuffix(".k_proj")


def stored(folder):
    config = json.loads((folder / "config.json").read_text())
    return load_file(folder / "model.safetensors"), config


def test_the_command_copies_layers_that_the_model_lacks(tmp_path, capsys):
    extra = {"mtp.fc.weight": torch.randn(8, 8).bfloat16(), "mtp.norm.weight": torch.randn(8)}
    source = edited("base_bf16", tmp_path / "source", lambda tensors, _: tensors.update(extra))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        cli.main(["quantize", str(source), str(tmp_path / "out")])
    assert "copies these, which the model does not use: 'mtp.fc.weight'" in capsys.readouterr().err
    tensors, _ = stored(tmp_path / "out")
    assert all(torch.equal(tensors[name], tensor) for name, tensor in extra.items())


def test_codes_that_the_model_lacks_are_copied_as_values(tmp_path):
    extra = {"mtp.fc.weight": codes(8, 8), "mtp.fc.weight_scale": torch.rand(8, 1)}
    source = edited("ct_fp8_dynamic", tmp_path / "source", lambda tensors, _: tensors.update(extra))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        cli.main(["quantize", str(source), str(tmp_path / "out")])
    tensors, _ = stored(tmp_path / "out")
    values = extra["mtp.fc.weight"].float() * extra["mtp.fc.weight_scale"]
    assert torch.equal(tensors["mtp.fc.weight"], values.bfloat16())
    assert "mtp.fc.weight_scale" not in tensors


@pytest.mark.parametrize("by_command", [False, True])
def test_scales_of_the_kv_cache_are_saved_again(by_command, tmp_path):
    source = copied("modelopt_fp8_pc_pt", tmp_path / "source")
    tensors, config = stored(source)
    for letter, value in (("k", 0.25), ("v", 0.5)):
        tensors[f"{ATTENTION}.{letter}_proj.{letter}_scale"] = torch.tensor(value)
    write(source, tensors, **config)
    modelopt = json.loads((source / "hf_quant_config.json").read_text())
    modelopt["quantization"]["kv_cache_quant_algo"] = "FP8"
    (source / "hf_quant_config.json").write_text(json.dumps(modelopt))
    if by_command:
        cli.main(["quantize", str(source), str(tmp_path / "out")])
    else:
        with pytest.warns(UserWarning, match="does not use.*k_scale"):
            fp8_fx.save(fp8_fx.from_pretrained(source), tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    attention = theirs.get_submodule(ATTENTION)
    assert (attention.k_scale.item(), attention.v_scale.item()) == (0.25, 0.5)


def test_the_command_copies_a_models_code_and_runs_none(tmp_path):
    def name_code(_, config):
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_mine.Mine"}

    source = edited("base_bf16", tmp_path / "source", name_code)
    for name in ("modeling_mine.py", "helper.py"):
        (source / name).write_text("raise SystemExit")
    cli.main(["quantize", str(source), str(tmp_path / "out")])
    assert stored(tmp_path / "out")[1]["auto_map"] == stored(source)[1]["auto_map"]
    assert {file.read_text() for file in (tmp_path / "out").glob("*.py")} == {"raise SystemExit"}
    assert len(list((tmp_path / "out").glob("*.py"))) == 2


CODE = """
import transformers

class Mine(transformers.LlamaForCausalLM):
    pass
"""


def test_a_model_with_its_own_code_is_saved_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    model = tiny.llama()
    model.config.auto_map = {"AutoModelForCausalLM": "modeling_mine.Mine"}
    model.save_pretrained(tmp_path / "source")
    (tmp_path / "source/modeling_mine.py").write_text(CODE)
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(tmp_path / "source", trust_remote_code=True)
    (tmp_path / "source/modeling_mine.py").unlink()  # Only the loaded class knows its file now.
    fp8_fx.quantize_(model).save_pretrained(tmp_path / "out")
    assert type(auto.from_pretrained(tmp_path / "out", trust_remote_code=True)).__name__ == "Mine"


@pytest.mark.thorough
def test_the_same_input_gives_the_same_bytes(tmp_path):
    program = (
        "import sys; from fp8_fx.cli import main\n"
        "main(['quantize', *sys.argv[1:], '--scheme', 'mxfp4', '--max-shard-size=100KB'])"
    )
    contents = []
    for seed in "12":
        python("-c", program, SAMPLES / "base_bf16", tmp_path / seed, PYTHONHASHSEED=seed)
        contents.append({file.name: file.read_bytes() for file in (tmp_path / seed).iterdir()})
    assert contents[0] == contents[1] and len(contents[0]) > 4


def test_the_same_model_gives_the_same_bytes(tmp_path):
    model, contents = fp8_fx.quantize_(tiny.llama()), set()
    for _ in range(8):
        fp8_fx.save(model, tmp_path)
        contents.add((tmp_path / "model.safetensors").read_bytes())
    assert len(contents) == 1
