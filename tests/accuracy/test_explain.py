import copy
import math
import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fp8_fx
from fp8_fx.formats.schemes import SCHEMES
from tests.helpers import Layer, compiled, dynamo_graphs, fp8_linear, mlp, schemes, simulate
from tests.models import tiny


def snr(exact, approximate):
    return 20 * math.log10(exact.norm() / (approximate - exact).norm())


@torch.no_grad()
def test_each_layer_is_measured_on_its_exact_input():
    model, x = mlp(32, 48, 32, 16), torch.randn(5, 32)
    report = fp8_fx.explain(model, {"1": "weight_only", "2": None})(x)
    first, second, _ = model
    hidden = first(x)
    expected = [
        snr(hidden, fp8_linear(x, first.weight, first.bias)),
        snr(second(hidden), fp8_linear(hidden, second.weight, second.bias, "weight_only")),
    ]
    assert [report.layers[name].snr for name in "01"] == pytest.approx(expected, abs=0.01)
    assert report.layers["2"].snr is None
    ours = compiled(model, recipe={"1": "weight_only", "2": None})(x)
    assert report.output_error == (pytest.approx(snr(model(x), ours), abs=0.01), None)
    assert "Lowest SNR: 0 (" in str(report) and "Measured error of the output" in str(report)


@pytest.mark.parametrize("scheme", SCHEMES)
@torch.no_grad()
def test_every_scheme_measures_what_it_runs(scheme):
    model, x = mlp(160, 32), torch.randn(5, 160)
    report = fp8_fx.explain(model, {"*": scheme})(x)
    expected = snr(model(x), fp8_fx.quantize_(copy.deepcopy(model), {"*": scheme})(x))
    assert [report.layers["0"].snr, report.output_error.snr] == pytest.approx([expected] * 2)


@torch.no_grad()
def test_logits_give_a_kl_without_padding_and_the_cache_is_not_filled():
    model, tokens = tiny.gpt2(), tiny.tokens()
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    cache = transformers.DynamicCache(config=model.config)
    report = fp8_fx.explain(model)(tokens, cache, attention_mask=mask)
    assert cache.get_seq_length() == 0
    outputs = [
        model(tokens, attention_mask=mask),
        simulate(model, tokens, attention_mask=mask, spared=tiny.heads(model)),
    ]
    exact, ours = (each.logits[mask == 1].double().log_softmax(-1) for each in outputs)
    expected = F.kl_div(ours, exact, reduction="batchmean", log_target=True)
    assert report.output_error.kl == pytest.approx(float(expected), rel=0.01)
    assert sum(layer.snr is not None for layer in report.layers.values()) == 8


def test_attention_and_bare_matrices_are_measured():
    def forward(m, x):
        return m.attention(m.encoder(x), x, x)[0] @ m.matrix

    model = Layer(
        forward,
        encoder=nn.TransformerEncoderLayer(32, 4, 48, batch_first=True),
        attention=nn.MultiheadAttention(32, 4),
        matrix=torch.randn(32, 32),
    )
    layers = fp8_fx.explain(model)(torch.randn(2, 5, 32)).layers
    assert len(layers) == 7 and all(25 < layer.snr < 40 for layer in layers.values())


def test_the_model_is_untouched():
    def forward(m, x):
        m.calls.append(1)
        return m.net(x.mul_(2)) + torch.rand(())

    net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    model, x = Layer(forward, net=net, calls=[], lock=threading.Lock()), torch.randn(4, 8)
    state, inputs, random = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    attributes = [set(vars(module)) for module in model.modules()]
    report = fp8_fx.explain(model, {"net.0": "weight_only"})(x)
    assert report.output_error.snr > 25
    torch.testing.assert_close([model.state_dict(), x], [state, inputs], rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random) and not model.calls
    assert all(module.training for module in model.modules())
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert schemes(model) == {"net.0": None} and not fp8_fx.report(model).graphs


def broken(m, x):
    x = m.first(x)
    torch._dynamo.graph_break()
    return m.second(x)


@torch.no_grad()
def test_compiled_code_is_untouched():
    model, x = Layer(broken, first=nn.Linear(8, 8), second=nn.Linear(8, 8)), torch.randn(3, 8)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        fast = compiled(model, recipe={"second": None})
        output, text = fast(x), str(fp8_fx.report(fast))
        for target, size in ((model, 4), (fast, 5), (model, 6)):
            report = fp8_fx.explain(target)(torch.randn(size, 8))
            assert len(report.graphs) == 2 and len(report.graph_breaks) == 1
            assert report.layers["second"].snr < 45
        graphs = dynamo_graphs()
        assert torch.equal(fast(x), output) and dynamo_graphs() == graphs
        assert str(fp8_fx.report(fast)) == text
        fast(torch.randn(7, 8))  # Its one recompile is still to be had.
        assert dynamo_graphs() == graphs + 2


def test_parts_that_are_compiled_already_are_seen_through():
    model, x = mlp(8, 8, 8, 8), torch.randn(3, 8)
    expected = fp8_fx.explain(model)(x).to_dict()
    model[0].compile(backend="fp8_fx")
    model[1] = compiled(model[1])
    model[2].forward = compiled(model[2].forward)
    found = fp8_fx.explain(model)(x).to_dict()
    assert [found[key] for key in ("layers", "output_error")] == [
        expected[key] for key in ("layers", "output_error")
    ]


def test_a_quantized_model_has_nothing_to_compare_with():
    with pytest.warns(UserWarning, match=r"Use fp8_fx\.compare"):
        report = fp8_fx.explain(fp8_fx.quantize_(mlp(8, 8)))(torch.randn(3, 8))
    assert (report.layers["0"].scheme, report.layers["0"].snr) == ("rowwise", None)
    assert report.output_error is None


def test_no_tokens_measure_nothing():
    report = fp8_fx.explain(mlp(8, 8))(torch.randn(0, 8))
    assert report.layers["0"].snr is report.output_error is None


def test_a_broken_input_shows_as_such():
    report = fp8_fx.explain(mlp(8, 8))(torch.full((3, 8), math.nan))
    assert math.isnan(report.layers["0"].snr) and math.isnan(report.output_error.snr)
    assert "nan dB" in str(report) and "nan dB" in report._repr_html_()


@torch.no_grad()
def test_stacked_experts_are_measured_and_ranked():
    model, tokens = tiny.mixtral(), tiny.tokens()
    model.set_experts_implementation("grouped_mm")
    names = [f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")]
    report = fp8_fx.explain(model)(tokens)
    assert all(27 < report.layers[name].snr < 31 for name in names)
    assert "4 × 192 × 64" in report._repr_html_()
    assert set(names) < set(fp8_fx.suggest_recipe(model, [tokens], keep=6))
