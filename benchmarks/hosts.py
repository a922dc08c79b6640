"""Whole models of transformers and diffusers, with random weights, set up as the README says."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cells import DEVICE, Cell, Work
from benchmarks.contenders import CONTENDERS

PROMPT = NEW_TOKENS = 128
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
# Qwen3-30B-A3B with 12 of its 48 layers, so that several contenders fit on one card.
QWEN3_MOE = LLAMA_8B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "head_dim": 128,
    "num_key_value_heads": 4,
    "num_hidden_layers": 12,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151_936,
}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
_TINY_MOE = {"head_dim": 8, "num_experts": 8, "moe_intermediate_size": 32}


def _linears(model: nn.Module) -> int:
    return sum(x.weight.numel() for x in model.modules() if isinstance(x, nn.Linear))


class _Overrun(Exception):
    """On the stand-in driver, some versions of `generate` never read that they are done."""


def generate(model: Any, prompt: Tensor, steps: int) -> None:
    def check_length(tokens: Tensor, scores: Tensor) -> Tensor:
        if tokens.shape[1] >= prompt.shape[1] + steps:
            raise _Overrun
        return scores

    with contextlib.suppress(_Overrun):
        model.generate(
            prompt,
            min_new_tokens=steps,
            max_new_tokens=steps,
            do_sample=False,
            pad_token_id=0,
            logits_processor=[check_length],
        )


def generate_cells(
    label: str, fields: dict[str, Any], name: str, small: bool = False
) -> Iterator[Cell]:
    import transformers

    if small:
        fields = fields | _TINY | (_TINY_MOE if "num_experts" in fields else {})
    config = transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    stacked = sum(each.numel() for each in model.parameters() if each.ndim == 3)
    active = stacked * fields.get("num_experts_per_tok", 0) // fields.get("num_experts", 1)
    head, steps = model.lm_head.weight.numel(), 2 if small else NEW_TOKENS
    weights = _linears(model) - head + active
    work = Work(weights * steps, 2 * weights * (PROMPT + steps), 2 * head * steps)

    convert, arguments = CONTENDERS[name]
    convert(model)
    options = {**arguments.get("options", {}), "triton.cudagraphs": True}
    compiling = transformers.CompileConfig(
        backend=arguments.get("backend", "inductor"), mode=None, options=options
    )
    model.generation_config.update(cache_implementation="static", compile_config=compiling)
    prompt = torch.randint(config.vocab_size, (1, PROMPT), device=DEVICE)
    run = functools.partial(generate, model, prompt, steps)
    yield Cell({"model": f"{label}, generate"}, 1, {name: run}, work, captured=False)


def flux_cells(name: str, small: bool = False) -> Iterator[Cell]:
    """One step of FLUX.1 at 1024 × 1024: 4,096 image tokens and 512 of text."""
    import diffusers

    tiny = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    torch.set_default_dtype(torch.bfloat16)
    model = diffusers.FluxTransformer2DModel(**tiny if small else {}).eval()
    image, text = (6, 3) if small else (4096, 512)
    inputs = {
        "hidden_states": torch.randn(1, image, 64),
        "encoder_hidden_states": torch.randn(1, text, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.zeros(image, 3),
        "txt_ids": torch.zeros(text, 3),
    }
    torch.set_default_dtype(torch.float32)
    # Each token meets 12 squares of the width in a block, and attends to all others.
    width, tokens = model.inner_dim, image + text
    blocks = len(model.transformer_blocks) + len(model.single_transformer_blocks)
    work = Work(_linears(model), blocks * tokens * (24 * width**2 + 4 * tokens * width))

    convert, arguments = CONTENDERS[name]
    convert(model)
    model.compile_repeated_blocks(fullgraph=True, **arguments)
    yield Cell(
        {"model": "Flux, 1024²"}, 1, {name: lambda: model(**inputs).sample}, work, captured=False
    )
