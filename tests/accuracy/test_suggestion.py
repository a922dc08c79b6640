import json

import pytest
import torch
from torch import nn

import fp8_fx
from tests.helpers import Layer, mlp
from tests.models import tiny


def weighted(forward):
    """Four equally noisy layers, which count for 1, 100, 10 and nothing in the output."""

    def mix(m, x):
        a, b, c, _ = (layer(x) for layer in m.parts)
        return forward(a + 100 * b + 10 * c)

    return Layer(mix, parts=nn.ModuleList(nn.Linear(32, 32) for _ in range(4)))


@pytest.mark.parametrize(
    "wrap", [lambda y: y, lambda y: (y.sum(), y.argmax(), y), lambda y: {"logits": y / 100}]
)
def test_layers_are_ranked_by_their_effect_on_the_output(wrap):
    model, batches = weighted(wrap), [torch.randn(16, 32), (torch.randn(16, 32),)]
    with pytest.warns(UserWarning, match=r"cannot rank .*: 'parts\.3'\.$"):
        none, two, all_used = (fp8_fx.suggest_recipe(model, iter(batches), n) for n in (0, 2, 9))
    assert json.dumps(two) == '{"*": "rowwise", "parts.1": null, "parts.2": null}'
    assert none == {"*": "rowwise"} and list(all_used) == [*two, "parts.0"]


def test_a_shift_of_all_logits_costs_nothing():
    def forward(m, x):
        return {"logits": m.classes(x) + 100 * m.shift(x)}

    model = Layer(forward, shift=nn.Linear(32, 1), classes=nn.Linear(32, 8))
    assert list(fp8_fx.suggest_recipe(model, [torch.randn(16, 32)], 1)) == ["*", "classes"]


def test_it_builds_on_the_configured_recipe():
    base = {"*": "weight_only", "parts.[13]": None}
    model = fp8_fx.configure(weighted(lambda y: y), base)
    assert fp8_fx.suggest_recipe(model, [torch.randn(16, 32)], keep=1) == base | {"parts.2": None}


def test_it_repeats_and_leaves_nothing_behind(capsys):
    model, batches = tiny.gpt2().train(), [{"input_ids": tiny.tokens()}]
    random = torch.get_rng_state()
    with torch.inference_mode():
        recipe = fp8_fx.suggest_recipe(model, [{"input_ids": batches[0]["input_ids"] + 0}], 8)
    assert torch.equal(torch.get_rng_state(), random) and model.training
    assert all(each.grad is None and each.requires_grad for each in model.parameters())
    assert "Ranking layers" in capsys.readouterr().err
    torch.manual_seed(1)
    again = fp8_fx.suggest_recipe(model.requires_grad_(False), batches, 8)
    assert list(again) == list(recipe) and len(recipe) == 9


def test_layers_that_share_a_weight_are_kept_together():
    model = mlp(8, 8, 8)
    model[1].weight = model[0].weight
    assert list(fp8_fx.suggest_recipe(model, [torch.randn(4, 8)], 1)) == ["*", "0", "1"]


def test_refusals():
    x = torch.randn(4, 8)
    for model, batches, keep, message in [
        (mlp(8, 8), [x], -1, "number of layers"),
        (mlp(8, 8), [], 1, "no batches"),
        (mlp(8, 8), [x * torch.nan], 1, "'0' on the output is not finite"),
        (fp8_fx.quantize_(mlp(8, 8)), [x], 1, "No layer"),
        (Layer(lambda m, x: m.net(x).argmax(), net=mlp(8, 8)), [x], 1, "No layer"),
    ]:
        with pytest.raises(ValueError, match=message):
            fp8_fx.suggest_recipe(model, batches, keep)


def mean_bits(model):
    weights = [each.weight for each in model.modules() if isinstance(each, nn.Linear)]
    size = sum(getattr(each, "quantized", each).nbytes for each in weights)
    return 8 * size / sum(each.numel() for each in weights)


def separate(*gains, width=64):
    """Layers with inputs of their own, which count for `gains` in the output."""

    def mix(m, x):
        return sum(gain * layer(x + 0) for gain, layer in zip(gains, m.parts, strict=True))

    return Layer(mix, parts=nn.ModuleList(nn.Linear(width, 32) for _ in gains))


@pytest.mark.parametrize(
    "bits, expected",
    [
        (5, ["nvfp4", "nvfp4", "nvfp4"]),
        (6.5, ["nvfp4", "rowwise", "nvfp4"]),
        (7.5, ["nvfp4", "rowwise", "rowwise"]),
        (15.5, ["nvfp4", None, "rowwise"]),
        (32, [None, None, None]),
    ],
)
def test_a_budget_goes_to_the_layers_that_matter(bits, expected):
    model = separate(1, 1000, 10)
    recipe = fp8_fx.suggest_recipe(model, [torch.randn(64, 64)], bits=bits)
    assert [recipe[f"parts.{i}"] for i in range(3)] == expected
    assert mean_bits(fp8_fx.quantize_(model, json.loads(json.dumps(recipe)))) <= bits


def test_a_budget_gives_siblings_one_scheme_and_follows_the_configured_recipe():
    model = fp8_fx.configure(tiny.llama(), {"*": "int8", "*.o_proj": None})
    recipe = fp8_fx.suggest_recipe(model, [tiny.tokens()], bits=6.5)
    fp8_fx.quantize_(model, recipe)
    found = []
    for block in model.model.layers:
        attention, feed = block.self_attn, block.mlp
        assert type(attention.o_proj.weight) is nn.Parameter
        del attention.o_proj
        for group in (list(attention.children()), [feed.gate_proj, feed.up_proj]):
            (scheme,) = {each.weight.setting.scheme for each in group}
            found.append(scheme)
    assert set(found) == {"nvfp4", "rowwise"} and 6 < mean_bits(model.model) <= 6.5
    assert type(model.lm_head.weight) is nn.Parameter


def test_a_budget_gives_no_layer_a_scheme_that_cannot_hold_it():
    model, batches = separate(1, 100, width=40), [torch.randn(16, 40)]
    assert set(fp8_fx.suggest_recipe(model, batches, bits=9).values()) == {"rowwise"}
    with pytest.raises(ValueError, match=r"at least 8\.8\d? bits"):
        fp8_fx.suggest_recipe(model, batches, bits=6)


@pytest.mark.parametrize("options", [{"bits": 0}, {"bits": "6"}, {"bits": 6, "keep": 1}])
def test_a_budget_must_be_one_number(options):
    with pytest.raises(ValueError, match="bits"):
        fp8_fx.suggest_recipe(mlp(16, 16), [torch.randn(4, 16)], **options)


@pytest.mark.parametrize("options", [{"keep": 2}, {"bits": 6}])
def test_weights_made_under_inference_mode(options):
    model, batches = tiny.llama(), [tiny.tokens()]
    with torch.inference_mode():
        frozen = tiny.llama()
        frozen.load_state_dict(model.state_dict())
    assert frozen.lm_head.weight.is_inference()
    expected = fp8_fx.suggest_recipe(model, batches, **options)
    assert fp8_fx.suggest_recipe(frozen, batches, **options) == expected
