import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import fp8_fx
from fp8_fx.accuracy import fitting, gptq
from fp8_fx.formats.int8 import PLAIN_INT8
from fp8_fx.formats.schemes import SCHEMES
from tests.accuracy.helpers import assert_same_state, correlated, quantized, weight_error
from tests.helpers import Layer, mlp
from tests.models import tiny


def record_hessians(monkeypatch):
    found = []

    def recording(hessian, *args):
        found.append(hessian)
        return gptq.factorize(hessian, *args)

    monkeypatch.setattr(fitting, "factorize", recording)
    return found


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_cuts_the_error_on_new_inputs_and_adds_no_bias(scheme):
    model, (x, unseen) = nn.Linear(160, 144, False), correlated(1024, 160).chunk(2)
    ours = quantized(model, {"*": scheme}, iter(x.split(200)), "gptq")
    plain = quantized(model, {"*": scheme})
    errors = [weight_error(each.weight, model.weight, unseen) for each in (ours, plain)]
    assert errors[0] < 0.25 * errors[1]
    assert ours.bias is None
    assert (ours.weight.input_scale is not None) == ours.weight.setting.has_tensor_scale


def test_it_gives_the_codes_of_the_usual_formulation():
    values, x = torch.randn(8, 150), correlated(300, 150)
    plain, hessian = PLAIN_INT8.quantize(values), x.T @ x
    factor = gptq.factorize(hessian, len(x), PLAIN_INT8)
    ours = PLAIN_INT8.quantize(values)
    gptq.feed_back_errors(values, ours, plain, factor)

    diagonal, scale = hessian.diagonal(), plain.scale[:, 0]
    order = diagonal.argsort(descending=True)
    damped = hessian.double() + torch.diag(diagonal * 150 / 300 + 0.2 * diagonal.median())
    upper = torch.linalg.cholesky(damped[order][:, order].inverse(), upper=True)
    rest, codes = values.double()[:, order], torch.empty(8, 150)
    for k in range(150):
        codes[:, order[k]] = code = (rest[:, k] / scale).round().clamp(-127, 127)
        rest -= ((rest[:, k] - code * scale) / upper[k, k]).outer(upper[k])
    assert torch.equal(ours.codes.float(), codes) and not torch.equal(ours.codes, plain.codes)
    torch.testing.assert_close(factor.costs[order], upper.diagonal().float() ** -2)


def test_nvfp4_scales_follow_the_values_that_feedback_has_moved(monkeypatch):
    model, (x, unseen) = nn.Linear(256, 128, False), correlated(4096, 256).chunk(2)
    nn.init.normal_(model.weight)

    def error():
        ours = quantized(model, {"*": "nvfp4_weight_only"}, [x], "gptq")
        return weight_error(ours.weight, model.weight, unseen)

    following = error()
    monkeypatch.setattr(gptq, "_rescales", lambda format: False)
    assert following < error()


def test_a_huge_input_or_many_dead_ones_do_not_set_the_damping():
    strengths = torch.tensor([0, 0, 0, 0, 1, 1, 1e6])
    factor = gptq.factorize(strengths.diag(), 2**40, PLAIN_INT8)
    torch.testing.assert_close(factor.costs, strengths + 0.2)


@pytest.mark.parametrize("make", [lambda: nn.Linear(64, 48), lambda: Conv1D(48, 64)])
@torch.no_grad()
def test_a_bias_that_exists_takes_back_the_mean_error(make):
    model, x = make(), correlated(256, 64) + 3 * torch.randn(64)
    ours = quantized(model, {"*": "nvfp4_weight_only"}, [x], "gptq")
    error = ours(x) - model(x)
    assert error.mean(0).abs().max() < 1e-4 < error.std(0).min()
    assert error.norm() < 0.5 * (quantized(model, {"*": "nvfp4_weight_only"})(x) - model(x)).norm()


def test_siblings_share_a_hessian_until_their_input_is_written(monkeypatch):
    def forward(m, x):
        return m.q(x) + m.k(x.view(-1, 300)) + m.late(x.relu_())

    model = Layer(forward, **{name: nn.Linear(300, 4, False) for name in ("q", "k", "late")})
    x, found = torch.randn(50, 300), record_hessians(monkeypatch)
    quantized(model, None, x.split(20), "gptq")
    q, k, late = found
    assert q is k
    for hessian, rows in ((q, x), (late, x.relu())):
        torch.testing.assert_close(hessian, rows.T @ rows / rows.abs().max() ** 2)


def test_a_block_that_runs_twice_and_out_of_order_counts_every_token(monkeypatch):
    model = Layer(lambda m, x: m.net[1](m.net[0](m.net[1](x))), net=mlp(8, 8, 8))
    model.net[0].bias = model.net[1].bias = None
    x, found = torch.randn(30, 8), record_hessians(monkeypatch)
    quantized(model, None, x.split(10), "gptq")
    with torch.no_grad():
        inputs = model.net[1](x), torch.cat([x, model.net[0](model.net[1](x))])
    for hessian, rows in zip(found, inputs, strict=True):
        torch.testing.assert_close(hessian, rows.T @ rows / rows.abs().max() ** 2)


@pytest.mark.parametrize("scheme", ["rowwise", "nvfp4_weight_only"])
def test_a_layer_whose_error_would_grow_keeps_plain_rounding(scheme, monkeypatch):
    def spoiled(values, fitted, *_):
        fitted.codes.copy_(fitted.with_codes(torch.ones_like(values)).codes)

    monkeypatch.setattr(fitting, "feed_back_errors", spoiled)
    model = nn.Sequential(nn.Linear(32, 8, False))
    with pytest.warns(UserWarning, match=r"GPTQ's error was larger: '0'\.$"):
        ours = quantized(model, {"*": scheme}, [torch.randn(64, 32)], "gptq")
    assert_same_state(ours, quantized(model, {"*": scheme}))


def test_a_layer_that_the_second_run_misses_is_named():
    turns = iter("ab")
    parts = {name: nn.Linear(8, 8, False) for name in "ab"}
    model = Layer(lambda m, x: getattr(m, next(turns))(x), **parts)
    with pytest.warns(UserWarning) as caught:
        ours = quantized(model, None, [torch.randn(16, 8)], "gptq")
    assert str(caught[-1].message).endswith("went another way: 'a'.")
    assert_same_state(ours, quantized(model))


@pytest.mark.filterwarnings("ignore:fp8_fx keeps plain rounding")
@pytest.mark.parametrize("scheme", ["rowwise", "nvfp4", "int8", "mxfp4"])
@pytest.mark.parametrize("size, tokens", [(0, 8), (1e-25, 8), (1e25, 8), (1, 1)])
def test_extreme_inputs_and_zero_weights_do_no_harm(scheme, size, tokens):
    model, x = nn.Linear(64, 8, False), torch.randn(tokens, 64)
    model.weight.data[0] = model.weight.data[:, :32] = x[:, 40] = 0
    ours = quantized(model, {"*": scheme}, [x * size], "gptq").weight
    plain = quantized(model, {"*": scheme}).weight
    assert not ours.dequantize()[0].any()
    assert weight_error(ours, model.weight, x) <= weight_error(plain, model.weight, x)


def test_a_broken_weight_stays_visible_and_within_its_row():
    model, x = nn.Linear(16, 4, False), torch.randn(32, 16)
    model.weight.data[1, 3] = torch.nan
    output = F.linear(x, quantized(model, None, [x], "gptq").weight)
    assert output.isnan().any(0).tolist() == [False, True, False, False]


@torch.no_grad()
def test_a_language_model_improves_and_keeps_its_tensors():
    model, tokens = tiny.llama(), torch.randint(1, 100, (8, 32))
    recipe = {"*": "nvfp4_weight_only"}
    ours, plain = quantized(model, recipe, tokens.split(2), "gptq"), quantized(model, recipe)
    assert ours.state_dict().keys() == model.state_dict().keys()
    errors = [(each(tokens).logits - model(tokens).logits).norm() for each in (ours, plain)]
    assert errors[0] < 0.8 * errors[1]
    assert_same_state(ours, quantized(model, recipe, tokens.split(2), "gptq"))


def test_refusals():
    with pytest.raises(ValueError, match="Pass calibration"):
        fp8_fx.quantize_(mlp(8, 8), method="gptq")
    with pytest.raises(ValueError, match="not 'awq'"):
        fp8_fx.quantize_(mlp(8, 8), calibration=[torch.ones(1, 8)], method="awq")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@torch.no_grad()
def test_the_work_is_done_on_the_gpu_and_the_model_stays_where_it_is(device, monkeypatch):
    model, x = nn.Linear(64, 48, False, device), correlated(256, 64).to(device)
    found = record_hessians(monkeypatch)
    ours, plain = quantized(model, None, [x], "gptq").weight, quantized(model).weight
    assert found[0].is_cuda and ours.device == model.weight.device
    assert weight_error(ours, model.weight, x) < 0.25 * weight_error(plain, model.weight, x)


@pytest.mark.parametrize("scheme", ["int8", "rowwise"])
def test_huge_constant_inputs_do_not_ruin_the_other_weights(scheme):
    layer, x, later = nn.Linear(256, 64, bias=False), torch.randn(512, 256), torch.randn(64, 256)
    x[:, :2], x[:, 8:40] = 30_000, 0
    plain = fp8_fx.quantize_(copy.deepcopy(layer), scheme)
    fitted = fp8_fx.quantize_(copy.deepcopy(layer), scheme, [x], method="gptq")
    errors = [(model(later) - layer(later)).norm() for model in (plain, fitted)]
    assert errors[1] < 3 * errors[0]
    on_its_own = [
        (x @ (model.weight.dequantize() - layer.weight).T).norm() for model in (plain, fitted)
    ]
    assert on_its_own[1] < on_its_own[0]
