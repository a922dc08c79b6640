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


def tokens():
    return torch.randint(1, 100, (2, 5))


def heads(model):
    return [model.lm_head.weight] if hasattr(model, "lm_head") else []
