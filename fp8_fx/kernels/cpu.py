"""The CPU's kernels: `cpu.cpp`, built on first use with the compiler that Inductor needs too."""

import ctypes
import functools
import hashlib
import math
import os
import shlex
import struct
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fp8_fx.compat.tensors import allocator
from fp8_fx.formats.format import Format
from fp8_fx.kernels import reference
from fp8_fx.kernels.cache import cache_folder, store_file
from fp8_fx.kernels.problem import MAX_SIBLINGS, Norm, Operands, Problem, output_layouts

SOURCE = Path(__file__).with_suffix(".cpp")
# Contracting a product and a sum would change how inputs round.
FLAGS = (
    "-O3",
    "-march=native",
    "-std=c++17",
    "-fopenmp",
    "-ffp-contract=off",
    "-fno-trapping-math",
)
FEW_TOKENS = 64  # With more, the library's matrix product is faster.
_PIECE = 2**19  # weights that are decoded at a time: 2 MB, which stay in the caches
_DTYPES = {None: 0, torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
_empty = allocator("cpu")
_CALL = struct.Struct(f"3q{5 + 5 * MAX_SIBLINGS}P")


class BuildError(Exception):
    """There is no compiler, or it failed."""


@functools.cache
def library(format: Format, flags: tuple[str, ...] = FLAGS) -> ctypes.CDLL:
    defines = {
        "CODE": format.code.name.upper(),
        "BLOCK_SCALE": format.block_scale.name.upper() if format.block_scale else "NONE",
        "BLOCK_SIZE": format.block_size,
        "POWER_OF_TWO": int(format.has_power_of_two_scales),
    }
    try:
        compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]  # such as "ccache g++"
        command = [*compiler, *flags, *(f"-D{key}={value}" for key, value in defines.items())]
        # The macros name the compiler and this CPU's features, in case machines share the cache.
        macros = subprocess.run(
            [*command, "-dM", "-E", "-xc++", os.devnull], capture_output=True, check=True
        )
        lines = b"".join(sorted(macros.stdout.splitlines()))
        name = hashlib.sha256(lines + repr(flags).encode() + SOURCE.read_bytes()).hexdigest()
        return _built(command, cache_folder() / f"{name}.so")
    except subprocess.CalledProcessError as error:
        raise BuildError(error.stderr.decode(errors="replace")[-500:]) from None
    except (OSError, ValueError) as error:
        raise BuildError(str(error)) from None


def _built(command: list[str], file: Path) -> ctypes.CDLL:
    if _is_whole(file):
        return ctypes.CDLL(str(file))
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, file.name)
        subprocess.run(
            [*command, "-shared", "-fPIC", SOURCE, "-o", draft], capture_output=True, check=True
        )
        contents = draft.read_bytes()
        stored = store_file(file, contents + hashlib.sha256(contents).digest())
        return ctypes.CDLL(str(file if stored else draft))


def _is_whole(file: Path) -> bool:
    """A build ends in its own digest, because loading a damaged library kills the process."""
    try:
        contents = file.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(contents[:-32]).digest() == contents[-32:]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Dense:
    """One call of C++ for few tokens. For more, the library multiplies decoded pieces."""

    def __init__(self, problem: Problem, flags: tuple[str, ...] = FLAGS) -> None:
        self.problem, self.Ns, self.library = (
            problem,
            problem.output_Ns,
            library(problem.format, flags),
        )
        norm, absent = problem.norm or Norm(centered=False, eps=0), [0] * MAX_SIBLINGS
        whole_numbers = [
            *(problem.K, len(problem.Ns), *[*problem.Ns, *absent][:MAX_SIBLINGS]),
            *[*(_DTYPES[each] for each in problem.biases), *absent][:MAX_SIBLINGS],
            problem.block_rows,
            _DTYPES[None if problem.prequantized else problem.input_dtype],
            *(_DTYPES[problem.dtype], _DTYPES[problem.residual]),
            not (problem.weight_only or problem.prequantized),
            problem.format.rotation(problem.K),
            *(_ACTIVATIONS.index(problem.activation), problem.gated),
            *(problem.norm is not None, norm.centered, _DTYPES[norm.weight], _DTYPES[norm.bias]),
        ]
        floats = problem.setting.scale_ub or math.inf, norm.eps, norm.offset
        self.fixed = struct.pack(f"{len(whole_numbers)}q3d", *whole_numbers, *floats)
        self.layouts = functools.lru_cache(1024)(functools.partial(output_layouts, problem))
        self.few = not problem.prequantized and problem.M <= FEW_TOKENS
        self.static = problem.setting.has_tensor_scale and not problem.prequantized

    def __call__(self, operands: Operands) -> list[Tensor]:
        problem, x = self.problem, operands.x
        M, weight = x.numel() // x.shape[-1], operands.norm_weight
        outputs = [_empty(*layout) for layout in self.layouts(x.shape)]
        layers = [0] * (5 * MAX_SIBLINGS)
        for index, codes in enumerate(operands.codes):
            layers[5 * index : 5 * index + 5] = (
                codes.data_ptr(),
                operands.scales[index].data_ptr(),
                operands.block_scales[index].data_ptr() if operands.block_scales else 0,
                _address(operands.biases[index]),
                outputs[0 if problem.gated else index].data_ptr(),
            )
        call = _CALL.pack(
            M,
            M // len(weight) if weight is not None and weight.ndim > 1 else M,
            torch.get_num_threads(),
            *map(_address, (x, operands.residual, weight, operands.norm_bias)),
            _address(operands.x_scale) if self.static else 0,
            *layers,
        )
        if self.few:
            self.library.linear(self.fixed, call)
        else:
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                self._many_tokens(operands, call, M)
        return outputs

    def _many_tokens(self, operands: Operands, call: bytes, M: int) -> None:
        def run(function: str, *arguments: int | Tensor) -> None:
            words = (x.data_ptr() if isinstance(x, Tensor) else x for x in arguments)
            getattr(self.library, function)(self.fixed, call, *map(ctypes.c_int64, words))

        problem, K = self.problem, -(-self.problem.K // 16) * 16
        empty = functools.partial(operands.x.new_empty, dtype=torch.float32)
        x, x_scales = empty((M, K)), empty(M)
        if problem.prequantized:
            quantized = operands.quantized_input(problem.setting)
            x.zero_()[:, : problem.K] = quantized.unscaled().view(M, -1)
            x_scales.copy_(quantized.scale.flatten())
        else:
            run("quantize_tokens", x, x_scales)
        # The library packs the tokens anew for each piece, so with many of them pieces are larger.
        height = max(_PIECE // K // 16 * 16, min(M, 1024), 16)
        values = empty((min(height, max(self.Ns)), K))
        for output, N in enumerate(self.Ns):
            for first in range(0, N, height):
                count, sums = min(height, N - first), []
                for which in range(output, output + 1 + problem.gated):
                    run("decode_rows", which, first, count, values)
                    sums.append(x @ values[:count].T)
                run("finish_rows", output, first, count, x_scales, sums[0], sums[-1])


class Experts:
    """The dense kernel for each expert that has tokens."""

    def __init__(self, problem: Problem, flags: tuple[str, ...] = FLAGS) -> None:
        self.problem = problem
        bare = Problem(
            K=problem.K,
            Ns=problem.Ns,
            input_dtype=problem.input_dtype,
            dtype=torch.float32,
            setting=problem.setting,
            biases=(None,) * len(problem.Ns),
            scales_by_row=problem.scales_by_row,
        )
        self.dense = [Dense(replace(bare, M=M), flags) for M in (FEW_TOKENS, FEW_TOKENS + 1)]

    def __call__(self, operands: Operands) -> list[Tensor]:
        problem, weights = self.problem, operands.weights(self.problem.format)
        products = [
            operands.x.new_zeros((len(operands.x), N), dtype=torch.float32) for N in problem.Ns
        ]
        for expert, rows in reference.tokens_by_expert(operands.ends, operands.owners):
            some = Operands(
                operands.x[rows], biases=[None] * len(weights), x_scale=operands.x_scale
            )
            if problem.prequantized:
                some = some.with_input(operands.quantized_input(problem.setting).expert(rows))
            some = some.with_weights([each.expert(expert) for each in weights])
            for y, part in zip(products, self.dense[len(some.x) > FEW_TOKENS](some), strict=True):
                y[rows] = part
        for y, bias in zip(products, operands.biases, strict=True):
            if bias is not None:
                y += bias.detach()[operands.owners]
        outputs = reference.epilogue(products, problem.activation, problem.gated, operands.residual)
        return [y.detach().to(problem.dtype) for y in outputs]


def runner(problem: Problem, flags: tuple[str, ...] = FLAGS) -> Dense | Experts:
    return (Experts if problem.experts else Dense)(problem, flags)
