"""Work grows in proportion to a model's depth. It is counted, because times are noisy."""

import cProfile
import pstats
from collections import Counter

import transformers

import fp8_fx
from tests.checkpoint.helpers import settings


def deep_model(layers):
    """With a gate of one output in each layer, which looks like a head, and with experts."""
    config = transformers.Qwen2MoeConfig(
        num_hidden_layers=layers, hidden_size=16, intermediate_size=16, moe_intermediate_size=16,
        shared_expert_intermediate_size=16, num_attention_heads=2, num_key_value_heads=2,
        num_experts=2, num_experts_per_tok=1, vocab_size=16,
    )  # fmt: skip
    return transformers.Qwen2MoeForCausalLM(config)


def calls_by_function(layers, folder):
    model, blank = deep_model(layers), deep_model(layers)
    with cProfile.Profile() as profile:
        fp8_fx.report(fp8_fx.quantize_(model))
        fp8_fx.save(model, folder / str(layers))
        fp8_fx.load(blank, folder / str(layers))
    assert len(settings(blank)) == 9 * layers
    counts = pstats.Stats(profile).stats
    return Counter({function: calls for function, (_, calls, *_) in counts.items()})


def test_no_function_is_called_quadratically_often(tmp_path):
    calls_by_function(1, tmp_path)  # imports and caches
    shallow, deep = (calls_by_function(layers, tmp_path) for layers in (4, 16))
    # Four times the layers make four times the calls, or sixteen times.
    steep = {name: calls for name, calls in deep.items() if calls > 1000 + 6 * shallow[name]}
    assert not steep
