"""Which products are rewritten, and why the others are not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan
from torch._higher_order_ops.wrap import wrap
from torch.utils.checkpoint import checkpoint

import fp8_fx
from tests.helpers import Layer, assert_matches, compiled, fp8_calls, fp8_linear, simulate


def add_in_place(m, x):
    y = F.linear(x, m.weight)
    y += m.bias
    return y


def add_method(m, x):
    y = F.linear(x, m.weight)
    y.add_(m.bias)
    return y


BIASED = {
    "linear": lambda m, x: F.linear(x, m.weight, m.bias),
    "keywords": lambda m, x: F.linear(input=x, weight=m.weight, bias=m.bias),
    "aten": lambda m, x: torch.ops.aten.linear.default(x, m.weight, m.bias),
    "add": lambda m, x: F.linear(x, m.weight) + m.bias,
    "add-reversed": lambda m, x: torch.add(m.bias, F.linear(x, m.weight)),
    "add-row": lambda m, x: F.linear(x, m.weight) + m.bias[None],
    "add-in-place": add_in_place,
    "add-method": add_method,
    "addmm": lambda m, x: torch.addmm(m.bias, x, m.weight.t()),
    "matmul": lambda m, x: x @ m.weight.T + m.bias,
    "mm": lambda m, x: x.mm(m.weight.transpose(0, 1)) + m.bias,
    "idle-cast": lambda m, x: torch.matmul(x, m.weight.to(x.dtype).mT) + m.bias,
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("form", BIASED)
def test_forms_of_a_linear_with_bias(form, grad):
    model = Layer(BIASED[form], weight=torch.randn(16, 32), bias=torch.randn(16))
    fast, x = compiled(model, fullgraph=True), torch.randn(3, 32)
    with torch.set_grad_enabled(grad):
        assert_matches(fast(x), fp8_linear(x, model.weight, model.bias))
    assert len(fp8_calls(fast)) == 1 and fp8_fx.report(fast).layers[""].fused_bias


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
def test_a_weight_stored_as_inputs_by_outputs(kind):
    model, x = Layer(lambda m, x: x @ m.table), torch.randn(2, 3, 32)
    model.table = kind(torch.randn(32, 16))
    fast = compiled(model)
    assert_matches(fast(x), fp8_linear(x, model.table.T))
    assert fp8_fx.report(fast).layers[""].shape == (16, 32)


def test_slices_and_both_orientations_of_one_weight():
    model = Layer(
        lambda m, x: (F.linear(x, m.weight[8:24]), x @ m.weight), weight=torch.randn(32, 32)
    )
    x = torch.randn(3, 32)
    sliced, flipped = compiled(model)(x)
    assert_matches(sliced, fp8_linear(x, model.weight[8:24]))
    assert_matches(flipped, fp8_linear(x, model.weight.T))


def written_first(m, x):
    m.weight.data.mul_(-1)
    return F.linear(x, m.weight)


LEFT_ALONE = {
    "computed in the graph": lambda m, x: F.linear(x, m.weight * 2),
    "left operand": lambda m, x: (m.weight * 2) @ x.T,
    "`einsum`": lambda m, x: torch.einsum("ti,oi->toi", x, m.weight),
    "`alpha`": lambda m, x: torch.addmm(m.weight[:, 0], x, m.weight.T, alpha=2),
    "not a bias vector": lambda m, x: torch.addmm(x[:, :16], x, m.weight.T),
    "only part": lambda m, x: F.linear(x[:, :8], m.weight[:, :8]),
    "two weights": lambda m, x: m.weight @ m.weight.T,
    "neither one matrix": lambda m, x: x[:, :8] @ m.weight.view(4, 8, 16),
    "may write": written_first,
    "vmapped": lambda m, x: torch.vmap(lambda row: F.linear(row, m.weight))(x),
    "`scan` carries or slices": lambda m, x: scan(
        lambda h, w: (h + (h @ w.T).sum(), h.clone()), x, m.weight[None].detach()
    )[0],
    "made outside": lambda m, x: checkpoint(F.linear, x, m.weight[:8], use_reentrant=False),
    "op `wrap`, whose body": lambda m, x: wrap(F.linear, x, m.weight),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_unsupported_products_keep_their_meaning_and_give_a_reason(reason):
    weight, x = torch.randn(16, 32), torch.randn(3, 32)
    model, twin = (Layer(LEFT_ALONE[reason], weight=weight.clone()) for _ in range(2))
    fast = compiled(model, runs_fp8=False)
    for _ in range(2):
        torch.testing.assert_close(fast(x), twin(x))
    (layer,) = fp8_fx.report(fast).layers.values()
    assert layer.scheme is None and reason in layer.reason and layer.remedy


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int64], ids=str)
def test_other_dtypes_are_left_alone(dtype):
    model, x = Layer(lambda m, x: F.linear(x, m.weight)), (torch.randn(3, 32) * 9).to(dtype)
    model.weight = nn.Parameter((torch.randn(16, 32) * 9).to(dtype), requires_grad=False)
    fast = compiled(model, runs_fp8=False)
    assert torch.equal(fast(x), model(x))
    assert str(dtype) in fp8_fx.report(fast).layers[""].reason


def test_a_parametrized_linear_is_reported_under_its_own_name():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 16)))
    fast, x = compiled(model, runs_fp8=False), torch.randn(3, 32)
    assert torch.equal(fast(x), model(x))
    layers = fp8_fx.report(fast).layers
    assert list(layers) == ["0"] and "computed in the graph" in layers["0"].reason


def test_a_linear_of_two_activations_is_reported_and_a_matmul_is_not():
    fast = compiled(lambda x, y: (F.linear(x, y), x @ y.T), runs_fp8=False)
    fast(torch.randn(3, 32), torch.randn(16, 32))
    (layer,) = fp8_fx.report(fast).layers.values()
    assert "not a parameter" in layer.reason


def add_to_the_input(m, x):
    x += m.fc(x)
    return x


def change_the_input_between(m, x):
    y = m.fc(x)
    x.mul_(2)
    return y + x + m.other(x)


def change_the_addend_after(m, x):
    bias = m.other.bias.detach().clone()
    y = m.fc(x) + bias
    bias.zero_()
    return y


def keep_an_alias(m, x):
    y = m.fc(x)
    alias = y[0]
    y.relu_()
    return y + alias


TRICKY = {
    "column": lambda m, x: m.fc(x) + x[:, :1],
    "scalar": lambda m, x: m.fc(x) + 2,
    "one-element": lambda m, x: m.fc(x) + m.other.bias[:1],
    "broadcast-up": lambda m, x: m.fc(x) + m.other.bias.expand(2, 1, 8),
    "alpha": lambda m, x: torch.add(m.fc(x), m.other.bias, alpha=3),
    "float64": lambda m, x: (m.fc(x) + m.other.bias.double()).float(),
    "two-users": lambda m, x: ((y := m.fc(x)) + m.other.bias) * y,
    "itself": lambda m, x: (y := m.fc(x)) + y,
    "two-biases": lambda m, x: m.other(x) + m.other.bias,
    "two-residuals": lambda m, x: m.fc(x) + x + x.sin(),
    "bias-after-activation": lambda m, x: m.fc(x).relu() + m.other.bias,
    "activation-after-residual": lambda m, x: F.gelu(m.fc(x) + x),
    "transposed-addend": lambda m, x: (x.T + m.fc(x)).T.view(-1),
    "regrouped-channels": lambda m, x: m.fc(x).view(16, 4) + m.other.bias[:4],
    "almost-gelu": lambda m, x: (y := m.fc(x)) * torch.sigmoid(1.702 * y),
    "into-the-input": add_to_the_input,
    "input-changes": change_the_input_between,
    "addend-changes": change_the_addend_after,
    "alias": keep_an_alias,
}


@pytest.mark.parametrize("case", TRICKY)
@torch.no_grad()
def test_additions_and_side_effects_keep_their_meaning(case):
    model = Layer(TRICKY[case], fc=nn.Linear(8, 8, bias=False), other=nn.Linear(8, 8))
    x = torch.randn(8, 8)
    ours, theirs = x.clone(), x.clone()
    assert_matches(compiled(model, fullgraph=True)(ours), simulate(model, theirs))
    assert_matches(ours, theirs)
