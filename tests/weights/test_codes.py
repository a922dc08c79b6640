"""No route takes a quantized tensor's codes for its values."""

import copy

import accelerate
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fp8_fx
from fp8_fx.formats.schemes import SCHEMES
from tests.checkpoint.helpers import bits
from tests.helpers import assert_matches, mlp, simulate

X = torch.linspace(-2, 3, 96).sin().view(3, 32)
NAMES_LOAD = r"fp8_fx\.load"


def normed():
    """The norm comes first, so an error that only a linear raises would come too late."""
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))
    nn.init.normal_(model[0].weight)
    return model


def saved(folder, scheme):
    fp8_fx.save(fp8_fx.quantize_(normed(), {"*": scheme}), folder)
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_load_state_dict_refuses_a_saved_file_and_changes_nothing(scheme, tmp_path):
    state, original = saved(tmp_path, scheme), normed()
    converted = fp8_fx.quantize_(copy.deepcopy(original), {"*": scheme})
    for model in (converted, fp8_fx.configure(normed())):
        before = bits(model)
        for options in ({}, {"strict": False}, {"strict": False, "assign": True}):
            with pytest.raises(ValueError, match=NAMES_LOAD):
                model.load_state_dict(state, **options)
        assert bits(model) == before
    assert_matches(converted(X), simulate(original, X, scheme=scheme))


@pytest.mark.parametrize("scheme", ["rowwise", "blockwise", "mxfp8", "int8"])
def test_codes_are_refused_without_their_scales_and_as_floats(scheme, tmp_path):
    state, model = saved(tmp_path, scheme), fp8_fx.quantize_(normed(), {"*": scheme})
    codes, before = state["1.weight"], bits(model)
    routes = [
        lambda: model.load_state_dict({key: state[key] for key in model.state_dict()}),
        lambda: model.load_state_dict({key: state[key].float() for key in state}, strict=False),
        lambda: model[1].load_state_dict({"weight": codes}, strict=False, assign=True),
        lambda: model[1].weight.copy_(codes),
        lambda: model[1].weight.data.copy_(codes),
        lambda: setattr(model[1].weight, "data", codes),
    ]
    for route in routes:
        with pytest.raises(ValueError, match=NAMES_LOAD):
            route()
    with pytest.raises(TypeError, match=NAMES_LOAD):
        accelerate.utils.set_module_tensor_to_device(model, "1.weight", "cpu", codes)
    assert bits(model) == before


def test_values_that_were_only_cast_to_fp8_still_load():
    original, model = mlp(32, 16), fp8_fx.quantize_(mlp(32, 16))
    state = {key: value.to(torch.float8_e4m3fn) for key, value in original.state_dict().items()}
    original.load_state_dict(state)
    model.load_state_dict(state)
    assert_matches(model(X), simulate(original, X))


def test_a_models_own_scale_is_no_sign_of_codes():
    original = mlp(32, 16)
    original[0].register_buffer("weight_scale", torch.ones(1))
    model = fp8_fx.quantize_(copy.deepcopy(original))
    nn.init.normal_(original[0].weight)
    model.load_state_dict(original.state_dict())
    assert_matches(model(X), simulate(original, X))


def test_a_weight_gives_no_address_at_which_to_read_values():
    first, second = (layer.weight for layer in fp8_fx.quantize_(mlp(32, 32, 32)))
    assert first.data_ptr() == first.data.data_ptr() != second.data_ptr()
    assert first.data_ptr() < 0
    with pytest.raises(RuntimeError, match="no single array"):
        torch.from_dlpack(first)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_torchscript_is_refused(mode):
    original = mlp(32, 16)
    model = fp8_fx.quantize_(copy.deepcopy(original))
    routes = [
        lambda: torch.jit.trace(model, X),
        lambda: torch.jit.trace(lambda x: x @ model[0].weight.T, X),
        lambda: torch.jit.script(model),
    ]
    for route in routes:
        with mode(), pytest.raises(RuntimeError, match=r"torch\.export"):
            route()
    assert_matches(model(X), simulate(original, X))
