"""Peak memory of calibration beyond the model, by depth: `python -m benchmarks.accuracy_memory`.

It reads the resident set of a new process for each figure, so it needs Linux, and ignores a GPU.
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import fp8_fx
from benchmarks.loading import resident

NVFP4 = {"*": "nvfp4"}
TASKS: dict[str, Callable[..., Any]] = {
    "Calibration": lambda model, batches: fp8_fx.quantize_(model, NVFP4, batches),
    "GPTQ": lambda model, batches: fp8_fx.quantize_(model, NVFP4, batches, method="gptq"),
    "`suggest_recipe`": lambda model, batches: fp8_fx.suggest_recipe(model, batches[:1]),
}


def _llama(depth: int) -> Any:
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=depth, vocab_size=1024, **sizes)
    return transformers.LlamaForCausalLM(config)


def measure(task: str, depth: int) -> tuple[int, int]:
    """The bytes of the model, and how far the process's peak rises above where it began."""
    torch.manual_seed(0)
    batches = torch.randint(1024, (4, 1, 128)).unbind()
    TASKS[task](_llama(1), batches)  # Imports and libraries load only once.
    model = _llama(depth)
    size, before = sum(each.nbytes for each in model.parameters()), resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    TASKS[task](model, batches)
    return size, resident("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", nargs="+", type=int, default=[2, 8, 24])
    depths = parser.parse_args().depths
    # Otherwise malloc keeps freed tensors, and what the first run left hides part of the peak.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "CUDA_VISIBLE_DEVICES": ""}
    print(f"| Blocks | Model | {' | '.join(TASKS)} |\n|{' --: |' * (2 + len(TASKS))}")
    for depth in depths:
        peaks = []
        for task in TASKS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                size, peak = pool.submit(measure, task, depth).result()
            peaks.append(peak)
        cells = " | ".join(f"{each / 2**20:.0f} MiB" for each in (size, *peaks))
        print(f"| {depth} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
