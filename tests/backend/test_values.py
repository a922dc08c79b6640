"""Awkward values and shapes, through the reference and through the Triton kernels."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fp8_fx
from fp8_fx import ops
from fp8_fx.formats.format import FLOATS
from fp8_fx.formats.fp8 import ROWWISE
from fp8_fx.weights.packing import quantize_weight
from tests.helpers import DEVICE, Layer, assert_matches, compiled, fp8_linear, record_launches

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's NumPy, on inf
    pytest.mark.filterwarnings("error:fp8_fx"),
]
PATHS = [("reference", "rowwise"), ("fused", "rowwise"), ("fused", "weight_only")]


@pytest.fixture(params=PATHS, ids="-".join)
def run(request, monkeypatch):
    """Compiles a layer, checks that the chosen path ran, and returns (result, expected)."""
    kernel, scheme = request.param
    launches = record_launches(monkeypatch)

    @torch.no_grad()
    def call(layer, x, before=lambda x: x):
        model = Layer(lambda m, x: m.fc(before(x)), fc=layer).to(DEVICE)
        fast, x = compiled(model, kernel=kernel, recipe={"*": scheme}), x.to(DEVICE)
        launches.clear()
        y = fast(x)
        record = fp8_fx.report(fast).layers["fc"]
        assert (record.scheme, record.kernel) == (scheme, kernel if y.numel() else None)
        assert bool(launches) == (kernel == "fused" and y.numel() > 0)
        return y, fp8_linear(before(x), layer.weight, layer.bias, scheme)

    return call


@pytest.mark.parametrize("tokens", [1, 3, 70])
def test_zero_token_and_zero_channel_give_exactly_the_bias(run, tokens):
    layer, x = nn.Linear(32, 16), torch.randn(tokens, 32)
    layer.weight.data[5] = x[0] = 0
    y, expected = run(layer, x)
    assert_matches(y, expected)
    assert torch.equal(y[0], layer.bias) and (y[:, 5] == layer.bias[5]).all()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("tokens", [3, 70])
def test_a_bad_token_spoils_only_its_own_row(run, poison, tokens):
    layer, x = nn.Linear(32, 16), torch.randn(tokens, 32)
    clean, _ = run(layer, x)
    x[1, 7] = poison
    y, _ = run(layer, x)
    assert not y[1].isfinite().any()
    assert torch.equal(y[0], clean[0]) and torch.equal(y[2:], clean[2:])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("ends", ["huge-input", "huge-weight", "tiny-input", "tiny-both"])
def test_the_ends_of_the_range(run, dtype, ends):
    huge, tiny = torch.finfo(dtype).max, torch.finfo(dtype).smallest_normal
    x_size, weight_size = {
        "huge-input": (huge, 0.01),
        "huge-weight": (0.01, huge),
        "tiny-input": (tiny * 2**12, 1.0),
        "tiny-both": (tiny, tiny),
    }[ends]
    layer = nn.Linear(32, 16, dtype=dtype)
    layer.weight.data = (torch.rand(16, 32) * 2 - 1).mul(weight_size).to(dtype)
    x = (torch.rand(3, 32) * 2 - 1).mul(x_size).to(dtype)
    assert layer(x).isfinite().all()
    assert_matches(*run(layer, x))


def test_huge_values_that_never_meet(run):
    layer, x = nn.Linear(32, 16), torch.zeros(2, 32)
    layer.weight.data.zero_()[:, 0] = x[:, 1] = 1e30
    assert torch.equal(run(layer, x)[0][0], layer.bias)


@pytest.mark.parametrize("dtype, bias", [(torch.bfloat16, 147.0), (torch.float32, 1.0001)])
def test_the_bias_is_kept_exactly(run, dtype, bias):
    layer = nn.Linear(32, 16, dtype=dtype)
    layer.weight.data.zero_()
    layer.bias.data.fill_(bias)
    y, _ = run(layer, torch.randn(3, 32, dtype=dtype))
    assert torch.equal(y, torch.full_like(y, bias))


@pytest.mark.parametrize("kernel", ["reference", "fused"])
def test_a_bounded_scale_saturates_and_keeps_infinity_visible(kernel):
    layer = nn.Linear(32, 16, bias=False, device=DEVICE)
    layer.weight.data = torch.eye(16, 32, device=DEVICE)
    x = torch.full((2, 32), 1000.0, device=DEVICE)
    x[1, 0] = math.inf
    y = compiled(layer, kernel=kernel, recipe={"*": {"scale_ub": 448}})(x)  # a scale of one
    assert_matches(y[0], torch.full_like(y[0], 448))
    assert not y[1].isfinite().any()


@pytest.mark.parametrize(
    "K, width", [(17, 15), (1, 1), (16, 50_257 if DEVICE.type == "cuda" else 1105)]
)
def test_awkward_sizes(run, K, width):
    assert_matches(*run(nn.Linear(K, width), torch.randn(3, K)))


def test_a_whole_vocabulary_is_not_padded():
    layer, x = nn.Linear(16, 50_257), torch.randn(3, 16)
    fast = compiled(layer)
    assert_matches(fast(x), fp8_linear(x, *layer.parameters()))
    assert fp8_fx.report(fast).layers[""].bytes_after == 50_257 * (16 + 4)


@pytest.mark.parametrize("shape", [(0, 32), (32,), (2, 3, 4, 32), (2, 0, 32)], ids=str)
def test_input_shapes(run, shape):
    assert_matches(*run(nn.Linear(32, 16), torch.randn(shape)))


STRIDED = {
    "transposed": lambda x: x[:32, :5].T,
    "sliced": lambda x: x[::9, 1:65:2],
    "expanded": lambda x: x[0, :32].expand(4, 32),
    "unaligned": lambda x: x.flatten()[1:97].view(3, 32),
}


@pytest.mark.parametrize("view", STRIDED)
def test_strided_inputs(run, view):
    assert_matches(*run(nn.Linear(32, 16), torch.randn(40, 70), STRIDED[view]))


@pytest.mark.parametrize("kernel", ["reference", "fused"])
@pytest.mark.parametrize("inside", [False, True])
def test_autocast(kernel, inside):
    def forward(m, x):
        with torch.autocast(DEVICE.type, torch.bfloat16) if inside else torch.enable_grad():
            return m.fc(x)

    model, x = Layer(forward, fc=nn.Linear(32, 16)).to(DEVICE), torch.randn(3, 32, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=not inside):
        y = compiled(model, kernel=kernel)(x)
    assert_matches(y, fp8_linear(x, *model.parameters()).bfloat16())


@pytest.mark.parametrize("kernel", ["reference", "fused"])
@pytest.mark.parametrize("scale", [None, 0.25])
def test_an_e4m3_input_is_used_as_it_is(kernel, scale):
    x, weight = (
        torch.randn(3, 32, device=DEVICE).to(torch.float8_e4m3fn),
        torch.randn(16, 32, device=DEVICE),
    )
    _, codes, scales, *_ = quantize_weight(weight, ROWWISE)
    x_scale = scale and torch.tensor(scale, device=DEVICE)
    (y,) = ops.linear(x, [codes], [scales], [None], [None], x_scale, kernel=kernel)
    expected = fp8_linear(x.float() * (scale or 1), weight, scheme="weight_only")
    assert_matches(y, expected.bfloat16())


@pytest.mark.thorough
@settings(
    max_examples=40 if DEVICE.type == "cpu" else 6, derandomize=True, deadline=None, database=None
)
@given(
    tokens=st.one_of(st.integers(1, 20), st.integers(60, 140)),
    K=st.one_of(st.integers(1, 80), st.sampled_from([16, 128, 272])),
    width=st.integers(1, 150),
    dtype=st.sampled_from(FLOATS),
    exponent=st.floats(-1, 1),
    steps=st.tuples(st.integers(1, 3), st.integers(1, 2)),
    kernel=st.sampled_from(["fused", "split"]),
    scheme=st.sampled_from(["rowwise", "weight_only"]),
)
def test_kernels_on_random_problems(tokens, K, width, dtype, exponent, steps, kernel, scheme):
    torch.manual_seed(tokens * K + width)
    size = torch.finfo(dtype).max ** (0.5 * exponent)
    x = (torch.randn(tokens * steps[0], K * steps[1], device=DEVICE) * size).to(dtype)
    x = x[:: steps[0], :: steps[1]]
    weight = torch.randn(width, K, device=DEVICE)
    bias = (torch.randn(width, device=DEVICE) * size).to(dtype)
    _, codes, scales, *_ = quantize_weight(weight, ROWWISE)
    (y,) = ops.linear(x, [codes], [scales], [bias], [None], kernel=kernel, scheme=scheme)
    size = 3 * x.double().norm(dim=1, keepdim=True) + bias.abs()  # A narrow row may cancel.
    assert_matches(y, fp8_linear(x, weight, bias, scheme), size)
