"""PEFT, diffusers and accelerate."""

import copy

import accelerate
import diffusers
import peft
import pytest
import torch
from torch import nn

import fp8_fx
from tests.helpers import Layer, assert_matches, compiled, dynamo_graphs, schemes, simulate
from tests.models import tiny


def lora():
    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)


def expected_logits(model, x):
    spared = [p for name, p in model.named_parameters() if "lora_" in name or "lm_head" in name]
    return simulate(model, x, spared=spared).logits


@pytest.mark.quick_cases(r"True")
@pytest.mark.parametrize("mapped", [False, True])
@torch.no_grad()
def test_lora_is_followed_through_attach_merge_unmerge_and_swap(tmp_path, mapped):
    base, x = tiny.llama(), tiny.tokens()
    if mapped:
        base.save_pretrained(tmp_path)
        base = type(base).from_pretrained(tmp_path)
    fast, seen = compiled(base), []

    def check():
        seen.append(fast(x).logits)
        assert_matches(seen[-1], expected_logits(base, x))

    check()
    model = peft.get_peft_model(base, lora()).eval()
    for change in (
        lambda: None,
        model.merge_adapter,
        model.unmerge_adapter,
        lambda: (model.add_adapter("other", lora()), model.set_adapter("other"), model.eval()),
        model.merge_and_unload,
    ):
        change()
        check()
        if len(seen) == 2:
            found = schemes(fast)
            assert "model.layers.0.self_attn.q_proj" not in found
            assert found["model.layers.0.self_attn.q_proj.base_layer"] == "rowwise"
            assert {scheme for name, scheme in found.items() if "lora_" in name} == {None}
    assert not torch.allclose(seen[0], seen[1]) and not torch.allclose(seen[1], seen[4])


@torch.no_grad()
def test_lora_on_nvfp4():
    base, x = tiny.llama().model.layers[0].self_attn, torch.randn(3, 64)
    converted = fp8_fx.quantize_(copy.deepcopy(base), {"*": None, "q_proj": "nvfp4"})
    layer = peft.inject_adapter_in_model(lora(), converted).q_proj
    adapted = layer.lora_B.default(layer.lora_A.default(x)) * layer.scaling["default"]
    expected = simulate(base.q_proj, x, scheme="nvfp4") + adapted
    assert adapted.abs().max() > 0.01
    for run in (layer, compiled(layer)):
        assert_matches(run(x), expected)


def test_lora_on_a_converted_model_runs_trains_and_refuses_to_merge():
    base, x = tiny.llama(), tiny.tokens()
    model = peft.get_peft_model(fp8_fx.quantize_(copy.deepcopy(base)), lora()).eval()
    twin = peft.get_peft_model(base, lora()).eval()
    peft.set_peft_model_state_dict(twin, peft.get_peft_model_state_dict(model))
    fast, expected = compiled(model), expected_logits(twin, x)
    assert_matches(fast(x).logits, expected)
    for each in (fast, twin):
        each(x).logits.square().mean().backward()
    got, exact = (
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
        for each in (model, twin)
    )
    assert torch.cosine_similarity(got, exact, 0) > 0.9
    with pytest.raises(RuntimeError, match="Merge adapters or edit weights before quantize_"):
        model.merge_adapter()
    assert_matches(model(x).logits, expected)


@pytest.mark.thorough
@torch.no_grad()
def test_a_diffusion_transformer_block_by_block():
    model = diffusers.FluxTransformer2DModel(
        patch_size=1, in_channels=4, num_layers=2, num_single_layers=2, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    ).eval()  # fmt: skip
    inputs = tiny.flux_inputs()
    last = "single_transformer_blocks.1"
    spared = [p for name, p in model.named_parameters() if "blocks" not in name or last in name]
    expected, twin = simulate(model, spared=spared, **inputs).sample, copy.deepcopy(model)
    start = dynamo_graphs()
    twin.compile_repeated_blocks(backend="eager")
    twin(**inputs)
    torch.compiler.reset()
    needed, start = dynamo_graphs() - start, dynamo_graphs()
    fp8_fx.configure(model, {last: None})
    model.compile_repeated_blocks(backend="fp8_fx", fullgraph=True)
    assert_matches(model(**inputs).sample, expected)
    assert dynamo_graphs() - start == needed < 4
    for name, scheme in schemes(model).items():
        assert scheme == ("rowwise" if "blocks" in name and last not in name else None)


@torch.no_grad()
def test_offloaded_weights_are_left_alone_with_a_reason(tmp_path):
    model = Layer(lambda m, x: m.far(m.near(x)), near=nn.Linear(32, 16), far=nn.Linear(16, 8))
    x = torch.randn(3, 32)
    expected = model.far(simulate(model.near, x))
    accelerate.disk_offload(model.far, tmp_path, execution_device=torch.device("cpu"))
    fast = compiled(model)
    for _ in range(3):
        assert_matches(fast(x), expected)
    assert schemes(fast) == {"near": "rowwise", "far": None}
    assert "offload" in fp8_fx.report(fast).layers["far"].reason
