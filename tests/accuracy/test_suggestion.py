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
