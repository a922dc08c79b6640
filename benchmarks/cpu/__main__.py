"""`python -m benchmarks.cpu`. A peer that is not installed is left out: `make cpu-peers` adds all.

All contenders get torch's number of threads, which OMP_NUM_THREADS sets.
"""

import argparse
import importlib.util

import torch

from benchmarks.cpu import encoders, language_models, layers
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels.cpu import build

PARTS = ("layers", *encoders.MODELS, *language_models.MODELS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="", help="a pattern for the contenders beside fp32")
    parser.add_argument("--schemes", nargs="+", default=list(SCHEMES), help="of the layers")
    parser.add_argument("--sizes", nargs="+", type=int, default=[768, 2048], help="of the layers")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 256, 4096])
    arguments = parser.parse_args()

    instructions = build.instructions(build.load_kernels(Setting().weight_format))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {' '.join(instructions)}")
    for peer in ("llama_cpp", "onnxruntime", "torchao"):
        if importlib.util.find_spec(peer) is None:
            print(f"{peer} is not installed, and is left out.")
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    for part in arguments.parts:
        torch.manual_seed(0)
        if part == "layers":
            layers.run(arguments.schemes, arguments.sizes, arguments.tokens)
        elif part in encoders.MODELS:
            encoders.run(part, arguments.only)
        else:
            language_models.run(part, arguments.only)


if __name__ == "__main__":
    with torch.no_grad():
        main()
