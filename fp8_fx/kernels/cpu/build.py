"""Build `kernels.cpp` for one format and for this processor, and keep the result."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from fp8_fx.formats.format import Format
from fp8_fx.kernels.cache import cache_folder, store_file

_FOLDER = Path(__file__).parent
FLAGS = (
    "-O3",
    "-march=native",
    "-std=c++17",
    "-fopenmp",
    "-ffp-contract=off",  # Contracting a product and a sum would change how inputs round.
    "-fno-trapping-math",
    "-fno-strict-aliasing",  # The same memory holds floats, words and vectors of either.
    "-fno-math-errno",
)
_DIGEST_BYTES = hashlib.sha256().digest_size


class BuildError(Exception):
    """There is no compiler, or it failed."""


@functools.cache
def load_kernels(format: Format, flags: tuple[str, ...] = FLAGS) -> ctypes.CDLL:
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]  # such as "ccache g++"
        command = [*compiler, *flags, *_defines(format)]
        return _load_or_build(command, cache_folder() / f"{_build_key(command, flags)}.so")
    except subprocess.CalledProcessError as error:
        raise BuildError(error.stderr.decode(errors="replace")[-500:]) from None
    except (OSError, ValueError) as error:
        raise BuildError(str(error)) from None


def instructions(kernels: ctypes.CDLL) -> list[str]:
    """What a build multiplies with: "portable", "avx2" or "avx512", and any extensions."""
    kernels.instructions.restype = ctypes.c_char_p
    return kernels.instructions().decode().split()


def _defines(format: Format) -> list[str]:
    values = {
        "CODE": format.code.name.upper(),
        "BLOCK_SCALE": format.block_scale.name.upper() if format.block_scale else "NONE",
        "BLOCK_SIZE": format.block_size,
        "POWER_OF_TWO": int(format.has_power_of_two_scales),
    }
    return [f"-D{name}={value}" for name, value in values.items()]


def _build_key(command: list[str], flags: tuple[str, ...]) -> str:
    """The macros name the compiler and this CPU's features, in case machines share the cache."""
    list_macros = [*command, "-dM", "-E", "-xc++", os.devnull]
    macros = subprocess.run(list_macros, capture_output=True, check=True).stdout.splitlines()
    sources = sorted([*_FOLDER.glob("*.cpp"), *_FOLDER.glob("*.h")])
    parts = [*sorted(macros), repr(flags).encode(), *map(Path.read_bytes, sources)]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _load_or_build(command: list[str], file: Path) -> ctypes.CDLL:
    if _is_whole(file):
        return ctypes.CDLL(str(file))
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, file.name)
        build = [*command, "-shared", "-fPIC", str(_FOLDER / "kernels.cpp"), "-o", str(draft)]
        subprocess.run(build, capture_output=True, check=True)
        contents = draft.read_bytes()
        is_stored = store_file(file, contents + hashlib.sha256(contents).digest())
        return ctypes.CDLL(str(file if is_stored else draft))


def _is_whole(file: Path) -> bool:
    """A build ends in its own digest, because loading a damaged library kills the process."""
    try:
        contents = file.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(contents[:-_DIGEST_BYTES]).digest() == contents[-_DIGEST_BYTES:]
