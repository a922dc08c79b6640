"""Print the table of docs/accuracy.md: `python -m benchmarks.accuracy`."""

import argparse
import copy
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn

import fp8_fx
from fp8_fx.accuracy.outputs import mean_kl
from fp8_fx.formats.schemes import SCHEMES

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXTS = Path("/usr/share/common-licenses")
TEST_TEXT, CALIBRATION_TEXT = TEXTS / "GPL-3", TEXTS / "Apache-2.0"
LENGTH = 512


class Method(NamedTuple):
    scheme: str
    calibrated: bool = False
    suggested: bool = False


METHODS = {
    "`rowwise`": Method("rowwise"),
    "`rowwise`, calibrated": Method("rowwise", calibrated=True),
    "`rowwise`, calibrated, with `suggest_recipe`": Method("rowwise", True, True),
    "`tensorwise`": Method("tensorwise"),
    "`tensorwise`, calibrated": Method("tensorwise", calibrated=True),
    "`blockwise`": Method("blockwise"),
    "`weight_only`": Method("weight_only"),
    "`nvfp4`": Method("nvfp4"),
    "`nvfp4`, calibrated": Method("nvfp4", calibrated=True),
    **{f"`{name}`": Method(name) for name in SCHEMES if name.startswith(("int8", "mx"))},
}


class Bench:
    """One model, with its exact logits."""

    def __init__(
        self, name: str, test_text: Path = TEST_TEXT, calibration_text: Path = CALIBRATION_TEXT
    ) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)

        def rows(text: Path, count: int) -> list[Tensor]:
            words = " ".join(text.read_text().split())
            tokens = tokenizer(words, return_tensors="pt", verbose=False).input_ids
            return list(tokens[0, : count * LENGTH].view(count, 1, LENGTH))

        self.test, self.calibration = rows(test_text, 8), rows(calibration_text, 2)
        self.exact = [_logits(self.model, row) for row in self.test]

    def kl(self, model: nn.Module) -> float:
        pairs = zip(self.exact, self.test, strict=True)
        return sum(mean_kl(exact, _logits(model, row)) for exact, row in pairs) / len(self.test)

    def quantized(self, method: Method) -> nn.Module:
        model, recipe = copy.deepcopy(self.model), {"*": method.scheme}
        if method.suggested:
            recipe = fp8_fx.suggest_recipe(fp8_fx.configure(model, recipe), self.calibration)
            print(recipe, file=sys.stderr)
        return fp8_fx.quantize_(model, recipe, self.calibration if method.calibrated else None)


@torch.no_grad()
def _logits(model: nn.Module, row: Tensor) -> Tensor:
    return model(row, use_cache=False).logits[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--test-text", type=Path, default=TEST_TEXT)
    parser.add_argument("--calibration-text", type=Path, default=CALIBRATION_TEXT)
    parser.add_argument("--rows", default="", help="a regular expression for their labels")
    arguments = parser.parse_args()
    methods = {label: each for label, each in METHODS.items() if re.search(arguments.rows, label)}
    cells: dict[str, list[str]] = {label: [] for label in methods}
    for name in arguments.models:
        bench = Bench(name, arguments.test_text, arguments.calibration_text)
        for label, method in methods.items():
            cells[label].append(f"{bench.kl(bench.quantized(method)):.4f}")
            print(name, label, cells[label][-1], file=sys.stderr, flush=True)

    headings = [name.rpartition("/")[2] for name in arguments.models]
    table = [["Method", *headings], ["---", *["--:"] * len(headings)]]
    for row in table + [[label, *figures] for label, figures in cells.items()]:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
