"""Launch counts and numerics on transformers' own model code."""

import copy

import pytest
import torch

import fp8_fx
from tests.conftest import HAS_GPU
from tests.helpers import assert_matches, compiled, fp8_calls, record_launches, schemes, simulate
from tests.models import tiny


@pytest.mark.quick_cases(r"(qwen2|gpt2|vit).*False")
@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize(
    "build, layers, fusions",
    [
        (tiny.llama, 7, {"rms_prenorm", "siblings", "silu", "gate", "residual"}),
        (tiny.qwen2, 7, {"rms_prenorm", "bias", "siblings", "silu", "gate", "residual"}),
        (tiny.gpt2, 4, {"layer_prenorm", "bias", "gelu_tanh", "residual"}),
        (tiny.vit, 6, {"layer_prenorm", "bias", "siblings", "gelu", "residual"}),
    ],
)
@pytest.mark.skipif(HAS_GPU, reason="needs the interpreter")
@torch.no_grad()
def test_each_block_makes_four_launches(monkeypatch, build, layers, fusions, converted):
    model = build()
    x = torch.randn(2, 3, 16, 16) if build is tiny.vit else tiny.tokens()
    expected = simulate(model, x, spared=tiny.heads(model))[0]
    fast = compiled(
        fp8_fx.quantize_(model) if converted else model, kernel="fused", fullgraph=True, strict=True
    )
    launches = record_launches(monkeypatch)
    assert_matches(fast(x)[0], expected)
    assert len(launches) == len(fp8_calls(fast)) == 2 * 4
    records = [each for each in fp8_fx.report(fast).layers.values() if each.scheme]
    assert len(records) == 2 * layers
    assert {fusion for each in records for fusion in each.fused} == fusions


@torch.no_grad()
def test_a_gated_mlp_makes_two():
    block, x = tiny.llama().model.layers[0].mlp, torch.randn(3, 64)
    fast = compiled(block)
    assert_matches(fast(x), simulate(block, x))
    assert len(fp8_calls(fast)) == 2


@pytest.mark.thorough
@pytest.mark.inductor
@torch.no_grad()
def test_qwen2_keeps_large_biases_exactly():
    model = tiny.qwen2().bfloat16()
    attention, seen = model.model.layers[0].self_attn, {}
    for name in ("q_proj", "k_proj", "v_proj"):
        layer = getattr(attention, name)
        layer.bias.copy_(torch.linspace(-147, 147, layer.out_features))
        layer.register_forward_hook(lambda module, _, output: seen.update({module: output}))
    embeddings = torch.randn(1, 4, 64).bfloat16()
    embeddings[0, 0] = 0  # This token's projections are the biases alone.
    fast = compiled(model)
    fast(inputs_embeds=embeddings)
    assert len(seen) == 3 and schemes(fast)["model.layers.0.self_attn.k_proj"] == "rowwise"
    for layer, output in seen.items():
        assert torch.equal(output[0, 0], layer.bias)


@pytest.mark.quick_cases(r"greedy")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        pytest.param({"cache_implementation": "static"}, marks=pytest.mark.inductor),
    ],
    ids=["greedy", "beams", "static-cache"],
)
def test_generate(options):
    # No layer's input lies within 4e-6 of a rounding tie, which a CPU's order of sums would decide.
    torch.manual_seed(2)
    model, prompt = tiny.llama(), tiny.tokens()
    options = options | {
        "max_new_tokens": 5,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    expected = simulate(model.generate, prompt, spared=tiny.heads(model), **options)
    model.compile(backend="fp8_fx")
    got = model.generate(prompt, **options)
    assert torch.equal(got.sequences, expected.sequences)
    assert_matches(torch.stack(got.logits), torch.stack(expected.logits))


def test_generate_on_the_wrapper_runs_uncompiled_and_the_report_says_so():
    fast = compiled(tiny.gpt2())
    fast.generate(tiny.tokens(), max_new_tokens=2)
    layer = fp8_fx.report(fast).layers["transformer.h.0.mlp.c_fc"]
    assert layer.scheme is None and "quantize_" in layer.remedy


@torch.no_grad()
def test_a_converted_gpt2_runs_eagerly():
    model, x = tiny.gpt2(), tiny.tokens()
    converted = fp8_fx.quantize_(copy.deepcopy(model))
    assert_matches(converted(x).logits, simulate(model, x, spared=tiny.heads(model)).logits)
