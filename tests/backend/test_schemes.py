"""Schemes with blocks or a scale for the whole tensor, against an oracle of the tests' own."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_fx
from fp8_fx.formats.nvfp4 import NVFP4
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.weights.tensor import FP8Weight
from tests.helpers import (
    DEVICE,
    Layer,
    assert_matches,
    compiled,
    fp8_calls,
    fp8_linear,
    record_launches,
    rounded,
    schemes,
    simulate,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # the interpreter's NumPy, on inf
    pytest.mark.filterwarnings("error:fp8_fx"),
]
NEW = sorted(SCHEMES.keys() - {"rowwise", "weight_only"})
QUANTIZING = [name for name in NEW if Setting(name).input_format]


def converted(scheme, K=160, width=40, static=None):
    layer = nn.Linear(K, width, device=DEVICE)
    weight = layer.weight.detach().clone()
    fp8_fx.quantize_(layer, {"*": scheme})
    if static is not None:
        layer.weight.set_input_scale(torch.tensor([static]))
    return layer, weight


def uneven(*shape):
    return torch.randn(shape, device=DEVICE) * torch.randn(shape, device=DEVICE).exp()


@pytest.mark.quick_cases(r".*-reference|[a-z0-9]+-fused")
@pytest.mark.parametrize("kernel", ["reference", "fused", "split"])
@pytest.mark.parametrize("scheme", NEW)
@torch.no_grad()
def test_values_zeros_and_bad_tokens(scheme, kernel, monkeypatch):
    layer, x = nn.Linear(288, 136, device=DEVICE), uneven(4, 288)  # Both last blocks are short.
    layer.weight[128:] *= 9
    layer.weight[5] = x[0] = x[3, 7] = 0
    fast, launches = (
        compiled(layer, kernel=kernel, recipe={"*": scheme}),
        record_launches(monkeypatch),
    )
    y = fast(x)
    assert_matches(y, fp8_linear(x, layer.weight, layer.bias, scheme))
    assert torch.equal(y[0], layer.bias) and (y[:, 5] == layer.bias[5]).all()
    assert schemes(fast) == {"": scheme} and bool(launches) == (kernel != "reference")
    for poison in (math.nan, -math.inf):
        x[3, 7] = poison
        spoilt = fast(x)
        assert not spoilt[3].isfinite().any() and torch.equal(spoilt[:3], y[:3])


@pytest.mark.quick_cases(r".*-reference")
@pytest.mark.parametrize("kernel", ["reference", "fused"])
@pytest.mark.parametrize("scheme", QUANTIZING)
@torch.no_grad()
def test_the_ends_of_the_range_and_odd_shapes(scheme, kernel):
    layer = nn.Linear(32, 16, bias=False, device=DEVICE)
    fast = compiled(layer, kernel=kernel, recipe={"*": scheme})
    huge = 2.9e38 if scheme == "mxfp4" else 3e38  # Its limit in docs/numerics.md.
    for x_size, weight_size in [(huge, 0.01), (0.01, huge), (1e-34, 1.0)]:
        layer.weight.uniform_(-1, 1).mul_(weight_size)
        x = torch.empty(3, 32, device=DEVICE).uniform_(-1, 1) * x_size
        assert_matches(fast(x), fp8_linear(x, layer.weight, None, scheme))
    for shape in [(0, 32), (32,), (2, 1, 3, 32)]:
        x = uneven(*shape)
        assert_matches(fast(x), fp8_linear(x, layer.weight, None, scheme))


@pytest.mark.parametrize("kernel", ["reference", "fused"])
def test_power_of_two_scales(kernel):
    layer, x = nn.Linear(160, 130, device=DEVICE), uneven(3, 160)
    x[0, :128] = x[0, :128].clamp(-7, 7).index_fill(0, torch.tensor([0], device=DEVICE), 7)
    recipe = {"*": {"scheme": "blockwise", "ue8m0": True}}
    expected = fp8_linear(x, layer.weight, layer.bias, "blockwise", ue8m0=True)
    assert_matches(compiled(layer, kernel=kernel, recipe=recipe)(x), expected)
    assert (fp8_fx.quantize_(layer, recipe).weight.block_scales.frexp().mantissa == 0.5).all()


def test_nvfp4_rounds_ties_to_even_and_packs_the_even_element_low():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]
    values = torch.tensor([ties + [-each for each in ties]])
    quantized = NVFP4.quantize(values, scale=torch.ones(1))
    assert quantized.codes.tolist() == [[0x20, 0x42, 0x64, 0x76, 0xA8, 0xCA, 0xEC, 0xFE]]
    layer, _ = converted("nvfp4", 16, 16, static=1.0)
    layer.load_state_dict({"weight": torch.eye(16), "bias": torch.zeros(16)})
    fast = compiled(layer, kernel="fused")
    y = fast(values.to(DEVICE))
    assert len(fp8_calls(fast)) == 1
    assert_matches(
        y.cpu(), torch.tensor([[0.0, 1, 1, 2, 2, 4, 4, 6, 0, -1, -1, -2, -2, -4, -4, -6]])
    )


@pytest.mark.parametrize("kernel", ["reference", "fused"])
@pytest.mark.parametrize("scheme, limit", [("tensorwise", 448.0), ("nvfp4", 2688.0)])
def test_a_static_scale_saturates(scheme, limit, kernel):
    layer, _ = converted(scheme, 32, 16, static=1.0)
    layer.load_state_dict({"weight": torch.eye(16, 32), "bias": torch.zeros(16)})
    x = torch.full((2, 32), 9000.0, device=DEVICE)
    x[1, 0] = math.inf
    fast = compiled(layer, kernel=kernel)
    for run in (layer, fast):
        y = run(x)
        assert_matches(y[0], torch.full_like(y[0], limit))
        assert not y[1].isfinite().any()
    assert len(fp8_calls(fast)) == 1


@torch.no_grad()
def test_siblings_share_a_launch_only_while_their_static_scales_agree():
    (a, a_weight), (b, b_weight) = (converted("tensorwise", static=0.01) for _ in range(2))
    fast, x = compiled(Layer(lambda m, x: (m.a(x), m.b(x)), a=a, b=b)), uneven(3, 160)
    for scale, launches in [(0.01, 1), (0.003, 1 + 2)]:
        state = copy.deepcopy(b.state_dict())
        state["weight"].set_input_scale(torch.tensor([scale]))
        b.load_state_dict(state)
        for y, layer, weight in zip(fast(x), (a, b), (a_weight, b_weight), strict=True):
            static = layer.weight.input_scale
            assert_matches(y, fp8_linear(x, weight, layer.bias, "tensorwise", static))
        assert b.weight.input_scale == scale and len(fp8_calls(fast)) == launches
    dynamic, _ = converted("tensorwise")
    b.load_state_dict(dynamic.state_dict())
    assert b.weight.input_scale is None
    assert_matches(fast(x)[1], dynamic(x))


@pytest.mark.parametrize(
    "scheme, static, factor",
    [*((each, None, 1) for each in SCHEMES), ("tensorwise", 0.5, 0.5), ("nvfp4", 0.5, 3)],
)
@torch.no_grad()
def test_an_e4m3_input(scheme, static, factor):
    (layer, weight), x = converted(scheme, static=static), uneven(2, 3, 160).to(torch.float8_e4m3fn)
    values = x.double() * factor
    if scheme in ("nvfp4", "mxfp4", "int8"):
        values = rounded(values, scheme, static=layer.weight.input_scale)
    expected = (values @ rounded(weight, scheme, 128).T + layer.bias).float()
    fast = compiled(layer, kernel="fused", strict=True)
    assert_matches(layer(x), expected)
    assert_matches(fast(x), expected)
    assert len(fp8_calls(fast)) == 1


@pytest.mark.parametrize("static", [None, 0.004])
@torch.no_grad()
def test_nvfp4_takes_a_pair(static):
    (layer, _), x = converted("nvfp4", static=static), uneven(2, 3, 160)
    _, codes, scale, block_scales, _ = NVFP4.quantize(x, scale=layer.weight.input_scale)
    pair = (codes, block_scales) if static else (codes, block_scales.view(torch.uint8), scale[0, 0])
    for run in (layer, compiled(layer, fullgraph=True)):
        assert_matches(run(pair), layer(x))
    with pytest.raises(ValueError, match="x_block_scales must be"):
        layer((codes, block_scales[..., 1:]))


@pytest.mark.quick_cases(r"True.*")
@pytest.mark.parametrize("scheme", NEW)
@pytest.mark.parametrize("convert", [False, True])
def test_fusions_gradients_and_reloads(scheme, convert):
    def forward(m, x):
        return x + m.down(F.silu(m.gate(x)) * m.up(x)), m.q(x), m.k(x)

    sizes = {"gate": (32, 96), "up": (32, 96), "down": (96, 32), "q": (32, 16), "k": (32, 8)}
    model, other = (
        Layer(forward, **{n: nn.Linear(*s) for n, s in sizes.items()}) for _ in range(2)
    )
    x = torch.randn(3, 32, requires_grad=True)
    fp8_fx.configure(model, {"*": scheme})
    fast = compiled(fp8_fx.quantize_(model) if convert else model)
    fast(x)
    model.load_state_dict(other.state_dict())
    outputs = fast(x)
    for got, expected in zip(outputs, simulate(other, x, scheme=scheme), strict=True):
        assert_matches(got, expected)
    assert len(fp8_calls(fast)) == 3
    weight = rounded(other.q.weight, scheme, 128) if convert else other.q.weight
    (gradient,) = torch.autograd.grad(outputs[1].sum(), x)
    assert_matches(gradient, weight.sum(0).float().expand(3, 32))


@pytest.mark.parametrize("scheme, share", [("blockwise", 0.51), ("nvfp4", 0.29)])
def test_pickles_and_size(scheme, share):
    (layer, _), file = (
        converted(scheme, 256, 130, 0.01 if scheme == "nvfp4" else None),
        io.BytesIO(),
    )
    torch.save(layer.state_dict(), file)
    file.seek(0)
    fresh, _ = converted(scheme, 256, 130)
    fresh.load_state_dict(torch.load(file))
    x = uneven(3, 256)
    assert torch.equal(fresh(x), layer(x)) and torch.equal(copy.deepcopy(layer)(x), layer(x))
    record = fp8_fx.report(layer).layers[""]
    assert record.bytes_after <= share * 2 * 256 * 130


def test_nvfp4_leaves_a_ragged_layer_alone_with_a_reason():
    model, x = Layer(lambda m, x: m.odd(x), odd=nn.Linear(24, 8)), torch.randn(3, 24)
    fast = compiled(model, recipe={"*": "nvfp4"}, runs_fp8=False)
    assert torch.equal(fast(x), model(x))
    assert "multiple of 16 inputs" in fp8_fx.report(fast).layers["odd"].reason
    with pytest.warns(UserWarning, match="leaves 'odd' alone|left 100%") as caught:
        fp8_fx.quantize_(model, {"*": "nvfp4"})
    assert len(caught) == 2


@pytest.mark.parametrize("convert", [False, True])
@torch.no_grad()
def test_a_slice_that_cuts_a_block_keeps_its_scales(convert):
    def forward(m, x):
        return F.linear(x, m.fc.weight[:100]), F.linear(x, m.fc.weight[100:])

    model, x = Layer(forward, fc=nn.Linear(24, 200, bias=False)), torch.randn(3, 24)
    fp8_fx.configure(model, {"*": "blockwise"})
    fast = compiled(fp8_fx.quantize_(model) if convert else model, strict=True)
    for _ in range(2):
        weight = uneven(200, 24).cpu()
        model.load_state_dict({"fc.weight": weight})
        for run in (fast, model)[: 1 + convert]:
            assert_matches(torch.cat(run(x), 1), fp8_linear(x, weight, None, "blockwise"))
    assert len(fp8_calls(fast)) == 2


@pytest.mark.inductor
def test_through_inductor_with_dynamic_shapes():
    layers = {name: nn.Linear(160, 16, device=DEVICE) for name in QUANTIZING}
    model = Layer(lambda m, x: [each(x) for each in m.children()], **layers)
    fast = compiled(model, recipe={name: name for name in layers}, dynamic=True, fullgraph=True)
    for tokens in (3, 17):
        x = uneven(tokens, 160)
        for y, (name, layer) in zip(fast(x), layers.items(), strict=True):
            assert_matches(y, fp8_linear(x, layer.weight, layer.bias, name))
    assert len(fp8_fx.report(fast).graphs) == 1


@pytest.mark.inductor
@torch.no_grad()
def test_layers_with_each_layout_of_block_scales_do_not_share_compiled_code():
    (short, _), (by_row, _) = (converted("blockwise", 160, 136) for _ in range(2))
    quantized = by_row.weight.quantized.by_row()
    quantized = quantized._replace(
        block_scales=quantized.block_scales * torch.rand_like(quantized.block_scales)
    )
    by_row.weight = nn.Parameter(
        FP8Weight(quantized, Setting("blockwise"), False, torch.float32), False
    )
    x = uneven(3, 160)
    for layer in (short, by_row, short):
        expected = (rounded(x, "blockwise") @ layer.weight.dequantize().double().T).float()
        assert_matches(compiled(layer, kernel="fused")(x), expected + layer.bias)
