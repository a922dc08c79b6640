"""What most users do on their first day. `make test-versions` runs it on each supported torch."""

import copy
import json
import pickle
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fp8_fx
from fp8_fx import cli
from fp8_fx.formats.schemes import SCHEMES
from tests.checkpoint.helpers import bits, logits
from tests.helpers import (
    ROOT,
    assert_matches,
    compiled,
    fp8_linear,
    launch_count,
    python,
    simulate,
    snippets,
)
from tests.models import tiny


@pytest.mark.inductor
@pytest.mark.pretrained
def test_the_readmes_snippets_run_as_they_stand(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for snippet in snippets("README.md"):
        before = launch_count()
        exec(snippet, scope)
        assert launch_count() > before
    printed = capsys.readouterr().out
    assert "three, four" in printed and "Layers: 210 quantized to rowwise, 1 left alone" in printed
    assert "Layers: 36 quantized to rowwise and int8, 1 left alone" in printed


@pytest.mark.thorough
def test_the_small_demo():
    output = python("examples/demo.py", "--small")
    assert "Layers: 8 quantized to rowwise, 1 left alone" in output
    assert 0 < float(output.rpartition("original: ")[2].split()[0]) < 0.01


@pytest.fixture
def small_check(monkeypatch):
    monkeypatch.setattr(cli.check, "_SIZES", dict.fromkeys(("cpu", "cuda"), (128, 2, (1, 20))))


def test_the_check_command(small_check, tmp_path, capsys):
    cli.main(["check", "--json", str(tmp_path / "check.json")])
    rows = json.loads((tmp_path / "check.json").read_text())["rows"]
    assert [row["scheme"] for row in rows[::2]] == list(SCHEMES)
    assert all(row["right"] and row["kernel"] != "reference" and row["speedup"] > 0 for row in rows)
    assert capsys.readouterr().out.count(" yes ") == 2 * len(SCHEMES)


def test_the_check_command_fails_for_a_wrong_kernel_or_path(small_check, monkeypatch, tmp_path):
    real = cli.check.reference.linear
    monkeypatch.setattr(
        cli.check, "reference", SimpleNamespace(linear=lambda *a: [real(*a)[0] * 1.02])
    )
    with pytest.raises(SystemExit, match=r"differ from the reference: .*rowwise"):
        cli.main(["check"])
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check", "--json", str(tmp_path / "absent" / "check.json")])


def through_torch_save(layer, folder):
    torch.save(layer, folder / "layer.pt")
    return torch.load(folder / "layer.pt", weights_only=False)


def blank(scheme):
    return fp8_fx.quantize_(nn.Linear(64, 32), {"*": scheme})


def through_state_dict(layer, folder):
    torch.save(copy.deepcopy(layer.state_dict()), folder / "state.pt")
    other = blank(layer.weight.setting.scheme)
    other.load_state_dict(torch.load(folder / "state.pt"))
    return other


def through_checkpoint(layer, folder):
    fp8_fx.save(layer, folder / "layer.safetensors")
    return fp8_fx.load(nn.Linear(64, 32), folder / "layer.safetensors")


JOURNEYS = {
    "deepcopy": lambda layer, _: copy.deepcopy(layer),
    "pickle": lambda layer, _: pickle.loads(pickle.dumps(layer)),
    "move": lambda layer, _: layer.to("cpu"),
    "cast": lambda layer, _: layer.double().float(),
    "torch.save": through_torch_save,
    "state_dict": through_state_dict,
    "checkpoint": through_checkpoint,
}


@pytest.mark.parametrize("journey", JOURNEYS)
@pytest.mark.parametrize("scheme", ["rowwise", "blockwise", "int8", "nvfp4", "mxfp4_weight_only"])
def test_a_converted_layer_survives(journey, scheme, tmp_path):
    layer, x = nn.Linear(64, 32), torch.randn(3, 64)
    expected = fp8_linear(x, layer.weight, layer.bias, scheme)
    first_output = fp8_fx.quantize_(layer, {"*": scheme})(x)  # Autograd keeps hold of the weight.
    assert_matches(first_output, expected)
    stored, arrived = bits(layer), JOURNEYS[journey](layer, tmp_path)
    before = launch_count()
    assert_matches(arrived(x), expected)
    assert launch_count() == before + 1 and bits(arrived) == stored


def test_a_language_model_is_saved_and_loaded_whole(tmp_path):
    model, tokens = tiny.llama(), tiny.tokens()
    expected = simulate(model, tokens, spared=tiny.heads(model)).logits
    fp8_fx.quantize_(model).save_pretrained(tmp_path)
    loaded = copy.deepcopy(fp8_fx.from_pretrained(tmp_path))
    assert bits(loaded) == bits(model)
    assert_matches(logits(loaded, tokens), expected)


@pytest.mark.inductor
@torch.no_grad()
def test_a_compiled_layer_follows_its_weight_after_a_copy_and_a_write():
    layer, x = nn.Linear(64, 32), torch.randn(3, 64)
    for model in (layer, copy.deepcopy(layer)):
        fast = compiled(model)
        assert_matches(fast(x), simulate(model, x))
        model.weight.data.normal_()
        assert_matches(fast(x), simulate(model, x))


def test_the_readme_names_the_versions_that_are_tested():
    (tested,) = re.findall(r"TORCH_VERSIONS \?= (.*)", (ROOT / "Makefile").read_text())
    oldest, *_, newest = tested.split()
    assert f"torch {oldest} to {newest}" in (ROOT / "README.md").read_text("utf-8")
    assert f'"torch>={oldest}"' in (ROOT / "pyproject.toml").read_text()
