"""`fp8-fx eval`: a language model's perplexity on a text, and how far it is from a reference."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import torch

from fp8_fx.accuracy.comparison import Comparison
from fp8_fx.api import compare
from fp8_fx.checkpoint import files, hub
from fp8_fx.checkpoint.producers import read_config
from fp8_fx.checkpoint.quant_config import Encoding
from fp8_fx.cli import texts
from fp8_fx.cli.lines import as_lines, line
from fp8_fx.integrations.pretrained import from_pretrained
from fp8_fx.model.defaults import is_pretrained

_TOO_FAR = 3  # the exit status. An error gives 1, and a wrong argument 2.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the hub, or a folder; it runs as it is stored")
    add("--text", type=Path, required=True, metavar="FILE", help="typical text, in UTF-8")
    add("--against", metavar="REFERENCE", help="usually the unquantized model")
    add("--json", type=Path, metavar="FILE", help="write the figures here too")
    add("--max-kl", type=float, metavar="LIMIT", help=f"exit with {_TOO_FAR} if the KL is larger")
    add("--max-tokens", type=int, default=8192, metavar="COUNT", help="default: %(default)s")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: each model's own")


def run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    with as_lines():
        _check(arguments)
        result = _evaluate(arguments, texts.read_text(arguments.text))
        print(result)
        if arguments.json:  # JSON has no infinity and no NaN.
            figures = result.to_dict().items()
            finite = {
                name: x if x is not None and math.isfinite(x) else None for name, x in figures
            }
            files.write_json(arguments.json, finite)
    if result.kl is not None and arguments.max_kl is not None and not result.kl <= arguments.max_kl:
        print(line(f"the KL is {result.kl:.4g}, over {arguments.max_kl:g}"), file=sys.stderr)
        sys.exit(_TOO_FAR)


def _check(arguments: argparse.Namespace) -> None:
    """All that the user typed, before any download."""
    if arguments.max_kl is not None and not (arguments.against and arguments.max_kl >= 0):
        raise ValueError("--max-kl needs --against, and a limit that is not negative.")
    if not 2 <= arguments.max_tokens <= texts.MAX_TOKENS:
        raise ValueError(f"--max-tokens must be from 2 to {texts.MAX_TOKENS}.")
    if (file := arguments.json) and (file.is_dir() or not file.parent.is_dir()):
        raise ValueError(f"--json must name a file in a folder that exists, not {file}.")
    if file and file.exists() and arguments.text.exists() and file.samefile(arguments.text):
        raise ValueError("--json names the text, which would be lost.")


def _evaluate(arguments: argparse.Namespace, text: str) -> Comparison:
    model = _load(arguments.model, arguments.dtype)
    tokenizer = texts.tokenizer_of(model)
    windows = texts.windows(model, tokenizer, text, arguments.max_tokens)
    if windows[0].numel() < 2:
        raise ValueError(f"{arguments.text} has fewer than two tokens, so nothing to predict.")
    reference = _load(arguments.against, arguments.dtype) if arguments.against else None
    if reference is not None:
        theirs = texts.tokenizer_of(reference)
        sizes = {one.config.get_text_config().vocab_size for one in (model, reference)}
        tokens = [one(text, verbose=False).input_ids for one in (tokenizer, theirs)]
        if len(sizes) > 1 or tokenizer.get_vocab() != theirs.get_vocab() or tokens[0] != tokens[1]:
            raise ValueError(
                f"{arguments.model} and {arguments.against} have different tokenizers or "
                "vocabularies, so their outputs cannot be compared."
            )
    return compare(model, reference, [{"input_ids": tokens} for tokens in windows])


def _load(name: str, dtype: str | None) -> Any:
    """As it is stored: an unquantized model stays so."""
    folder = hub.fetch(name, "", None, True, {})
    if (folder / hub.PIPELINE).exists():
        raise ValueError(f"{name} is a pipeline, and no language model. Use fp8_fx.compare.")
    quant = read_config(folder, {})
    encodings = [x for x in quant.targets.values() if isinstance(x, Encoding)] if quant else []
    has_no_scheme = any(x.packed and not x.packed.is_int8 for x in encodings)
    recipe = {"*": None} if quant is None or has_no_scheme else None
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = from_pretrained(name, recipe, dtype=dtype, device=device)
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not (is_pretrained(base) and base.can_generate()) or base.config.is_encoder_decoder:
        raise ValueError(
            f"{name} is a {type(base).__name__}, and no causal language model. Use fp8_fx.compare."
        )
    return model
