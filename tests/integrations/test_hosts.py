"""What compat/hosts.py assumes of the hosts. Start here when a new release of one fails."""

import json
import re

import accelerate
import diffusers
import peft
import torch
import transformers
from torch import nn

from fp8_fx.compat import hosts
from tests.models import tiny


def matching(patterns, names):
    return [name for name in names if any(re.search(pattern, name) for pattern in patterns)]


def test_offload_hooks_are_found_also_in_a_sequence():
    layer = nn.Linear(2, 2)
    assert not hosts.has_accelerate_hook(layer)
    accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.AlignDevicesHook("cpu"))
    assert hosts.has_accelerate_hook(layer) and not hosts.is_offloaded(layer)
    offloading = accelerate.hooks.AlignDevicesHook("cpu", offload=True)
    accelerate.hooks.add_hook_to_module(layer, offloading, append=True)
    assert hosts.is_offloaded(layer)


def test_what_generate_compiles_and_with_which_config():
    model = tiny.llama()
    assert hosts.default_compile_config(model) == transformers.CompileConfig()
    assert hosts.compiled_decode_step(model) is None
    step = model.get_compiled_call(transformers.CompileConfig(backend="eager", mode=None))
    assert hosts.compiled_decode_step(model) is step


def test_an_adapter_is_noticed():
    model = tiny.llama()
    assert not hosts.has_adapter(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert hosts.has_adapter(model)


def test_tensors_that_a_checkpoint_may_lack():
    config = transformers.BartConfig(
        vocab_size=8, d_model=16, encoder_layers=0, decoder_layers=0, max_position_embeddings=4
    )
    model = transformers.BartForConditionalGeneration(config)
    assert hosts.may_be_missing(model, "final_logits_bias")
    assert not hosts.may_be_missing(model, "model.shared.weight")


def test_a_model_is_built_in_a_dtype_and_names_what_stays_fp32():
    original = tiny.deepseek()
    model = hosts.build_from_config(type(original), original.config, dtype=torch.bfloat16)
    assert model.lm_head.weight.dtype == torch.bfloat16
    patterns = hosts.transformers_fp32_patterns(model, torch.bfloat16)
    in_fp32 = matching(patterns, model.state_dict())
    assert "model.layers.0.mlp.gate.e_score_correction_bias" in in_fp32
    assert all(".mlp.gate." in name for name in in_fp32)


def test_diffusers_names_what_stays_fp32():
    patterns = hosts.diffusers_fp32_patterns(diffusers.WanTransformer3DModel)
    names = ["blocks.0.scale_shift_table", "blocks.0.attn1.to_q.weight"]
    assert matching(patterns, names) == names[:1]


def test_what_placing_a_model_on_devices_must_respect():
    llama, flux = tiny.llama(), tiny.flux()
    assert hosts.unsplittable_classes(llama) == ["LlamaDecoderLayer"]
    assert "FluxTransformerBlock" in hosts.unsplittable_classes(flux)
    assert {"past_key_values", "cache"} & set(hosts.transformers_unmoved_arguments(llama))
    assert "feat_cache" in hosts.diffusers_unmoved_arguments(diffusers.AutoencoderKLWan)


def test_a_diffusers_config_names_its_class():
    config = json.loads(tiny.flux().to_json_string())
    assert config[hosts.DIFFUSERS_CLASS_KEY] == "FluxTransformer2DModel"
