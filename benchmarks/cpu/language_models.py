"""A prompt and greedy decoding, against llama.cpp and torchao. Output heads are quantized too."""

import copy
import functools

import torch
import transformers
from torch import Tensor

import fp8_fx
from benchmarks.accuracy import TEST_TEXT
from benchmarks.cpu.llama_cpp_peer import LlamaCpp
from benchmarks.cpu.timing import make_wanted, median_seconds, print_table
from fp8_fx.accuracy.outputs import mean_kl

MODELS = {"llama": None, "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
_PROMPT, _NEW_TOKENS = 256, 64


class Transformers:
    def __init__(self, model: transformers.PreTrainedModel) -> None:
        self.model = model

    def logits(self, tokens: Tensor) -> Tensor:
        return self.model(tokens[None]).logits[0]

    def read_prompt(self, tokens: Tensor) -> None:
        """Uncompiled, as `generate` does it."""
        self.model(tokens[None], logits_to_keep=1)

    def generate(self, first: Tensor, count: int) -> None:
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        mask = torch.ones_like(first[None])
        self.model.generate(first[None], attention_mask=mask, pad_token_id=0, **options)


def run(part: str, only: str) -> None:
    model, tokens = _model_and_tokens(MODELS[part])
    makers = {
        "fp32": lambda: Transformers(model),
        "llama.cpp Q8_0": lambda: LlamaCpp(model, "Q8_0"),
        "llama.cpp Q4_0": lambda: LlamaCpp(model, "Q4_0"),
        "torchao, int8 weights in bf16": lambda: _torchao(model),
    }
    for scheme in ("int8", "rowwise", "nvfp4_weight_only"):
        makers[f"`{scheme}`"] = functools.partial(_ours, model, scheme)
    engines = make_wanted(makers, only)
    prompts, decodes = {}, {}
    for name, engine in engines.items():
        prompts[name] = functools.partial(engine.read_prompt, tokens)
        decodes[name] = functools.partial(engine.generate, tokens[:1], _NEW_TOKENS)
    prompt_times, decode_times = median_seconds(prompts, 5), median_seconds(decodes, 5)
    exact = engines["fp32"].logits(tokens)
    rows = {
        name: {
            "Prompt, tokens/s": f"{_PROMPT / prompt_times[name]:.0f}",
            "Decoding, tokens/s": f"{_NEW_TOKENS / decode_times[name]:.0f}",
            "KL": f"{mean_kl(exact, engine.logits(tokens)):.4f}",
        }
        for name, engine in engines.items()
    }
    print_table(MODELS[part] or "Six Llama blocks of width 2,048, random weights", rows)


def _model_and_tokens(name: str | None) -> tuple[transformers.PreTrainedModel, Tensor]:
    if name is None:
        config = transformers.LlamaConfig(
            num_hidden_layers=6,
            hidden_size=2048,
            intermediate_size=8192,
            num_key_value_heads=8,
            vocab_size=8192,
        )
        return transformers.LlamaForCausalLM(config).eval(), torch.randint(8192, (_PROMPT,))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = " ".join(TEST_TEXT.read_text().split()[:_PROMPT])
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    return model, torch.tensor(tokens[:_PROMPT])


def _ours(model: transformers.PreTrainedModel, scheme: str) -> Transformers:
    model = fp8_fx.quantize_(copy.deepcopy(model), {"*": scheme, "lm_head": scheme})
    return Transformers(fp8_fx.compile_generate(model, max_cache_len=2 * _NEW_TOKENS))


def _torchao(model: transformers.PreTrainedModel) -> Transformers:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = copy.deepcopy(model).bfloat16()
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    fp8_fx.compile_generate(model, max_cache_len=2 * _NEW_TOKENS)
    model.generation_config.compile_config.backend = "inductor"
    return Transformers(model)
