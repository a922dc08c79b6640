"""Time the CPU's kernels beside fp32, bf16 and torchao's int8: `python -m benchmarks.cpu`."""

import argparse
import copy
import functools
import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import fp8_fx
from fp8_fx.formats.schemes import SCHEMES


def _torchao(model: nn.Module) -> nn.Module:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model.bfloat16(), Int8WeightOnlyConfig(set_inductor_config=False))
    return model


def contenders(model: nn.Module, schemes: list[str]) -> dict[str, nn.Module]:
    makers: dict[str, Callable[[nn.Module], nn.Module]] = {
        "fp32": lambda x: x,
        "bf16": nn.Module.bfloat16,
    }
    if importlib.util.find_spec("torchao"):
        makers["torchao int8"] = _torchao
    makers |= {name: functools.partial(fp8_fx.quantize_, recipe={"*": name}) for name in schemes}
    return {name: make(copy.deepcopy(model)) for name, make in makers.items()}


def print_row(label: str, runs: dict[str, Callable[[], Any]], rounds: int) -> None:
    """Median speed-ups over fp32. Contenders take turns, in a new order each round."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):  # The first round warms up.
        for name in random.sample(list(runs), len(runs)):
            start = time.perf_counter()
            runs[name]()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    cells = [f"{name} {medians['fp32'] / seconds:.2f}×" for name, seconds in medians.items()]
    print(f"{label}: fp32 takes {medians['fp32'] * 1e3:.1f} ms; {', '.join(cells[1:])}", flush=True)


def layers(schemes: list[str], counts: list[int]) -> None:
    """Compiled chains of 2048 × 2048 linears, whose FP8 weights are far larger than the caches."""
    torch._dynamo.config.recompile_limit = 256
    chain = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(32)))
    models = contenders(chain, schemes)
    for M in counts:
        runs = {}
        for name, model in models.items():
            backend = "fp8_fx" if name in SCHEMES else "inductor"
            x = torch.randn(M, 2048, dtype=model[0].bias.dtype)
            runs[name] = functools.partial(torch.compile(model, backend=backend, dynamic=False), x)
        print_row(f"32 layers, {M} tokens", runs, 15 if M < 16 else 3)


def generation(name: str) -> None:
    """Eager, as the README sets it up."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)(
        "The capital of France is", return_tensors="pt"
    )
    options = {**prompt, "min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False}
    models = contenders(model, ["rowwise", "weight_only", "nvfp4_weight_only"])
    runs = {key: functools.partial(each.generate, **options) for key, each in models.items()}
    print_row(f"{name}, 32 new tokens", runs, 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", default=list(SCHEMES))
    parser.add_argument("--tokens", nargs="*", type=int, default=[1, 8, 256])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or '' for none"
    )
    arguments = parser.parse_args()
    with torch.no_grad():
        if arguments.tokens:
            layers(arguments.schemes, arguments.tokens)
        if arguments.model:
            generation(arguments.model)
