"""A norm before linears runs inside their quantizer."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_fx
from tests.helpers import DEVICE, Layer, assert_matches, compiled, fp8_calls, simulate
from tests.models import tiny


def formula(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.01)).to(x.dtype)


def modulated(m, x):
    shift, scale = x[:, 0].sin().repeat(1, 2).roll(3, 1).chunk(2, 1)
    return F.layer_norm(x, (32,)) * (1 + scale[:, None]) + shift[:, None]


NORMS = {
    "rms": ("rms", lambda m, x: F.rms_norm(x, (32,), m.gain, 0.01)),
    "bare": ("rms", lambda m, x: F.rms_norm(x, (32,))),
    "llama": ("rms", lambda m, x: m.gain * formula(x)),
    "gemma": ("rms", lambda m, x: (formula(x) * (1.0 + m.gain.float())).type_as(x)),
    "layer": ("layer", lambda m, x: F.layer_norm(x, (32,), m.gain, m.shift)),
    "flattened": ("layer", lambda m, x: F.layer_norm(x, (32,), m.gain, m.shift).view(-1, 32)),
    "adaptive": ("layer", modulated),
}


def build(forward):
    vectors = {"gain": torch.randn(32), "shift": torch.randn(32)}
    linears = {name: nn.Linear(32, 16) for name in "abcd"}
    x = torch.randn(2, 3, 32, device=DEVICE) + 1
    return Layer(forward, **vectors, **linears, square=torch.randn(32, 32)).to(DEVICE), x


@pytest.mark.parametrize("kernel", ["auto", "fused"])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.inductor] * (x == "adaptive")) for x in NORMS]
)
@torch.no_grad()
def test_each_norm_is_fused_into_all_its_readers(name, kernel):
    kind, norm = NORMS[name]
    model, x = build(lambda m, x: (m.a(h := norm(m, x)), m.b(h), m.c(h), m.d(h)))
    fast = compiled(model, kernel=kernel, fullgraph=True)
    for got, expected in zip(fast(x), simulate(model, x), strict=True):
        assert_matches(got, expected)
    assert [call.kwargs["norm"] for call in fp8_calls(fast)] == [kind] * 2
    code = fp8_fx.report(fast).graphs[0].after.code
    assert "_norm(" not in code and "rsqrt(" not in code


def overwritten(m, x):
    h = F.rms_norm(x := x.clone(), (32,))
    x.neg_()
    return m.a(h)


STAYS = {
    "also-used-elsewhere": (lambda m, x: m.a(h := F.rms_norm(x, (32,))) + h[..., :16], {}),
    "inner-value-used": (lambda m, x: m.a((h := formula(x)) * m.gain) + h[..., :16], {}),
    "input-overwritten": (overwritten, {}),
    "two-dimensions": (lambda m, x: m.a(F.layer_norm(x, (3, 32))), {}),
    "a-scale-for-each-token": (lambda m, x: m.a(F.layer_norm(x, (32,)) * x), {}),
    "its-own-scale": (lambda m, x: m.a((n := F.layer_norm(x[:, :1], (32,))) * n), {}),
    "its-own-shift": (lambda m, x: m.a((n := F.rms_norm(x[0, 0], (32,), m.gain)) + n), {}),
    "also-the-bias": (lambda m, x: F.linear(n := formula(x[0, 0]), m.square, n), {}),
    "two-weights": (lambda m, x: m.a(F.rms_norm(x, (32,), m.gain) * m.shift), {}),
    "narrower-than-a-token": (lambda m, x: m.a(F.rms_norm(x.view(-1, 8), (8,)).view(-1, 32)), {}),
    "no-quantizer": (lambda m, x: m.a(F.rms_norm(x, (32,))), {"recipe": {"*": "weight_only"}}),
    "dynamic-scale": (lambda m, x: m.a(F.rms_norm(x, (32,))), {"recipe": {"*": "tensorwise"}}),
    "switched-off": (lambda m, x: m.a(F.rms_norm(x, (32,))), {"fusions": {"prenorm": False}}),
}


@pytest.mark.parametrize("name", STAYS)
@torch.no_grad()
def test_other_norms_stay(name):
    forward, options = STAYS[name]
    model, x = build(forward)
    fast, scheme = compiled(model, **options), options.get("recipe", {"*": "rowwise"})["*"]
    assert_matches(fast(x), simulate(model, x, scheme=scheme))
    assert not any("norm" in call.kwargs for call in fp8_calls(fast))


@pytest.mark.parametrize("inner_first", [False, True])
@torch.no_grad()
def test_a_call_takes_only_one_of_two_chained_norms(inner_first):
    def forward(m, x):
        h = F.layer_norm(x, (32,), m.gain, m.shift)
        if inner_first:
            return m.b(h), m.a(F.layer_norm(h, (32,), m.shift, m.gain))
        return m.a(F.layer_norm(h, (32,), m.shift, m.gain)), m.b(h)

    model, x = build(forward)
    fast = compiled(model)
    for got, expected in zip(fast(x), simulate(model, x), strict=True):
        assert_matches(got, expected)
    layers = fp8_fx.report(fast).layers
    assert [layers[name].fused.count("layer_prenorm") for name in "ab"] == [1, 0]


@torch.no_grad()
def test_a_norm_over_a_symbolic_width_is_fused():
    model, x = build(lambda m, x: m.a(F.layer_norm(x, x.shape[-1:])))
    fast = compiled(model, dynamic=True)
    assert_matches(fast(x), simulate(model, x))
    assert [call.kwargs["norm"] for call in fp8_calls(fast)] == ["layer"]


def test_a_norm_stays_before_a_call_whose_residual_needs_a_gradient():
    model, x = build(lambda m, x, r: m.a(F.rms_norm(x, (32,))).view(6, 16) + r)
    residual = torch.randn(6, 16, device=DEVICE, requires_grad=True)
    y = (fast := compiled(model.requires_grad_(False)))(x, residual)
    assert_matches(y, simulate(model, x, residual))
    assert torch.autograd.grad(y.sum(), residual)[0].eq(1).all()
    assert "residual" in fp8_calls(fast)[0].kwargs


def test_a_norm_that_needs_a_gradient_stays():
    model, x = build(lambda m, x: m.a(F.rms_norm(x, (32,), m.gain)))
    compiled(model)(x).sum().backward()
    assert model.gain.grad.any()


@torch.no_grad()
def test_a_llama_layer_launches_no_norm():
    model, x = tiny.llama(), tiny.tokens()
    fast = compiled(model)
    assert_matches(fast(x).logits, simulate(model, x, spared=tiny.heads(model)).logits)
    assert fp8_fx.report(fast).graphs[0].after.code.count("rsqrt(") == 1  # the one before the head
