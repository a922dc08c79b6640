"""Build the stand-in for the torch that is installed, and make a process load it."""

import importlib.metadata
import os
import re
import subprocess
import sysconfig
from pathlib import Path

SITE = Path(sysconfig.get_path("purelib"))
SOURCES = sorted(Path(__file__).with_name("driver").glob("*.c"))
CUDA_HEADERS = SITE / "nvidia/cu13/include"
TRITON_BACKEND = SITE / "triton/backends/nvidia"
TORCH_LIBRARIES = [
    SITE / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")
]


def obstacle():
    """Why the stand-in cannot be built here, or None."""
    if all(path.exists() for path in (CUDA_HEADERS, TRITON_BACKEND, *TORCH_LIBRARIES)):
        return None
    version = importlib.metadata.version("torch")
    return f"the stand-in driver needs Triton and a CUDA 13 build of torch, not {version}"


def _symbols(*arguments):
    listing = subprocess.check_output(["nm", "--format=just-symbols", *arguments], text=True)
    return {symbol.partition("@")[0] for symbol in listing.split()}


def _wanted_calls():
    """All that torch links to in CUDA's runtime and cuBLAS, and all of the driver's functions."""
    imported = _symbols("--dynamic", "--undefined-only", *TORCH_LIBRARIES)
    calls = {name for name in imported if name.startswith(("cuda", "__cuda", "cublas"))}
    return calls | set(re.findall(r"\bcu[A-Z]\w+", (CUDA_HEADERS / "cuda.h").read_text()))


def build(folder):
    """Write `libcuda.so.1` into `folder`."""
    headers = [f"-I{CUDA_HEADERS}", f"-I{TRITON_BACKEND / 'include'}"]
    compile_only = ["gcc", "-O1", "-Wall", "-fPIC", "-c", *headers, *SOURCES]
    subprocess.run(compile_only, cwd=folder, check=True)
    objects = [folder / source.with_suffix(".o").name for source in SOURCES]
    undefined = sorted(_wanted_calls() - _symbols("--defined-only", *objects))
    (folder / "no_ops.c").write_text(
        "".join(f"int {name}() {{ return 0; }}\n" for name in undefined)
    )
    link = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run([*link, *objects, "no_ops.c", "-ldl", "-pthread"], cwd=folder, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def environment(folder):
    """For a process that is to run on the stand-in in `folder`."""
    inherited = {
        name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"
    }
    return inherited | {
        "STAND_IN_DRIVER": str(folder),
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_INTERPRET": "0",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # Nothing stands in for cuDNN.
        # Choices that come from made-up timings must not reach a real run. Builds may.
        "FP8_FX_CACHE_DIR": str(folder / "fp8_fx"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache")),
    }
