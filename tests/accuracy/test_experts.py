"""Each expert is calibrated from the tokens that reach it, however the model multiplies."""

import copy

import pytest
import torch
from torch import nn

import fp8_fx
from fp8_fx.accuracy import calibration
from fp8_fx.weights.tensor import FP8Weight
from tests.accuracy.helpers import assert_same_state, correlated, quantized, weight_error
from tests.checkpoint.helpers import bits
from tests.helpers import Layer
from tests.models import tiny


class JetMoeParallelExperts(nn.Module):
    def __init__(self, matrices):
        super().__init__()
        self.weight = nn.Parameter(torch.stack(matrices))

    def matrices(self):
        return self.weight.unbind()

    def forward(self, *inputs):
        return torch.cat([x @ w.T for x, w in zip(inputs, self.matrices(), strict=True)])


class DbrxExpertGLU(nn.Module):
    """`w1` gives each expert a range of its outputs, and `w2` a range of its inputs."""

    forward = JetMoeParallelExperts.forward

    def __init__(self, matrices, name):
        super().__init__()
        self.name, self.count = name, len(matrices)
        setattr(self, name, nn.Parameter(torch.cat([self.stored(each) for each in matrices])))

    def stored(self, matrix):
        return matrix.T if self.name == "w2" else matrix

    def matrices(self):
        return [self.stored(each) for each in getattr(self, self.name).chunk(self.count)]


LAYOUTS = {
    "stack": JetMoeParallelExperts,
    "outputs": lambda matrices: DbrxExpertGLU(matrices, "w1"),
    "inputs": lambda matrices: DbrxExpertGLU(matrices, "w2"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "scheme, method, limit",
    [("nvfp4", None, 0.7), ("nvfp4", "gptq", 0.25), ("blockwise", "gptq", 0.25)],
)
def test_experts_suit_their_own_tokens_unless_those_are_few(layout, scheme, method, limit):
    exact = [torch.randn(128, 128) for _ in range(4)]
    model, inputs = LAYOUTS[layout](exact), [correlated(n, 128) for n in (256, 31, 256, 0)]
    with pytest.warns(UserWarning, match="plain scales to 2 matrices of experts .* 32 tokens"):
        ours = quantized(model, {"*": scheme}, [inputs], method)
    fitted, plain = ours.matrices(), quantized(model, {"*": scheme}).matrices()
    for i in (0, 2):
        errors = [weight_error(each[i], exact[i], inputs[i]) for each in (fitted, plain)]
        assert errors[0] < limit * errors[1]
    for i in (1, 3):
        assert torch.equal(fitted[i].dequantize(), plain[i].dequantize())
    (weight,) = ours.parameters()
    assert torch.equal(weight.scale.amin(-2), weight.scale.amax(-2))


@pytest.mark.parametrize("layout", ["outputs", "inputs"])
def test_experts_that_share_a_block_are_named(layout):
    model = LAYOUTS[layout]([torch.randn(96, 96) for _ in range(2)])
    with pytest.warns(UserWarning, match="across two experts, and get plain scales"):
        ours = quantized(model, {"*": "blockwise"}, [torch.randn(2, 40, 96).unbind()], "gptq")
    assert_same_state(ours, quantized(model, {"*": "blockwise"}))


def test_experts_that_are_linears_are_counted_too():
    experts = nn.ModuleList(nn.Linear(16, 8, False) for _ in range(3))
    model = Layer(lambda m, x: (m.experts[0](x), m.experts[1](x[:3])), experts=experts)
    with pytest.warns(UserWarning, match=r"2 matrices.*: 1 in 'experts.1', 1 in 'experts.2'\.$"):
        ours = quantized(model, None, [correlated(64, 16)], "gptq")
    plain = quantized(model)
    assert_same_state(ours.experts[1:], plain.experts[1:])
    assert not torch.equal(ours.experts[0].weight + 0, plain.experts[0].weight + 0)


def mixtral(implementation):
    model = tiny.mixtral()
    model.set_experts_implementation(implementation)
    return model


BUILDS = {
    "loop": lambda: mixtral("eager"),
    "grouped_mm": lambda: mixtral("grouped_mm"),
    "bmm": lambda: mixtral("batched_mm"),
    **{each.__name__: each for each in (tiny.gpt_oss, tiny.llama4, tiny.dbrx, tiny.jetmoe)},
}


@pytest.mark.filterwarnings("error:fp8_fx")
@pytest.mark.parametrize("name", BUILDS)
@pytest.mark.parametrize("method", [None, "gptq"])
@torch.no_grad()
def test_real_architectures(name, method, monkeypatch):
    model, tokens = BUILDS[name](), torch.randint(1, 100, (16, 32))
    routed, fit_weight = [], calibration.fit_weight

    def recording(weight, format, inputs, *more):
        if inputs.experts > 1:
            routed.append([each.count for each in inputs.matrices.values()])
        return fit_weight(weight, format, inputs, *more)

    monkeypatch.setattr(calibration, "fit_weight", recording)
    recipe = {"*": "nvfp4_weight_only"}
    ours, plain = quantized(model, recipe, tokens.split(8), method), quantized(model, recipe)
    chosen = 1 if name == "llama4" else 2
    assert len(routed) == {"dbrx": 3, "jetmoe": 4}.get(name, 2)
    assert all(len(counts) == 4 and sum(counts) == chosen * tokens.numel() for counts in routed)
    for key, weight in ours.named_parameters():
        if isinstance(weight, FP8Weight):
            exact, rounded = model.get_parameter(key), plain.get_parameter(key).dequantize()
            assert not torch.equal(weight.dequantize(), rounded)
            assert (weight.dequantize() - exact).norm() < 0.2 * exact.norm()
    errors = [(each(tokens).logits - model(tokens).logits).norm() for each in (ours, plain)]
    assert errors[0] < errors[1]


def test_each_implementation_finds_the_same_hessians(monkeypatch):
    found, fit_weight = [], calibration.fit_weight

    def recording(weight, format, inputs, hessians, *more):
        found[-1].append(hessians)
        return fit_weight(weight, format, inputs, hessians, *more)

    monkeypatch.setattr(calibration, "fit_weight", recording)
    model, tokens = tiny.mixtral(), torch.randint(1, 100, (8, 32))
    for implementation in ("eager", "grouped_mm", "batched_mm"):
        found.append([])
        model.set_experts_implementation(implementation)
        quantized(model, None, tokens.split(4), "gptq")
    assert [len(each) for each in found[0]] == [1, 1, 1, 1, 4, 4]
    torch.testing.assert_close(found[1:], [found[0]] * 2)


@pytest.mark.filterwarnings("error:fp8_fx")
@pytest.mark.parametrize("name", BUILDS)
def test_experts_are_ranked(name):
    model = BUILDS[name]()
    recipe = fp8_fx.suggest_recipe(model, [torch.randint(1, 100, (2, 16))], bits=6)
    assert {"nvfp4", "rowwise"} <= set(list(recipe.values())[1:])


@pytest.mark.filterwarnings("ignore:fp8_fx")
@pytest.mark.parametrize("method", [None, "gptq"])
def test_the_pad_token_changes_nothing(method):
    model, tokens = tiny.mixtral(), torch.randint(1, 100, (6, 48))
    mask = (torch.arange(48) < torch.tensor([48, 40, 9, 30, 48, 0])[:, None]).long()
    found = []
    for pad in (0, 7):
        batch = {"input_ids": tokens.where(mask > 0, pad), "attention_mask": mask}
        found.append(bits(fp8_fx.quantize_(copy.deepcopy(model), "nvfp4", [batch], method=method)))
    assert found[0] == found[1] != bits(fp8_fx.quantize_(model, "nvfp4"))
