import copy
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import fp8_fx
from fp8_fx.formats.schemes import SCHEMES
from tests.accuracy.helpers import assert_same_state, quantized, weight_error
from tests.helpers import Layer, assert_matches, compiled, mlp
from tests.models import tiny


@pytest.mark.parametrize("scheme", ["rowwise", "weight_only"])
@pytest.mark.parametrize("make", [lambda: nn.Linear(64, 48), lambda: Conv1D(48, 64)])
@torch.no_grad()
def test_scales_favour_the_channels_that_carry_the_signal(scheme, make):
    model, spread = make(), torch.ones(64)
    spread[[3, 40]] = 30
    ours = quantized(model, {"*": scheme}, [torch.randn(256, 64) * spread])
    plain = quantized(model, {"*": scheme})
    errors = []
    for each in (ours, plain):
        error = each.weight.dequantize() - model.weight
        errors.append(((error.T if isinstance(model, Conv1D) else error) * spread).square().sum())
    assert errors[0] < 0.3 * errors[1]


@pytest.mark.parametrize("scheme, limit", [("nvfp4", 0.5), ("blockwise", 0.9)])
def test_block_scales_favour_the_channels_that_carry_the_signal(scheme, limit):
    model, x = nn.Linear(256, 16), torch.randn(256, 256)
    model.weight.data.normal_()
    x[:, 5::128] *= 30
    ours, plain = (quantized(model, {"*": scheme}, each).weight for each in ([x], None))
    assert weight_error(ours, model.weight, x) < limit * weight_error(plain, model.weight, x)
    assert ours.scale.unique().numel() == 1


def test_a_power_of_two_scale_is_halved_only_where_the_clipped_weight_matters_little():
    model, x = nn.Linear(64, 1), torch.randn(256, 64)
    model.weight.data.fill_(0.25)[:, ::32] = 6
    x[:, 0], x[:, 32] = x[:, 0] / 100, x[:, 32] * 100
    ours = quantized(model, {"*": "mxfp4"}, [x]).weight.dequantize()
    assert ours[0, [0, 1, 32, 33]].tolist() == [3, 0.25, 6, 0]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_the_bias_takes_back_the_weights_mean_error(scheme, bias, monkeypatch):
    monkeypatch.setattr("fp8_fx.accuracy.search._SLICE", 1000)
    model, x = nn.Linear(160, 144, bias), torch.randn(40, 160) + 3 * torch.randn(160)
    ours = quantized(model, {"*": scheme}, (part for part in x.split(16)))
    error = F.linear(x, ours.weight.dequantize(), ours.bias) - model(x)
    assert error.mean(0).abs().max() < 1e-5 < error.std(0).min()


@pytest.mark.parametrize("scheme, limit", [("tensorwise", 448), ("nvfp4", 2688)])
@torch.no_grad()
def test_static_input_scales(scheme, limit):
    model, x = mlp(32, 32), torch.randn(8, 32)
    x[2, 5] = -20
    ours = quantized(model, {"*": scheme}, [x[:4], x[4:]])
    assert ours[0].weight.input_scale.item() == pytest.approx(20 / limit)
    assert torch.equal(ours(x[4:]), ours(x)[4:])
    assert_matches(compiled(ours)(x[4:]), ours(x[4:]))
    assert quantized(model, {"*": scheme}, [x * 0])[0].weight.input_scale is None


@pytest.mark.parametrize("method", [None, "gptq"])
def test_padding_and_train_mode_do_not_count(method, capsys):
    model, tokens = tiny.gpt2(), tiny.tokens()
    mask = torch.tensor([[1, 1, 1, 0, 0]] * 2)
    first = quantized(model, None, [{"input_ids": tokens, "attention_mask": mask}], method)
    padded = {"input_ids": tokens * mask, "attention_mask": mask}
    second = quantized(model.train(), None, [padded], method)
    assert_same_state(first, second)
    assert second.training
    progress = capsys.readouterr().err
    assert "Calibrating" in progress and "Quantizing" in progress


@torch.no_grad()
def test_added_biases_compile_pickle_and_give_way_to_the_original_weights():
    model, tokens = tiny.llama(), tiny.tokens()
    ours = quantized(model, None, [(tokens,)])
    bias = ours.model.layers[0].mlp.up_proj.bias
    assert bias.any() and not bias.requires_grad and ours.lm_head.bias is None
    logits = ours(tokens).logits
    assert (compiled(ours)(tokens).logits - logits).norm() < 1e-3 * logits.norm()
    for assign in (False, True):
        clone = pickle.loads(pickle.dumps(ours))
        assert torch.equal(clone(tokens).logits, logits)
        clone.load_state_dict(model.state_dict(), assign=assign)
        assert torch.equal(clone(tokens).logits, quantized(model)(tokens).logits)
        clone.load_state_dict(ours.state_dict(), assign=assign)
        assert torch.equal(clone(tokens).logits, logits)


def test_a_bias_is_left_alone_unless_every_use_adds_it():
    def forward(m, x):
        return m.first(x) + m.tied(x + 9) + F.linear(x, m.bare.weight) + m.attention(x, x + 1, x)[0]

    parts = {name: nn.Linear(8, 8) for name in ("first", "tied", "bare")}
    model = Layer(forward, **parts, attention=nn.MultiheadAttention(8, 2))
    model.tied.weight = model.first.weight
    ours = quantized(model, None, [torch.randn(6, 8) + 2]).state_dict()
    biases = {name: each for name, each in model.state_dict().items() if name.endswith("bias")}
    assert [x for x in biases if not torch.equal(ours[x], biases[x])] == ["attention.out_proj.bias"]


@pytest.mark.parametrize("width", [8, 16])
def test_a_transposed_use_of_the_weight_does_not_count(width):
    linear, batches = nn.Linear(8, width, bias=False), [torch.randn(6, 8) + 2]
    autoencoder = Layer(lambda m, x: m.linear(x) @ m.linear.weight, linear=linear)
    assert_same_state(
        quantized(autoencoder, None, batches).linear, quantized(linear, None, batches)
    )


def test_layers_that_cannot_be_calibrated_are_named():
    parts = {name: nn.Linear(8, 8) for name in ("used", "spare", "stored")}
    model = Layer(lambda m, x: m.stored(m.used(x)), **parts)
    fp8_fx.quantize_(model.stored)
    with pytest.warns(UserWarning) as caught:
        ours = fp8_fx.quantize_(copy.deepcopy(model), None, [torch.randn(4, 8)])
    first, second = (str(each.message) for each in caught)
    assert first.endswith("already, and stay as they are: 'stored'.")
    assert second.endswith("no batch reached, and get plain scales: 'spare'.")
    assert caught[0].filename == __file__
    assert_same_state(ours.spare, quantized(model.spare))


@pytest.mark.parametrize(
    "batches, error, message",
    [
        ([], ValueError, "no batches"),
        (torch.ones(4, 8), TypeError, r"pass \[batch\]"),
        ([torch.ones(4, 8), "text"], TypeError, "Batch 2 is a str"),
        ([torch.ones(4, 8), torch.ones(4, 9)], RuntimeError, "shapes"),
        ([torch.full((4, 8), torch.inf)], ValueError, "'0' an input that is not finite"),
    ],
)
@pytest.mark.parametrize("method", [None, "gptq"])
def test_an_error_leaves_the_model_as_it_was(batches, error, message, method):
    model = mlp(8, 8, 8)
    before = pickle.dumps(model)
    with pytest.raises(error, match=message):
        fp8_fx.quantize_(model, {"1": "tensorwise"}, batches, method=method)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("method", [None, "gptq"])
def test_it_frees_the_originals_and_works_in_inference_mode(method):
    model, x = mlp(8, 8, 8).bfloat16(), torch.randn(4, 8).bfloat16()
    original = weakref.ref(model[0].weight.untyped_storage())
    with torch.inference_mode():
        fp8_fx.quantize_(model, {"1": "tensorwise"}, [x + 0], method=method)
    assert original() is None
    model(x.requires_grad_()).sum().backward()
    assert x.grad.any() and model[0].bias.grad.dtype == torch.bfloat16
