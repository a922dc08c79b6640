"""Stacked expert weights, in each spelling and in the models of transformers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import fp8_fx
from tests.helpers import (
    DEVICE,
    Layer,
    Simulation,
    assert_matches,
    compiled,
    fp8_calls,
    fp8_linear,
    record_launches,
    schemes,
)
from tests.models import tiny

OWNERS = [0, 0, 2, 2, 2, 3]  # Expert 1 gets no tokens.


def grouped(m, x, owners):
    ends = (owners <= torch.arange(4, device=x.device)[:, None]).sum(1, dtype=torch.int32)
    return F.grouped_mm(x, m.weight.transpose(1, 2), offs=ends).add_(m.bias[owners])


FORMS = {
    "grouped": grouped,
    "rows": lambda m, x, e: torch.bmm(x[:, None], m.flipped[e]).squeeze(1) + m.bias[e],
    "columns": lambda m, x, e: torch.bmm(m.weight[e], x[..., None]).squeeze(-1) + m.bias[e],
}


def stack(forward):
    weight = torch.randn(4, 136, 144) / 12
    parts = {"weight": weight, "flipped": weight.mT.contiguous(), "bias": torch.randn(4, 136) * 9}
    return Layer(forward, **parts).to(DEVICE, torch.bfloat16)


def expected(model, x, owners, scheme="rowwise"):
    pairs = zip(x, owners, strict=True)
    return torch.stack(
        [fp8_linear(row, model.weight[e], model.bias[e], scheme) for row, e in pairs]
    )


@pytest.mark.quick_cases(r".*rowwise")
@pytest.mark.parametrize("scheme", ["rowwise", "blockwise"])
@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_one_launch_with_the_bias(form, scheme, monkeypatch):
    model, x = stack(FORMS[form]), torch.randn(6, 144, device=DEVICE).bfloat16()
    fast = compiled(model, kernel="fused", recipe={"*": scheme}, fullgraph=True)
    fast(x, torch.tensor(OWNERS, device=DEVICE))
    launches = record_launches(monkeypatch)
    for each in (model.weight, model.flipped):
        each.neg_()
    for owners in (OWNERS, [1] * 6):
        y = fast(x, torch.tensor(owners, device=DEVICE))
        assert_matches(y, expected(model, x, owners, scheme))
    layer = fp8_fx.report(fast).layers["flipped" if form == "rows" else ""]
    assert (layer.shape, layer.fused, len(launches)) == ((4, 136, 144), ("bias",), 2)
    assert layer.bytes_after <= 0.52 * layer.bytes_before and layer.flops == 2 * 6 * 136 * 144


@torch.no_grad()
def test_a_matrix_of_tokens_for_each_expert():
    model = stack(lambda m, x: torch.bmm(x, m.flipped) + m.bias[0])
    x = torch.randn(4, 3, 144, device=DEVICE).bfloat16()
    products = torch.stack([fp8_linear(x[e], model.weight[e]) for e in range(4)])
    assert_matches(compiled(model, kernel="fused")(x), products + model.bias[0], products.max())


@torch.no_grad()
def test_numbers_of_experts_wrap_and_are_checked_as_in_eager():
    model, x = stack(FORMS["columns"]).cpu(), torch.randn(2, 144).bfloat16()
    fast = compiled(model)
    assert_matches(fast(x, torch.tensor([-1, 0])), expected(model, x, [3, 0]))
    with pytest.raises(IndexError):
        fast(x, torch.tensor([4, 0]))


@torch.no_grad()
def test_a_write_to_the_picked_experts_is_not_bypassed():
    model = stack(lambda m, x, e: torch.bmm(x[:, None], m.flipped[e].mul_(3)))
    written = stack(lambda m, x, e: (w := m.flipped[e], w.mul_(3), torch.bmm(x[:, None], w))[2])
    x, owners = torch.randn(6, 144, device=DEVICE).bfloat16(), torch.tensor(OWNERS, device=DEVICE)
    for each in (model, written):
        fast = compiled(each, runs_fp8=False)
        assert torch.equal(fast(x, owners), each(x, owners))
        assert fp8_fx.report(fast).layers["flipped"].reason


WRITES = {
    "the-tokens": (True, lambda x, picked, owners: x.masked_fill_(x > 1, 0)),
    "the-picked-rows": (False, lambda x, picked, owners: picked[1:].neg_()),
    "the-owners": (False, lambda x, picked, owners: owners.zero_()),
}


@pytest.mark.parametrize("target", WRITES)
@torch.no_grad()
def test_a_write_after_the_biases_are_picked(target):
    fuses, write = WRITES[target]

    def forward(m, x, owners):
        ends = (owners <= torch.arange(4, device=x.device)[:, None]).sum(1, dtype=torch.int32)
        x, owners = x.clone(), owners.clone()
        picked = m.bias[owners]
        write(x, picked, owners)
        return F.grouped_mm(x, m.flipped, offs=ends).add_(picked)

    model, owners = stack(forward), torch.tensor(OWNERS, device=DEVICE)
    x, fast = torch.randn(6, 144, device=DEVICE).bfloat16(), compiled(model)
    written, picked = x.clone(), model.bias[owners]
    write(written, picked, owners.clone())
    rows = zip(written, OWNERS, picked, strict=True)
    wanted = torch.stack([fp8_linear(row, model.weight[e], bias) for row, e, bias in rows])
    assert_matches(fast(x, owners), wanted)
    assert fp8_fx.report(fast).layers["flipped"].fused_bias == fuses


@pytest.mark.parametrize("form", ["grouped", pytest.param("rows", marks=pytest.mark.inductor)])
def test_gradients_are_straight_through(form):
    model, owners = stack(FORMS[form]), torch.tensor(OWNERS, device=DEVICE)
    x = torch.randn(6, 144, device=DEVICE).bfloat16().requires_grad_()
    inputs = [x, model.bias, model.weight if form == "grouped" else model.flipped]
    fast, seed = compiled(model), torch.randn(6, 136, device=DEVICE).bfloat16()
    got, wanted = (torch.autograd.grad(run(x, owners), inputs, seed) for run in (fast, model))
    assert len(fp8_calls(fast)) == 1
    for each, exact in zip(got, wanted, strict=True):
        assert (each - exact).norm() < 0.01 * exact.norm()


class ExpertSimulation(TorchFunctionMode):
    def __init__(self, scheme):
        self.scheme = scheme

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch._grouped_mm:
            return func(*args, **kwargs or {})
        parts = args[0].tensor_split(kwargs["offs"][:-1].tolist())
        pairs = zip(parts, args[1], strict=True)
        return torch.cat([fp8_linear(x, weight.T, None, self.scheme) for x, weight in pairs])


@pytest.mark.quick_cases(r"(mixtral|qwen).*")
@pytest.mark.parametrize(
    "name, implementation, scheme, convert",
    [
        ("mixtral", "grouped_mm", "rowwise", False),
        ("qwen_moe", "batched_mm", "rowwise", True),
        ("deepseek", "grouped_mm", "blockwise", True),
        ("gpt_oss", "grouped_mm", "rowwise", True),
        ("gpt_oss", "batched_mm", "blockwise", False),
    ],
)
@torch.no_grad()
def test_models(name, implementation, scheme, convert):
    original, x = getattr(tiny, name)(), tiny.tokens()
    model = fp8_fx.configure(copy.deepcopy(original), {"*": scheme})
    model.set_experts_implementation(implementation)
    fast = compiled(fp8_fx.quantize_(model) if convert else model, strict=True, fullgraph=True)
    logits, layers = fast(x).logits, fp8_fx.report(fast).layers

    left = [name for name, layer in layers.items() if layer.scheme is None]
    assert all(name == "lm_head" or "router" in layers[name].reason for name in left) and left[1:]
    spared = [original.get_submodule(name).weight for name in left]
    with Simulation(*spared, scheme=scheme), ExpertSimulation(scheme):
        simulated = original(x).logits
    assert_matches(logits, simulated)
    assert sum(bool(call.kwargs.keys() & {"ends", "owners"}) for call in fp8_calls(fast)) == 2
    experts = [layer for name, layer in layers.items() if ".experts." in name]
    assert [(each.scheme, each.fused_bias) for each in experts] == [(scheme, name == "gpt_oss")] * 2
    for each in ("grouped_mm", "batched_mm", "eager") * convert:
        model.set_experts_implementation(each)
        assert_matches(model(x).logits, simulated)


@torch.no_grad()
def test_a_recipe_names_each_stack_and_a_loop_over_experts_is_explained():
    model = tiny.mixtral().model.layers[0].mlp
    x = torch.randn(1, 3, 64)
    fast = compiled(model, recipe={"experts.down_proj": None})
    fast(x)
    assert len(fp8_calls(fast)) == 1
    assert schemes(fast) == {
        "gate": None,
        "experts.gate_up_proj": "rowwise",
        "experts.down_proj": None,
    }
    model.experts.config._experts_implementation = "eager"
    fast = compiled(model, runs_fp8=False)
    assert torch.allclose(fast(x), model(x))
    layer = fp8_fx.report(fast).layers["experts.down_proj"]
    assert layer.scheme is None and "grouped_mm" in layer.remedy
