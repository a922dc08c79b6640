"""`dequantize_`, a second `quantize_`, and requests that would otherwise be ignored."""

import copy
import pickle
import warnings

import accelerate
import pytest
import torch
import transformers
from torch import nn

import fp8_fx
from tests.checkpoint.helpers import bits, schemes_in, settings
from tests.helpers import Layer, assert_matches, compiled, mlp, simulate
from tests.models import tiny


@pytest.fixture(autouse=True)
def _no_unexpected_warnings():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fp8_fx")
        yield


@pytest.mark.parametrize("build", [tiny.llama, tiny.gpt2, tiny.mixtral])
def test_dequantizing_leaves_nothing_of_ours(build):
    original = build()
    model = fp8_fx.quantize_(copy.deepcopy(original), "nvfp4", [torch.randint(1, 100, (8, 64))])
    values = {name: model.get_parameter(name).dequantize() for name in settings(model)}
    assert fp8_fx.dequantize_(model) is model
    assert b"fp8_fx" not in pickle.dumps(model) and repr(model) == repr(original)
    assert model.state_dict().keys() == original.state_dict().keys()
    for name, expected in values.items():
        weight = model.get_parameter(name)
        assert type(weight) is nn.Parameter and weight.requires_grad
        assert torch.equal(weight, expected)


@pytest.mark.parametrize("how", ["quantize_", "config", "loaded"])
def test_transformers_dequantize_gives_a_plain_model_with_its_head_tied(how, tmp_path):
    original, recipe = tiny.llama(), {"lm_head": "rowwise"}
    original.config.tie_word_embeddings = True
    (original := type(original)(original.config)).save_pretrained(tmp_path)
    model = {
        "quantize_": lambda: fp8_fx.quantize_(original, recipe),
        "loaded": lambda: fp8_fx.from_pretrained(tmp_path, recipe),
        "config": lambda: type(original).from_pretrained(
            tmp_path, quantization_config=fp8_fx.FP8FxConfig(recipe)
        ),
    }[how]()
    assert model.dequantize() is model and not settings(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.half().save_pretrained(tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")) == bits(model)
    assert len(settings(fp8_fx.quantize_(model))) == 14


@torch.no_grad()
def test_a_compiled_model_follows():
    model, x = fp8_fx.quantize_(mlp(32, 16)), torch.randn(3, 32)
    fast = compiled(model)
    fast(x)
    values = copy.deepcopy(fp8_fx.dequantize_(model))
    assert_matches(fast(x), simulate(values, x))
    assert_matches(fp8_fx.quantize_(fast, "int8")(x), simulate(values, x, scheme="int8"))


@pytest.mark.parametrize("method", ["plain", None, "gptq"])
def test_another_recipe_converts_again(method):
    model = fp8_fx.quantize_(tiny.llama())
    options = {} if method == "plain" else {"calibration": [tiny.tokens()] * 2, "method": method}
    expected = fp8_fx.quantize_(fp8_fx.dequantize_(copy.deepcopy(model)), "nvfp4", **options)
    with pytest.warns(UserWarning, match="rounds these a second time.*q_proj"):
        fp8_fx.quantize_(model, "nvfp4", **options)
    assert bits(model) == bits(expected) and schemes_in(model) == {"nvfp4"}


def test_codes_that_suit_are_kept_and_only_what_is_asked_for_changes():
    model = fp8_fx.quantize_(mlp(32, 32, 32, 32), "nvfp4")
    codes = model[0].weight.codes
    fp8_fx.quantize_(model, {"0": "nvfp4_weight_only"})
    fp8_fx.quantize_(model)
    assert model[0].weight.codes is codes
    with pytest.warns(UserWarning, match="dequantizes these.*'2'"):
        fp8_fx.quantize_(model, {"2": None})
    found = [getattr(layer.weight, "setting", None) for layer in model]
    assert [each and each.scheme for each in found] == ["nvfp4_weight_only", "nvfp4", None]


def test_a_failed_calibration_leaves_the_converted_model():
    before = bits(model := fp8_fx.quantize_(mlp(32, 16)))
    with pytest.raises(ValueError, match="not finite"):
        fp8_fx.quantize_(model, "int8", [torch.full((2, 32), torch.nan)])
    assert bits(model) == before


def test_requests_that_change_nothing_say_so(tmp_path):
    with pytest.warns(UserWarning, match="keeps '0' in rowwise: nvfp4 needs"):
        fp8_fx.quantize_(fp8_fx.quantize_(mlp(24, 16)), "nvfp4")
    with pytest.warns(UserWarning, match="key 'model.embed_tokens' names none"):
        fp8_fx.quantize_(tiny.llama(), {"model.embed_tokens": "int8"})
    with pytest.warns(
        UserWarning, match=r"nothing for the recipe key '\*.projection'.*convolution"
    ):
        fp8_fx.quantize_(tiny.vit(), {"*.projection": "int8"})
    fp8_fx.save(fp8_fx.quantize_(tiny.llama()), tmp_path)
    model = fp8_fx.from_pretrained(tmp_path, {"*": None})
    with pytest.warns(UserWarning, match="converts nothing.*Pass a recipe"):
        fp8_fx.quantize_(model)
    assert len(settings(fp8_fx.quantize_(model, "rowwise"))) == 14
    model = mlp(64, 64, 8)
    accelerate.disk_offload(model[1], tmp_path, execution_device=torch.device("cpu"))
    with pytest.warns(UserWarning, match="leaves '1' alone: an offload hook"):
        fp8_fx.quantize_(model)


def test_slips_are_named(tmp_path):
    model, x = Layer(lambda m, x: m.fc(x), fc=nn.Linear(16, 8)), torch.randn(2, 16)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=r"\{'recipe': 'int8'\}"):
        torch.compile(model, backend="fp8_fx", options={"scheme": "int8"})(x)
    for inputs in (x, {"x": x}):
        with pytest.raises(TypeError, match=r"explain\(model\)\(x\)"):
            fp8_fx.explain(model, inputs)
    with pytest.warns(UserWarning, match=r"m.pt a folder.*\.safetensors"):
        fp8_fx.save(fp8_fx.quantize_(model), tmp_path / "m.pt")
    with pytest.raises(ValueError, match="input has 12 features, and the layer takes 16"):
        model(torch.randn(2, 12))
