"""What released commits stored must load for good. Do not regenerate these files.

Each folder is named after the commit that wrote it. `module.pt`, `state_dict.pt` and
`checkpoint.safetensors` hold one `nn.ModuleDict` of converted linears, each with another scheme or
recipe field. `expected.safetensors` has an input, and what that commit computed with each layer.

48009dc also has a small Llama, stored with transformers 5.17: as shards, pickled after `quantize_`
with calibration, and pickled after loading with `FP8FxConfig`. Its outputs are
`logits.safetensors`.
"""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import fp8_fx
from tests.checkpoint.helpers import bits, logits, schemes_in
from tests.helpers import assert_matches, compiled

HERE = Path(__file__).parent
LLAMA = HERE / "48009dc"


def blank(folder):
    outputs = load_file(folder / "expected.safetensors")
    K = outputs.pop("x").shape[1]
    layers = {name: nn.Linear(K, y.shape[1], "static" not in name) for name, y in outputs.items()}
    return nn.ModuleDict(layers)


def from_module(folder):
    return torch.load(folder / "module.pt", weights_only=False)


def from_state_dict(folder):
    recipe = from_module(folder)._fp8_fx_recipe[0]
    model = fp8_fx.quantize_(blank(folder), recipe)
    model.load_state_dict(torch.load(folder / "state_dict.pt"))
    return model


def from_checkpoint(folder):
    return fp8_fx.load(blank(folder), folder / "checkpoint.safetensors")


@pytest.mark.parametrize("load", [from_module, from_state_dict, from_checkpoint])
@pytest.mark.parametrize("commit", ["fb21ae2", "48009dc"])
@torch.no_grad()
def test_every_scheme_gives_the_outputs_that_it_gave(commit, load):
    model, expected = load(HERE / commit), load_file(HERE / commit / "expected.safetensors")
    x = expected.pop("x")
    outputs = compiled(lambda x: {name: layer(x) for name, layer in model.items()})(x)
    for name, y in expected.items():
        assert_matches(model[name](x), y)
        assert_matches(outputs[name], y)


def assert_gives_its_logits(model, name):
    expected = load_file(LLAMA / "logits.safetensors")
    assert_matches(logits(model, expected["tokens"]), expected[name])


def test_shards_load_whole():
    model = fp8_fx.from_pretrained(LLAMA / "shards")
    assert schemes_in(model) == {"int8", "mxfp4", "mxfp8"}
    assert_gives_its_logits(model, "shards")


@pytest.mark.filterwarnings("ignore:Readers other than fp8_fx", "ignore:fp8_fx cannot copy")
@pytest.mark.parametrize("name", ["converted_llama", "loaded_llama"])
def test_a_pickled_transformers_model_runs_and_saves(name, tmp_path):
    model = torch.load(LLAMA / f"{name}.pt", weights_only=False)
    model.save_pretrained(tmp_path)
    reloaded = fp8_fx.from_pretrained(tmp_path)
    assert bits(reloaded) == bits(model)
    assert_gives_its_logits(reloaded, name)
    # transformers' own modules gain attributes, so only the version that pickled them runs them.
    if transformers.__version__.startswith("5.17."):
        assert_gives_its_logits(model, name)
