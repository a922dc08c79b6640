"""einsum, a weight on the left, and a weight behind a cast."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_fx
from tests.helpers import Layer, assert_matches, compiled, fp8_linear, schemes

E = torch.einsum
# The shapes of the input and the weight, the product, and the same through `fp8_linear` as `f`.
SPELLINGS = {
    "plain": ((3, 32), (16, 32), lambda x, w: E("ti,oi->to", x, w), lambda f, x, w: f(x, w)),
    "implicit": ((3, 32), (32, 16), lambda x, w: E("ai, ib", [x, w]), lambda f, x, w: f(x, w.T)),
    "weight first": (
        (2, 3, 32), (16, 32), lambda x, w: E("oi,...i->o...", w, x),
        lambda f, x, w: f(x, w).permute(2, 0, 1),
    ),
    "heads": (
        (2, 3, 32), (4, 8, 32), lambda x, w: E("btk,hdk->bthd", x, w),
        lambda f, x, w: f(x, w.flatten(0, 1)).unflatten(-1, (4, 8)),
    ),
    "heads of a view": (
        (2, 3, 32), (32, 32), lambda x, w: E("btk,hdk->bhtd", x, w.view(4, 8, 32)),
        lambda f, x, w: f(x, w).unflatten(-1, (4, 8)).transpose(1, 2),
    ),
    "heads last": (
        (2, 3, 32), (32, 4, 8), lambda x, w: E("btk,khd->bthd", x, w),
        lambda f, x, w: f(x, w.flatten(1).T).unflatten(-1, (4, 8)),
    ),
    "joining heads": (
        (2, 4, 3, 8), (4, 8, 16), lambda x, w: E("bhtd,hdk->btk", x, w),
        lambda f, x, w: f(x.transpose(1, 2).flatten(2), w.flatten(0, 1).T),
    ),
    "batch of experts": (
        (4, 3, 32), (4, 16, 32), lambda x, w: E("etk,enk->etn", x, w),
        lambda f, x, w: torch.stack([f(x[e], w[e]) for e in range(4)]),
    ),
    "left": (
        (32, 3), (16, 32), lambda x, w: (w @ x).view(-1), lambda f, x, w: f(x.T, w).T.flatten(),
    ),
    "left of a batch": ((2, 32, 3), (16, 32), lambda x, w: w @ x, lambda f, x, w: f(x.mT, w).mT),
    "left of a vector": ((32,), (16, 32), lambda x, w: w @ x, lambda f, x, w: f(x, w)),
    "cast": (
        (3, 32), (16, 32), lambda x, w: F.linear(x.half(), w.to(torch.half)),
        lambda f, x, w: f(x.half(), w),
    ),
    "views around a cast": (
        (3, 32), (16, 32), lambda x, w: x.half() @ w[8:].type_as(x.half()).T,
        lambda f, x, w: f(x.half(), w[8:]),
    ),
    "einsum of a cast": (
        (3, 32), (16, 32), lambda x, w: E("ti,oi->to", x.half(), w.half()),
        lambda f, x, w: f(x.half(), w),
    ),
}  # fmt: skip


def build(name):
    x_shape, shape, product, reference = SPELLINGS[name]
    model = Layer(lambda m, x: product(x, m.weight), weight=torch.randn(shape))
    return model, torch.randn(x_shape), reference


def assert_close(got, expected):
    assert_matches(got, expected, size=expected.abs().max())


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.quick_cases("False.*")
def test_each_is_quantized_keeps_its_strides_and_has_a_gradient(name, dynamic):
    model, x, reference = build(name)
    fast = compiled(model, strict=True, dynamic=dynamic)
    y, exact = fast(x), model(x)
    assert_close(y, reference(fp8_linear, x, model.weight))
    assert y.stride() == exact.stride()
    gradients = (torch.autograd.grad(each.sum(), model.weight) for each in (y, exact))
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        model.weight.mul_(-2)
        assert_close(fast(x), reference(fp8_linear, x, model.weight))


@pytest.mark.parametrize("name", SPELLINGS)
@torch.no_grad()
def test_a_layer_that_the_recipe_spares_keeps_its_meaning(name):
    model, x, _ = build(name)
    torch.testing.assert_close(compiled(model, runs_fp8=False, recipe={"*": None})(x), model(x))


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "weight first",
        "heads of a view",
        "left",
        "left of a batch",
        "left of a vector",
        "cast",
    ],
)
@torch.no_grad()
def test_converted_weights(name):
    _, x, reference = build(name)
    _, shape, product, _ = SPELLINGS[name]
    model = Layer(lambda m, x: product(x, m.fc.weight), fc=nn.Linear(*shape[::-1]))
    expected = reference(fp8_linear, x, model.fc.weight)
    assert_close(fp8_fx.quantize_(model)(x), expected)
    assert fp8_fx.report(model).layers["fc"].kernel
    fast = compiled(model, strict=True)
    assert_close(fast(x), expected)
    assert schemes(fast) == {"fc": "rowwise"}


@pytest.mark.inductor
@torch.no_grad()
def test_gpt_fasts_experts():
    def forward(m, x, chosen):
        hidden = F.silu(E("ti,taoi -> tao", x, m.w1[chosen]))
        return hidden, E("tao, taio -> tai", hidden, m.w2[chosen])

    model = Layer(forward, w1=torch.randn(4, 16, 32), w2=torch.randn(4, 32, 16))
    fast = compiled(model, strict=True, dynamic=True)
    for tokens in (3, 5):
        x, chosen = torch.randn(tokens, 32), torch.randint(0, 4, (tokens, 2))
        hidden, y = fast(x, chosen)
        for token, choice in torch.cartesian_prod(torch.arange(tokens), torch.arange(2)):
            expert, own = chosen[token, choice], hidden[token, choice]
            assert_close(own, F.silu(fp8_linear(x[token], model.w1[expert])))
            assert_close(y[token, choice], fp8_linear(own, model.w2[expert]))


def cast_then_written(x, w):
    copy = w.half()
    copy.mul_(2)
    return F.linear(x.half(), copy)


NEAR_MISSES = {
    "nothing summed": lambda x, w: E("ti,oi->toi", x, w),
    "outputs summed too": lambda x, w: E("ti,oi->t", x, w),
    "tokens summed too": lambda x, w: E("ti,oi->o", x, w),
    "a diagonal": lambda x, w: E("ti,ii->t", x, w),
    "a stretched size": lambda x, w: E("ti,oi->to", x[:, :1], w),
    "a shared letter": lambda x, w: E("thk,hdk->thd", x.view(-1, 4, 8), w.view(4, 32, 8)),
    "three operands": lambda x, w: E("ti,oi,to->t", x, w, x),
    "a copy": lambda x, w: E("tab,oba->to", x.view(-1, 4, 8), w.view(32, 4, 8).mT.contiguous()),
    "a cast to integers": lambda x, w: F.linear(x, w.int().float()),
    "a cast to eight bits": lambda x, w: F.linear(x, w.to(torch.float8_e5m2).float()),
    "a cast that is written": cast_then_written,
    "no activation": lambda x, w: x + w @ torch.ones(32),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
@torch.no_grad()
def test_a_near_miss_keeps_its_meaning_and_has_a_reason(name):
    model = Layer(lambda m, x: NEAR_MISSES[name](x, m.weight), weight=torch.randn(32, 32))
    fast, x = compiled(model, runs_fp8=False), torch.randn(3, 32)
    assert torch.equal(fast(x), model(x))
    layer = fp8_fx.report(fast).layers[""]
    assert layer.scheme is None and layer.reason


def test_a_buffer_on_the_left_stays_exact():
    model, x = Layer(lambda m, x: m.filters @ x), torch.randn(32, 3)
    model.register_buffer("filters", torch.randn(8, 32))
    assert torch.equal(compiled(model, runs_fp8=False)(x), model(x))
