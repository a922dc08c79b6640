"""Make transformers' `generate` compile its decode step, on any device."""

from typing import TypeVar

from torch import nn

from fp8_fx.compat import hosts

Model = TypeVar("Model", bound=nn.Module)


def compile_generate(model: Model, max_cache_len: int) -> Model:
    """Make a transformers model's `generate` compile its decode step with this backend.

    transformers does that by itself only on a GPU. This gives `model.generation_config` a static
    cache and a `compile_config`, which on a GPU uses CUDA graphs. Prompts still run uncompiled.

    Args:
        model: Convert it and move it to its device first.
        max_cache_len: The longest prompt and answer together. Each step attends over all of it,
            and a longer request compiles the step again.

    Returns:
        `model`.

    Raises:
        TypeError: The model cannot generate.
        ValueError: `max_cache_len` is no positive whole number.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2)).eval()
        >>> model = fp8_fx.compile_generate(fp8_fx.quantize_(model), max_cache_len=16)
        >>> tokens = model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=3, pad_token_id=0)
        >>> len(fp8_fx.report(model).graphs)
        1
    """
    config = getattr(model, "generation_config", None)
    if config is None:
        raise TypeError(f"A {type(model).__name__} is no transformers model that can generate.")
    if type(max_cache_len) is not int or max_cache_len < 1:
        raise ValueError(
            f"max_cache_len is a number of tokens, such as 256, not {max_cache_len!r}."
        )
    from transformers import CompileConfig

    is_on_gpu = any(weight.is_cuda for weight in model.parameters())
    compiling = CompileConfig(backend="fp8_fx", mode="reduce-overhead" if is_on_gpu else "default")
    hosts.compile_on_any_device(compiling)
    config.update(
        cache_implementation="static", max_cache_len=max_cache_len, compile_config=compiling
    )
    return model
