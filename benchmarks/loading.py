"""Peak memory while an unquantized checkpoint is quantized on loading. It needs Linux.

python -m benchmarks.loading
"""

import argparse
import multiprocessing
import re
import tempfile
from pathlib import Path

import torch
import transformers

import fp8_fx

# TinyLlama's layers
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}


def write_checkpoint(folder: Path, **sizes: int) -> None:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.copy_(torch.randn(parameter.shape[-1]) / 50)
    model.save_pretrained(folder)


def resident(field: str) -> int:
    """Bytes in memory, including mapped pages of files."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def size_of(module: torch.nn.Module) -> int:
    return sum(getattr(each, "packed", each).nbytes for each in module.parameters())


def measure(folder: Path, scheme: str) -> None:
    fp8_fx.from_pretrained(folder / "small", {"*": scheme})  # Imports are not part of loading.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    model = fp8_fx.from_pretrained(folder / "large", {"*": scheme})
    peak = resident("VmHWM") - before
    layer = sum(each.numel() * each.itemsize for each in model.model.layers[0].parameters())
    sizes = {
        "checkpoint": (folder / "large" / "model.safetensors").stat().st_size,
        "quantized model": size_of(model),
        "one bf16 layer": layer,
        "peak": peak,
    }
    print(f"{scheme}:", ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in sizes.items()))
    if peak > size_of(model) + 2 * layer:
        raise SystemExit("The peak exceeds the quantized model plus two layers.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--scheme", default="rowwise")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        small = SIZES | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
        write_checkpoint(folder / "small", num_hidden_layers=1, **small)
        write_checkpoint(folder / "large", num_hidden_layers=arguments.layers, **SIZES)
        # A new process has no freed memory to reuse unseen.
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=measure, args=(folder, arguments.scheme))
        process.start()
        process.join()
    raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
