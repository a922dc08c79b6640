import copy
import json

import pytest
import torch
from torch import nn

import fp8_fx
from fp8_fx.formats.schemes import Setting
from fp8_fx.model.catalog import Catalog
from fp8_fx.model.recipe import Recipe
from tests.helpers import Layer, assert_matches, compiled, simulate

RECIPE = {
    "*": "weight_only",
    "*.mlp.*": {"scale_ub": 1200},
    r"re:.*\.(q|up)_proj": {"scheme": "rowwise", "fast_accum": False},
    "layers.1": None,
    "layers.1.mlp.up_proj": "rowwise",
}


@pytest.mark.parametrize(
    "name, key, setting",
    [
        ("layers.0.attn.k_proj", "*", Setting("weight_only")),
        ("layers.0.attn.q_proj", r"re:.*\.(q|up)_proj", Setting(fast_accum=False)),
        ("layers.0.attn.q_proj.base_layer", r"re:.*\.(q|up)_proj", Setting(fast_accum=False)),
        ("layers.0.attn.q_proj_2", "*", Setting("weight_only")),
        ("layers.0.mlp.up_proj", "*.mlp.*", Setting(scale_ub=1200.0)),
        ("layers.1.mlp.down_proj", "layers.1", None),
        ("layers.1.mlp.up_proj", "layers.1.mlp.up_proj", Setting()),
        ("layers.10.attn.k_proj", "*", Setting("weight_only")),
    ],
)
def test_precedence_before_and_after_json(name, key, setting):
    for entries in (RECIPE, json.loads(json.dumps(RECIPE))):
        assert Recipe(entries).rule(name) == (key, setting)


@pytest.mark.parametrize(
    "entries, message",
    [
        ({"*": "row_wise"}, "unknown scheme 'row_wise'. Nearest: 'rowwise'"),
        ({"*": "fp8"}, "Nearest: 'rowwise'"),
        ({"*": "ROWWISE"}, "Nearest: 'rowwise'"),
        ({"*": "NVFP4"}, "Nearest: 'nvfp4'"),
        ({"*": "None"}, "None .null in JSON. leaves"),
        ({"*": False}, "unknown scheme False"),
        ({"*": {"scale_up": 3}}, "unknown field 'scale_up'. Nearest: 'scale_ub'"),
        ({"*": {"scale_ub": -1}}, "positive number"),
        ({"*": {"scale_ub": "1200"}}, "positive number"),
        ({"*": {"fast_accum": "false"}}, "True or False"),
        ({"*": {"scheme": "weight_only", "scale_ub": 1}}, "leaves alone"),
        ({"re:(": None}, "no regular expression"),
        ({"fc": None}, "'fc' matches no module.*Nearest: 'net.fc'"),
        ({"re:net.f": None}, "matches no module"),
        ({"*.fc2": None}, "matches no module"),
        (["rowwise"], "A recipe is a dict"),
        ("rowise", "unknown scheme 'rowise'"),
    ],
)
def test_mistakes_are_named(entries, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp8_fx.configure(Layer(None, net=Layer(None, fc=nn.Linear(2, 2))), entries)


def selected(recipe):
    def linears(*names):
        return {name: nn.Linear(2, 2) for name in names}

    adapters = nn.ModuleDict(linears("default"))
    model = Layer(
        None,
        moe=Layer(None, **linears("gate", "experts", "router")),
        mlp=Layer(None, **linears("gate")),
        q=Layer(None, lora_A=adapters, **linears("base_layer")),
        table=nn.Embedding(2, 2),
        **linears("lm_head", "decoder"),
    )
    model.decoder.weight = model.table.weight
    catalog = Catalog({"": model}, Recipe(recipe))
    return {p.layer for p, weight in catalog.linears() if catalog.decide(weight, [p]).setting}


def test_heads_routers_and_adapters_need_a_key_of_their_own():
    ordinary = {"moe.experts", "mlp.gate", "q.base_layer"}
    assert selected({"*": "rowwise"}) == selected({"moe": "rowwise", "q": "rowwise"}) == ordinary
    recipe = dict.fromkeys(["lm_head", "dec*", "*.gate", "*.router", "*.lora_A"], "rowwise")
    assert selected(recipe) - ordinary == {
        "lm_head",
        "decoder",
        "moe.gate",
        "moe.router",
        "q.lora_A.default",
    }


def test_a_shared_weight_with_two_entries_is_left_alone():
    model = Layer(None, a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    weight = model.b.weight = model.a.weight
    catalog = Catalog({"": model}, Recipe({"b": "weight_only"}))
    decision = catalog.decide(weight, catalog.users(weight))
    assert decision.setting is None and "'a' and 'b' share a weight" in decision.reason.why


def test_a_schemes_name_is_a_recipe_wherever_one_is_taken():
    x = torch.randn(3, 64)
    expected = simulate(layer := nn.Linear(64, 8), x, scheme="int8")
    assert_matches(compiled(copy.deepcopy(layer), recipe="int8")(x), expected)
    assert_matches(compiled(fp8_fx.configure(copy.deepcopy(layer), "int8"))(x), expected)
    assert fp8_fx.explain(layer, "int8")(x).layers[""].scheme == "int8"
    assert fp8_fx.FP8FxConfig("int8").recipe == {"*": "int8"}
    assert_matches(fp8_fx.quantize_(layer, "int8")(x), expected)
