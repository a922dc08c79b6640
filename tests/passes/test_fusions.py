import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fp8_fx
from tests.helpers import Layer, assert_matches, compiled, fp8_calls, simulate

ACTIVATIONS = [
    ("relu", F.relu),
    ("relu", lambda y: F.relu(y, True)),
    ("relu", lambda y: y.relu_()),
    ("silu", F.silu),
    ("silu", nn.SiLU(inplace=True)),
    ("silu", lambda y: y * y.sigmoid()),
    ("gelu", nn.GELU()),
    ("gelu", lambda y: y * 0.5 * (1.0 + torch.erf(y / math.sqrt(2.0)))),
    ("gelu_tanh", nn.GELU("tanh")),
    ("gelu_tanh", lambda y: 0.5 * y * (1 + torch.tanh(0.7978845608028654 * (y + 0.044715 * y**3)))),
    ("gelu_tanh", lambda y: 0.5 * y * (1 + torch.tanh(y * 0.7978845608 * (1 + 0.044715 * y * y)))),
]


def linears(*names, width=16):
    return {name: nn.Linear(width, width) for name in names}


def check(model, *inputs, **options):
    fast = compiled(model, fullgraph=True, **options)
    with torch.no_grad():
        got, expected = fast(*inputs), simulate(model, *inputs)
    for ours, theirs in zip(
        *((y,) if torch.is_tensor(y) else y for y in (got, expected)), strict=True
    ):
        assert_matches(ours, theirs)
        assert ours.stride() == theirs.stride()
    return fast, {
        name: set(each.fused) - {"bias"} for name, each in fp8_fx.report(fast).layers.items()
    }


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name, function", ACTIVATIONS)
def test_activations_in_every_spelling(name, function, dynamic):
    model = Layer(lambda m, x: function(m.fc(x).view(2, -1, 16)), **linears("fc"))
    assert check(model, torch.randn(6, 16) * 3, dynamic=dynamic)[1] == {"fc": {name}}


def block(m, x):
    x = x + F.dropout(m.o(m.q(x) * m.k(x) - m.v(x)), 0.5, training=False)
    return m.down(m.up(x) * F.silu(m.gate(x))) + x


def make_block():
    return Layer(block, **linears("q", "k", "v", "o", "gate", "up", "down"))


@pytest.mark.parametrize(
    "fusions, launches, absent",
    [
        (True, 4, set()),
        ({"siblings": False}, 6, {"siblings"}),
        ({"gate": False}, 5, {"gate"}),
        ({"activation": False}, 4, {"silu", "gate"}),
        ({"residual": False}, 4, {"residual"}),
        (False, 7, {"siblings", "gate", "silu", "residual"}),
    ],
)
def test_each_fusion_can_be_switched_off(fusions, launches, absent):
    fast, fused = check(make_block(), torch.randn(2, 3, 16), fusions=fusions)
    assert len(fp8_calls(fast)) == launches
    assert set().union(*fused.values()) == {"siblings", "gate", "silu", "residual"} - absent


@pytest.mark.parametrize("kernel", ["split", "scaled_mm"])
@pytest.mark.parametrize("visible", [True, False])
def test_quantization_is_shown_to_inductor_once_for_each_input(kernel, visible):
    fast, fused = check(
        make_block(),
        torch.randn(3, 16),
        kernel=kernel,
        fusions={"quantization": visible, "siblings": False},
    )
    assert fp8_fx.report(fast).graphs[0].after.code.count("fp8_fx.quantize") == 4 * visible
    assert ("quantization" in fused["q"]) == visible


def test_siblings_need_equal_settings_and_come_in_threes():
    model = Layer(lambda m, x: [each(x) for each in m.children()], **linears(*"abcdef"))
    model.c = nn.Linear(16, 5, bias=False)
    fast, _ = check(model, torch.randn(3, 16), recipe={"b": {"fast_accum": False}})
    assert sorted(len(call.args[1]) for call in fp8_calls(fast)) == [1, 2, 3]


def test_gradients_do_not_leak_between_grad_modes():
    def forward(m, x):
        with torch.no_grad():
            frozen = m.a(x)
        return frozen + m.b(x)

    model = Layer(forward, **linears("a", "b"))
    fast = compiled(model)
    fast(torch.randn(3, 16)).sum().backward()
    assert len(fp8_calls(fast)) == 2
    assert model.a.weight.grad is None and model.b.weight.grad is not None


def test_a_frozen_sibling_stays_frozen_and_others_get_their_gradients():
    model = Layer(lambda m, x: (m.a(x), m.b(x), m.c(x)), **linears("a", "b", "c"))
    model.a.requires_grad_(False)
    fast, x = compiled(model), torch.randn(3, 16)
    outputs = fast(x)
    assert len(fp8_calls(fast)) == 1
    assert [each.requires_grad for each in outputs] == [False, True, True]
    outputs[1].sum().backward()
    torch.testing.assert_close(model.b.weight.grad, x.sum(0).expand(16, 16))


STEPS = {
    "linear": lambda m, index, a, b: m.layers[index](a),
    "bias": lambda m, index, a, b: a + m.layers[index].weight[0],
    "add": lambda m, index, a, b: a + b,
    "multiply": lambda m, index, a, b: a * b,
    "relu": lambda m, index, a, b: F.relu(a),
    "silu": lambda m, index, a, b: F.silu(a),
    "gate": lambda m, index, a, b: F.gelu(m.layers[index](a)) * m.layers[index - 1](a),
    "view": lambda m, index, a, b: a.view(1, -1, 8).view(a.shape),
    "add_": lambda m, index, a, b: a.add_(b),
    "relu_": lambda m, index, a, b: a.relu_(),
}
step = st.tuples(st.sampled_from([*STEPS, *["linear"] * 5]), *[st.integers(0, 3)] * 3)


@pytest.mark.thorough
@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.lists(step, min_size=2, max_size=9), st.integers(0, 9))
def test_random_graphs_equal_the_reference_applied_module_by_module(program, extra):
    def forward(m, x):
        values = [x.clone(), m.layers[0](x)]
        for name, index, a, b in program:
            values.append(STEPS[name](m, index, values[~a % len(values)], values[~b % len(values)]))
        return values[-1], values[extra % len(values)]

    torch.compiler.reset()
    torch.manual_seed(extra)
    layers = nn.ModuleList(nn.Linear(8, 8, bias=index % 2) for index in range(4))
    fast, _ = check(Layer(forward, layers=layers), torch.randn(4, 8))
    assert " = torch._C._nn.linear(" not in fp8_fx.report(fast).graphs[0].after.code


@pytest.mark.inductor
@pytest.mark.parametrize(
    "fusion, forward",
    [
        ("gelu", lambda m, x: F.gelu(m.a(x))),
        ("gate", lambda m, x: F.silu(m.a(x)) * m.b(x)),
        ("siblings", lambda m, x: (m.a(x), m.b(x))),
        ("residual", lambda m, x: x.sin() + m.a(x)),
        ("quantization", lambda m, x: m.a(x)),
    ],
)
def test_each_fusion_through_inductor(fusion, forward):
    """tests/distributed has the norm's, which needs two ranks."""
    model = Layer(forward, **linears("a", "b"))
    kernel = "split" if fusion == "quantization" else "auto"
    fast, fused = check(model, torch.randn(2, 3, 16), kernel=kernel)
    assert fusion in fused["a"] and len(fp8_calls(fast)) == 1
