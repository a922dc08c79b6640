"""From a text file to windows of tokens."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8_fx.checkpoint import hub

_WINDOW = 512  # tokens
MAX_TOKENS = 2**16
_MAX_CHARACTERS = 2**21  # more than those tokens take in any language


def read_text(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(_MAX_CHARACTERS)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error}. Save it as UTF-8.") from None
    if "\0" in text or not text.strip():
        raise ValueError(f"{file} is empty, or is not UTF-8 text.")
    return text.strip()


def tokenizer_of(model: Any) -> Any:
    import transformers

    # PEFT wraps a model that was saved with an adapter.
    source = hub.source_of(model.get_base_model() if hasattr(model, "get_base_model") else model)
    tokenizer = source and transformers.AutoTokenizer.from_pretrained(
        source, trust_remote_code=False
    )
    # Without its files, a tokenizer still loads, and knows nothing but its special tokens.
    if not tokenizer or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ValueError(f"{source or model.name_or_path} has no tokenizer, which a text needs.")
    return tokenizer


def windows(model: Any, tokenizer: Any, text: str, most: int = MAX_TOKENS) -> list[Tensor]:
    """The first `most` tokens, as batches of one sequence."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    window = min(_WINDOW, tokenizer.model_max_length, max(positions or 0, 0) or _WINDOW)
    tokens = tokenizer(text, verbose=False).input_ids[:most]
    return list(torch.tensor([tokens], dtype=torch.int64).split(window, dim=1))
