"""Peak memory while an unquantized checkpoint is loaded, or converted on disk. It needs Linux.

python -m benchmarks.loading
python -m benchmarks.loading --layers 48 --stream 500MB
"""

import argparse
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import fp8_fx
from fp8_fx import cli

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


def peak_of(run: Callable[[Path], Any], folder: Path) -> tuple[int, Any]:
    run(folder / "small")  # Imports are not part of loading.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    result = run(folder / "large")
    return resident("VmHWM") - before, result


def loaded(folder: Path, scheme: str) -> tuple[dict[str, int], int]:
    """The sizes to print, and the most that the peak may be."""
    peak, model = peak_of(lambda each: fp8_fx.from_pretrained(each, {"*": scheme}), folder)
    size = model.get_memory_footprint()
    layer = sum(each.numel() * each.itemsize for each in model.model.layers[0].parameters())
    return {"quantized model": size, "one bf16 layer": layer, "peak": peak}, size + 2 * layer


def streamed(folder: Path, scheme: str, shard_size: str) -> tuple[dict[str, int], int]:
    options = [str(folder / "out"), "--scheme", scheme, "--max-shard-size", shard_size]
    peak, _ = peak_of(lambda each: cli.main(["quantize", str(each), *options]), folder)
    shard = max(each.stat().st_size for each in (folder / "out").glob("*.safetensors"))
    tensor = 2 * SIZES["vocab_size"] * SIZES["hidden_size"]
    return {"largest shard": shard, "largest tensor": tensor, "peak": peak}, shard + 2 * tensor


def measure(folder: Path, scheme: str, shard_size: str | None) -> None:
    sizes, limit = streamed(folder, scheme, shard_size) if shard_size else loaded(folder, scheme)
    sizes = {"checkpoint": (folder / "large" / "model.safetensors").stat().st_size} | sizes
    print(f"{scheme}:", ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in sizes.items()))
    if sizes["peak"] > limit:
        raise SystemExit(f"The peak exceeds {limit / 1e6:.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--scheme", default="rowwise")
    parser.add_argument("--stream", metavar="SHARD_SIZE", help="measure `fp8-fx quantize`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        small = SIZES | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
        write_checkpoint(folder / "small", num_hidden_layers=1, **small)
        write_checkpoint(folder / "large", num_hidden_layers=arguments.layers, **SIZES)
        # A new process has no freed memory to reuse unseen.
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=measure, args=(folder, arguments.scheme, arguments.stream))
        process.start()
        process.join()
    raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
