"""Many of transformers' architectures, through compile, `quantize_`, save and load."""

import copy
import re
import warnings

import pytest
import torch
import transformers

import fp8_fx
from fp8_fx.weights.tensor import FP8Weight
from tests.checkpoint.helpers import bits
from tests.helpers import compiled, distance

pytestmark = pytest.mark.slow

# Each config takes those of these that it has.
SMALL = {
    64: "hidden_size d_model n_embd word_embed_proj_dim embedding_size embed_dim",
    96: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "intermediate_size_mlp ffn_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    16: "head_dim d_kv kv_channels rotary_dim image_size",
    8: "patch_size",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers num_experts_per_tok",
    1: "first_k_dense_replace n_group topk_group",
    100: "vocab_size",
    0: "pad_token_id bos_token_id eos_token_id decoder_start_token_id",
}
LATENT = {
    "q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
    "v_head_dim": 16, "head_dim": 8,
}  # fmt: skip
SPECIAL = {
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "distilbert": {"dim": 64},
    "jetmoe": {"num_key_value_heads": 2},
    "dbrx": {
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_num_experts": 4},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0},
    },
}
FAMILIES = {
    "AutoModelForCausalLM": "llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 "
    "granite cohere stablelm starcoder2 glm4 smollm3 gpt2 gptj gpt_neox gpt_bigcode opt bloom "
    "falcon mpt mixtral qwen2_moe qwen3_moe olmoe phimoe granitemoe glm4_moe deepseek_v2 "
    "deepseek_v3 gpt_oss llama4_text dbrx jetmoe",
    "AutoModelForMaskedLM": "bert roberta distilbert electra modernbert deberta-v2",
    "AutoModelForSeq2SeqLM": "t5 bart",
    "AutoModel": "vit dinov2 clip_vision_model siglip_vision_model",
}
ARCHITECTURES = {name: auto for auto, names in FAMILIES.items() for name in names.split()}
LOOPS = ("dbrx", "jetmoe")  # Dynamo cannot trace their experts, so they need `quantize_`.
# By name alone, so that a layer which the package fails to see counts against it.
NO_LINEARS = re.compile(
    r"embed|wte|wpe|shared\.weight|relative_attention|probe|bias$"
    r"|lm_head|decoder\.weight|vocab_projector|router|gate\.weight"
)


def build(name):
    kind = transformers.CONFIG_MAPPING[name]
    known = {*kind().to_dict(), *kind.attribute_map}
    sizes = {key: size for size, keys in SMALL.items() for key in keys.split() if key in known}
    config = kind(**sizes | SPECIAL.get(name, {}))
    return getattr(transformers, ARCHITECTURES[name]).from_config(config).eval()


def inputs_of(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    tokens = torch.randint(1, 100, (2, 24))  # enough to reach every expert
    keys = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return dict.fromkeys(keys, tokens)


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_an_architecture(name, tmp_path):
    original = build(name)
    inputs = inputs_of(original)
    exact = original(**inputs)[0]
    model = fp8_fx.quantize_(copy.deepcopy(original))
    expected = model(**inputs)[0]
    rounding = distance(expected, exact)
    assert 0 < rounding < 0.2

    linears = [y for x, y in model.named_parameters() if y.ndim > 1 and not NO_LINEARS.search(x)]
    if name == "t5":  # It lists `wo` in _keep_in_fp32_modules.
        kept = {id(y) for x, y in model.named_parameters() if x.endswith(".wo.weight")}
        linears = [each for each in linears if id(each) not in kept]
    converted = sum(each.numel() for each in linears if isinstance(each, FP8Weight))
    assert converted >= 0.98 * sum(each.numel() for each in linears)
    layers = fp8_fx.report(model).layers.values()
    assert not [each.name for each in layers if "dequantized" in (each.reason or "")]
    # Fusions round in another order, and that moves a few codes.
    for each in (model,) if name in LOOPS else (model, original):
        torch.compiler.reset()
        assert distance(compiled(each)(**inputs)[0], expected) < rounding / 3

    original.save_pretrained(tmp_path / "original")
    assert bits(fp8_fx.from_pretrained(tmp_path / "original")) == bits(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fp8_fx.save(model, tmp_path)
    loaded = fp8_fx.from_pretrained(tmp_path)
    assert bits(loaded) == bits(model) and torch.equal(loaded(**inputs)[0], expected)

    if any("told to refuse" in str(each.message) for each in caught):
        with pytest.raises(ValueError, match=r"needs fp8_fx\.from_pretrained"):
            type(model).from_pretrained(tmp_path)
    elif name == "dinov2":  # transformers 5.27 fails on any compressed-tensors file of it.
        with pytest.raises(ValueError, match="source keys"):
            type(model).from_pretrained(tmp_path)
    else:  # transformers rounds the inputs in its own way.
        assert distance(type(model).from_pretrained(tmp_path)(**inputs)[0], exact) < 2 * rounding
