"""Siblings that servers fuse, and experts that each have a static input scale."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fp8_fx
from fp8_fx.model.siblings import fused_groups
from tests.helpers import DEVICE, Layer, assert_matches, compiled, fp8_linear
from tests.models import tiny


def test_groups_go_by_name_within_one_module():
    layers = [
        "a.v_proj", "a.q_proj", "b.q_proj", "b.o_proj", "w3", "w1",
        "encoder_attn.q_proj", "encoder_attn.k_proj", "encoder_attn.v_proj",
    ]  # fmt: skip
    assert fused_groups(layers) == [["a.q_proj", "a.v_proj"], ["w1", "w3"], layers[-2:]]


@pytest.mark.parametrize("method", [None, "gptq"])
def test_a_sibling_that_no_batch_reaches_shares_the_scale(method):
    model = Layer(lambda m, x: m.w1(x), w1=nn.Linear(32, 16), w3=nn.Linear(32, 16))
    model.w3.weight.data *= 4
    values = model.w3.weight.detach().clone()
    with pytest.warns(UserWarning, match="no batch reached"):
        fp8_fx.quantize_(model, "nvfp4_weight_only", [torch.randn(64, 32)], method=method)
    assert torch.equal(model.w1.weight.scale, model.w3.weight.scale)
    assert (model.w3.weight.dequantize() - values).norm() < 0.12 * values.norm()


def test_suggestions_spare_whole_groups():
    model = tiny.llama()
    recipe = fp8_fx.suggest_recipe(model, [tiny.tokens()], keep=4)
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    spared = [[name in recipe for name in group] for group in fused_groups(linears)]
    assert all(all(group) or not any(group) for group in spared) and any(map(any, spared))
    assert len(recipe) - 1 - sum(len(group) - 1 for group in spared if all(group)) == 4


class Experts(nn.Module):
    is_transposed = False

    def __init__(self, function):
        super().__init__()
        self.function, self.down_proj = function, nn.Parameter(torch.randn(4, 16, 32))

    def forward(self, x, owners):
        return self.function(x, self.down_proj, owners)


def _grouped(x, stack, owners):
    ends = (owners <= torch.arange(4, device=x.device)[:, None]).sum(1, dtype=torch.int32)
    return F.grouped_mm(x, stack.mT, offs=ends)


FORMS = {
    "grouped": _grouped,
    "picked": lambda x, stack, owners: torch.bmm(stack[owners], x[..., None])[..., 0],
    "batched": lambda x, stack, _: torch.bmm(x.view(4, 2, 32), stack.mT).flatten(0, 1),
    "loop": lambda x, stack, _: torch.cat(
        [F.linear(x[2 * e : 2 * e + 2], stack[e]) for e in range(4)]
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scheme", ["nvfp4", "tensorwise"])
@torch.no_grad()
def test_each_expert_uses_its_own_input_scale(scheme, form):
    model, x = Experts(FORMS[form]).to(DEVICE).bfloat16(), torch.randn(8, 32).bfloat16().to(DEVICE)
    values, owners = model.down_proj.detach().clone(), torch.arange(8, device=DEVICE) // 2
    scales = torch.tensor([0.0013, 1.0, 0.0007, 0.05], device=DEVICE)
    fp8_fx.quantize_(model, scheme).down_proj.set_input_scale(scales)
    expected = [
        fp8_linear(x[owners == e], values[e], None, scheme, static=scales[e]) for e in range(4)
    ]
    assert_matches(model(x, owners), torch.cat(expected))
    assert_matches(compiled(model, runs_fp8=form != "loop")(x, owners), torch.cat(expected))
