"""Print the tables of docs/accuracy.md: `python -m benchmarks.accuracy`."""

import argparse
import copy
import functools
import re
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import fp8_fx
from fp8_fx.formats.schemes import SCHEMES

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXTS = Path("/usr/share/common-licenses")
TEST_TEXT = TEXTS / "GPL-3"
LENGTH = 512


class Method(NamedTuple):
    scheme: str
    calibrated: bool = False
    suggested: bool = False
    gptq: bool = False
    bits: float | None = None


def _ways(label: str, plain: Method) -> dict[str, Method]:
    return {
        label: plain,
        f"{label}, calibrated": plain._replace(calibrated=True),
        f"{label}, GPTQ": plain._replace(calibrated=True, gptq=True),
    }


_RECIPES = {f"`{name}`": Method(name) for name in SCHEMES} | {
    "`keep=3`": Method("rowwise", suggested=True),
    "`bits=6`": Method("rowwise", suggested=True, bits=6),
}
METHODS = {label: way for each in _RECIPES.items() for label, way in _ways(*each).items()}


class Bench:
    """One language model, with its exact outputs."""

    kind: Any = transformers.AutoModelForCausalLM

    def __init__(
        self, name: str, test_text: Path = TEST_TEXT, calibration_text: Path | None = None
    ) -> None:
        """By default, it calibrates on the language reference that comes with Python."""
        self.model = self.kind.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        text = calibration_text.read_text() if calibration_text else " ".join(topics.values())
        self.test, self.calibration = self.inputs(test_text.read_text(), text)
        self.recipes: dict[Any, dict[str, Any]] = {}

    def inputs(self, test_text: str, calibration_text: str) -> tuple[list[Any], list[Any]]:
        def rows(text: str) -> Tensor:
            words = " ".join(text.split())
            tokens = self.tokenizer(words, return_tensors="pt", verbose=False).input_ids[0]
            return tokens[: len(tokens) // LENGTH * LENGTH].view(-1, 1, LENGTH)

        return list(rows(test_text)[:8]), _spread(list(rows(calibration_text)), 16)

    def kl(self, model: nn.Module) -> float:
        return fp8_fx.compare(model, self.model, self.test).kl

    def figure(self, model: nn.Module) -> str:
        return f"{self.kl(model):.4f}"

    def quantized(self, method: Method) -> nn.Module:
        model, recipe = copy.deepcopy(self.model), {"*": method.scheme}
        if method.suggested:
            key = method.scheme, method.bits
            if key not in self.recipes:
                configured = fp8_fx.configure(model, recipe)
                batches = _spread(self.calibration, 4)
                self.recipes[key] = fp8_fx.suggest_recipe(configured, batches, bits=method.bits)
            recipe = self.recipes[key]
        batches = self.calibration if method.calibrated else None
        return fp8_fx.quantize_(model, recipe, batches, method="gptq" if method.gptq else None)


class EmbeddingBench(Bench):
    """A sentence encoder. Its figure is the mean cosine between its embeddings and the exact."""

    kind = transformers.AutoModel

    def inputs(self, test_text: str, calibration_text: str) -> tuple[list[Any], list[Any]]:
        def batches(text: str, count: int) -> list[Any]:
            sentences = _spread(" ".join(text.split()).split(". "), 16 * count)
            options = {"padding": True, "truncation": True, "max_length": 128}
            return [
                self.tokenizer(sentences[start::count], return_tensors="pt", **options)
                for start in range(count)
            ]

        return batches(test_text, 8), batches(calibration_text, 16)

    def figure(self, model: nn.Module) -> str:
        pooled = (functools.partial(_embeddings, encoder) for encoder in (model, self.model))
        return f"{fp8_fx.compare(*pooled, self.test).cosine:.5f}"


def _embeddings(encoder: nn.Module, **inputs: Tensor) -> Tensor:
    return (encoder(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)


def _spread(items: list[Any], count: int) -> list[Any]:
    return items[:: max(len(items) // count, 1)][:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--embeddings", action="store_true", help="for sentence encoders")
    parser.add_argument("--test-text", type=Path, default=TEST_TEXT)
    parser.add_argument("--calibration-text", type=Path)
    parser.add_argument("--rows", default="", help="a regular expression for their labels")
    arguments = parser.parse_args()
    methods = {label: each for label, each in METHODS.items() if re.search(arguments.rows, label)}
    cells: dict[str, list[str]] = {label: [] for label in methods}
    for name in arguments.models:
        kind = EmbeddingBench if arguments.embeddings else Bench
        bench = kind(name, arguments.test_text, arguments.calibration_text)
        for label, method in methods.items():
            wall, cpu = time.perf_counter(), time.process_time()
            model = bench.quantized(method)
            took = f"{time.perf_counter() - wall:.0f} s, {time.process_time() - cpu:.0f} s of CPU"
            cells[label].append(bench.figure(model))
            print(name, label, cells[label][-1], f"({took})", file=sys.stderr, flush=True)

    headings = [name.rpartition("/")[2] for name in arguments.models]
    table = [["Method", *headings], ["---", *["--:"] * len(headings)]]
    for row in table + [[label, *figures] for label, figures in cells.items()]:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
