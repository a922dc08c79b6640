"""Small random models of real architectures."""

import torch
import transformers

_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 100,
    "initializer_range": 0.1,
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_DECODER)).eval()


def qwen2():
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**_DECODER)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj.bias"):
            parameter.data.normal_()
    return model


def gpt2():
    config = transformers.GPT2Config(
        n_embd=64, n_layer=2, n_head=4, vocab_size=100, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def vit():
    sizes = {
        key: value
        for key, value in _DECODER.items()
        if key not in ("vocab_size", "num_key_value_heads")
    }
    config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    return transformers.ViTModel(config, add_pooling_layer=False).eval()


def _mixture(name, **sizes):
    config = transformers.AutoConfig.for_model(name, **_DECODER | {"num_hidden_layers": 1} | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    return model


def mixtral():
    return _mixture("mixtral", num_local_experts=4)


def qwen_moe():
    sizes = {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 32}
    return _mixture("qwen2_moe", num_experts=24, num_experts_per_tok=2, **sizes)


def deepseek():
    ranks = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    routing = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    sizes = {"moe_intermediate_size": 144, "v_head_dim": 16, "num_key_value_heads": 4}
    return _mixture("deepseek_v3", first_k_dense_replace=0, **ranks, **routing, **sizes)


def gpt_oss():
    return _mixture("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16)


def granite_moe():
    return _mixture("granitemoe", num_local_experts=4, num_experts_per_tok=2)


def llama4():
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 96, "head_dim": 16}
    return _mixture("llama4_text", **sizes)


def dbrx():
    ffn = {"hidden_size": 64, "ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2}
    attention = {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0}
    config = transformers.DbrxConfig(
        d_model=64, n_heads=4, n_layers=1, vocab_size=100, initializer_range=0.1,
        ffn_config=ffn, attn_config=attention,
    )  # fmt: skip
    return transformers.DbrxForCausalLM(config).eval()


def jetmoe():
    config = transformers.JetMoeConfig(
        hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_key_value_heads=2,
        kv_channels=16, num_local_experts=4, vocab_size=100, initializer_range=0.1,
    )  # fmt: skip
    return transformers.JetMoeForCausalLM(config).eval()


def flux():
    import diffusers

    return diffusers.FluxTransformer2DModel(
        patch_size=1, in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=4, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    ).eval()  # fmt: skip


def flux_inputs():
    return {
        "hidden_states": torch.randn(1, 6, 4),
        "encoder_hidden_states": torch.randn(1, 3, 32),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randn(6, 3),
        "txt_ids": torch.randn(3, 3),
    }


def tokenizer():
    """It knows the words "w1" to "w99"."""
    import tokenizers

    words = {f"w{number}": number for number in range(100)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="w0", pad_token="w0"
    )


def tokens():
    return torch.randint(1, 100, (2, 5))


def flux_ends(model):
    """The weights outside Flux's blocks, which stay unquantized by default."""
    return [weight for name, weight in model.named_parameters() if "_blocks." not in name]


def heads(model):
    return [model.lm_head.weight] if hasattr(model, "lm_head") else []


def sharded_by_transformers(folder, experts=False):
    """On each of two ranks. The default plans of some versions leave experts whole."""
    from transformers.distributed import DistributedConfig

    plan = {
        "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
        "model.layers.*.mlp.experts.down_proj": "rowwise",
        "model.layers.*.mlp.experts": "moe_tp_experts",
    }
    config = DistributedConfig(tp_size=2, tp_plan=plan if experts else "auto")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
