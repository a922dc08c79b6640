"""The CPU's kernels, with each set of instructions that this processor has, and portable."""

import contextlib
import os
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn

import fp8_fx
from fp8_fx.formats.format import FLOATS, Quantized
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels import reference
from fp8_fx.kernels.cpu import build, runners
from fp8_fx.kernels.cpu.runners import cpu_runner
from fp8_fx.kernels.problem import Operands, Problem
from fp8_fx.ops import dispatch
from fp8_fx.tuning.check import mismatch
from fp8_fx.tuning.probe import Size
from fp8_fx.weights.packing import prepare
from tests.helpers import assert_matches, simulate
from tests.kernels.cases import CASES

CPU = torch.device("cpu")
# Each takes instructions away from this processor's, or sends products to PyTorch.
VARIANTS = {"native": (), "portable": ("-DPORTABLE",)}
if platform.machine() == "x86_64":
    VARIANTS |= {
        "plain-avx512": ("-mno-avx512vnni", "-mno-avx512bf16", "-mno-amx-int8"),
        "avx2-vnni": ("-mno-avx512f", "-mno-amx-int8"),
        "avx2": ("-mno-avx512f", "-mno-avxvnni", "-mno-amx-int8"),
        "as-with-amx": ("-mamx-int8",),
    }
BUILDS = pytest.mark.parametrize(
    "flags",
    [
        pytest.param(
            (*build.FLAGS, *extra), id=name, marks=[pytest.mark.thorough] * (name != "native")
        )
        for name, extra in VARIANTS.items()
    ],
)
# Counts that reach the loop for few tokens, the one for many, and PyTorch's product.
TOKENS = pytest.mark.parametrize("tokens", [3, 21, 70])


@BUILDS
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_path_matches_the_reference(case, flags, monkeypatch):
    monkeypatch.setattr(runners, "_PIECE", 1)  # Several pieces, even for a small weight.
    for tokens in (case.tokens, 2, 7, 33, 300):
        size = case.size._replace(tokens=tokens)
        assert mismatch(case.problem, size, CPU, cpu_runner(case.problem, flags)) is None, tokens


def test_a_build_has_the_instructions_of_this_processor():
    def instructions(name):
        flags = (*build.FLAGS, *VARIANTS[name])
        return build.instructions(build.load_kernels(Setting("int8").weight_format, flags))

    assert instructions("portable") == ["portable"]
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if capability.startswith("avx"):
        assert instructions("native")[0] == capability and instructions("avx2") == ["avx2"]


@BUILDS
@TOKENS
@pytest.mark.parametrize("weight_code, input_code", [(-128, -128), (-128, 127), (127, 127)])
def test_integer_sums_never_saturate(weight_code, input_code, tokens, flags):
    K, setting = 2**17 - 64, Setting("int8", rotate=False)
    problem = Problem(K=K, Ns=(3,), input_dtype=torch.int8, dtype=torch.float32, setting=setting)

    def constant(rows, code):
        codes = torch.full((rows, K), code, dtype=torch.int8)
        return Quantized(setting.weight_format, codes, torch.ones(rows, 1))

    operands = Operands(torch.empty(0), biases=[None]).with_input(constant(tokens, input_code))
    (y,) = cpu_runner(problem, flags)(operands.with_weights([constant(3, weight_code)]))
    # The portable build adds in fp32.
    noise = 2e-3 if "-DPORTABLE" in flags else 0
    exact = torch.full_like(y, K * weight_code * input_code)
    torch.testing.assert_close(y, exact, rtol=noise, atol=0)


def launch_both(setting, x, weight, flags, **fields):
    """A launch in fp32 by the kernel, and by the reference."""
    N, K = weight.shape
    problem = Problem(
        K=K, Ns=(N,), input_dtype=x.dtype, dtype=torch.float32, setting=setting, **fields
    )
    scale = setting.input_format.tensor_scale(x) if setting.has_tensor_scale else None
    stored = prepare(setting.weight_format.quantize(weight))
    operands = Operands(x, biases=[None], x_scale=scale).with_weights([stored])
    return cpu_runner(problem, flags)(operands)[0], reference.linear(problem, operands)[0]


@BUILDS
@TOKENS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_odd_tokens_and_weights_give_what_the_reference_gives(scheme, dtype, tokens, flags):
    x, weight = torch.randn(tokens, 288), torch.randn(50, 288) / 100
    for size in (1.0, 1e36, 1e-33):
        got, expected = launch_both(Setting(scheme), (x * size).to(dtype), weight, flags)
        assert_matches(got, expected)
    x[0, -1], x[1, 0], weight[7, -1] = torch.nan, torch.inf, torch.nan
    got, expected = launch_both(Setting(scheme), x.to(dtype), weight, flags)
    assert torch.equal(got.isfinite(), expected.isfinite()) and not got[:2].isfinite().any()


@BUILDS
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations_over_the_whole_range(activation, flags):
    y = torch.cat([torch.linspace(-100, 100, 20001), torch.tensor([-1e30, -1e10, 1e10, 1e30])])
    problem = Problem(
        K=1, Ns=(len(y),), dtype=torch.float32, biases=(torch.float32,), activation=activation
    )
    weight = problem.format.quantize(torch.zeros(len(y), 1))
    operands = Operands(torch.zeros(1, 1).bfloat16(), biases=[y]).with_weights([weight])
    (got,) = cpu_runner(problem, flags)(operands)
    expected = reference.ACTIVATIONS[activation](y.double()).float()
    torch.testing.assert_close(got[0], expected, rtol=4e-7, atol=4e-7)


def identity(setting, K, dtype):
    """A launch whose outputs are its quantized inputs."""
    problem = Problem(M=8, K=K, Ns=(K,), input_dtype=dtype, dtype=torch.float32, setting=setting)
    return problem, [setting.weight_format.quantize(torch.eye(K))]


@BUILDS
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "setting",
    [*map(Setting, SCHEMES), Setting(scale_ub=3.0), Setting("blockwise", 3.0, ue8m0=True)],
    ids=str,
)
def test_inputs_round_as_in_the_reference(setting, dtype, flags):
    problem, weights = identity(setting, 160, dtype)
    x = (torch.randn(64, 160) * torch.randn(64, 160).mul(3).exp().clamp(max=1e4)).to(dtype)
    scale = torch.tensor([0.01]) if setting.has_tensor_scale else None
    operands = Operands(x, biases=[None], x_scale=scale).with_weights(weights)
    got, expected = cpu_runner(problem, flags)(operands), reference.linear(problem, operands)
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=0)


@BUILDS
@pytest.mark.parametrize("scheme", ["weight_only", "nvfp4_weight_only"])
def test_every_finite_code_decodes_exactly(scheme, flags):
    problem, (weight,) = identity(Setting(scheme), 512, torch.float32)
    bits = torch.arange(weight.codes.numel()).to(torch.uint8)
    weight.codes.view(torch.uint8).view(-1).copy_(
        bits.where((bits & 0x7F != 0x7F) | ("nvfp4" in scheme), 0)
    )
    operands = Operands(torch.eye(512), biases=[None]).with_weights([weight])
    torch.testing.assert_close(
        cpu_runner(problem, flags)(operands)[0], weight.dequantize().T, rtol=2e-7, atol=0
    )


@BUILDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_outputs_round_as_torch_does(dtype, flags):
    every = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype).float()
    biases = torch.cat(
        [every, (every[1:] + every[:-1]) / 2, every * 1.0001, torch.tensor([65519.0, 65520])]
    )
    problem = Problem(M=1, K=1, Ns=(len(biases),), dtype=dtype, biases=(torch.float32,))
    weight = problem.format.quantize(torch.zeros(len(biases), 1))
    operands = Operands(torch.zeros(1, 1).bfloat16(), biases=[biases]).with_weights([weight])
    (y,) = cpu_runner(problem, flags)(operands)
    torch.testing.assert_close(y[0], biases.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_the_reference_runs_with_a_warning(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(build, "load_kernels", build.load_kernels.__wrapped__)
    monkeypatch.setattr(dispatch, "choices", {})
    layer, x = nn.Linear(32, 8), torch.randn(3, 32)
    expected = simulate(layer, x)
    with pytest.warns(UserWarning, match="could not be built"):
        assert_matches(fp8_fx.quantize_(layer)(x), expected)
    assert fp8_fx.report(layer).layers[""].kernel == "reference"


@contextlib.contextmanager
def flushing_denormals():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The mode is that of one thread.
    try:
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush denormals")
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


@BUILDS
@TOKENS
@pytest.mark.parametrize("scheme", SCHEMES)
def test_flushing_denormals_changes_nothing(scheme, tokens, flags):
    setting, half = Setting(scheme), torch.float16
    problem = Problem(M=tokens, K=64, Ns=(48,), input_dtype=half, dtype=half, setting=setting)
    x = (2e-5 * torch.randn(tokens, 64)).half()  # Inputs and outputs are subnormal in fp16.
    uneven = torch.randn(48, 64) * torch.randn(48, 64).mul(3).exp()  # So are many codes.
    weight = setting.weight_format.quantize(uneven / uneven.abs().max())
    scale = setting.input_format.tensor_scale(x) if setting.has_tensor_scale else None
    operands = Operands(x, biases=[None], x_scale=scale).with_weights([weight])
    (usual,) = cpu_runner(problem, flags)(operands)
    with flushing_denormals():
        (flushed,) = cpu_runner(problem, flags)(operands)
    assert torch.equal(flushed, usual) and usual.any()
    torch.testing.assert_close(usual, reference.linear(problem, operands)[0], rtol=0, atol=2**-24)


@pytest.mark.parametrize("compiler", ["", "env g++"])
def test_the_compiler_may_be_unnamed_or_have_a_wrapper(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(build, "load_kernels", build.load_kernels.__wrapped__)
    problem = Problem(M=4, K=32, Ns=(8,))
    assert mismatch(problem, Size(4), CPU, cpu_runner(problem)) is None


@pytest.mark.thorough
def test_the_cache_may_be_the_current_folder_and_a_damaged_build_is_replaced(tmp_path):
    # Another process, because loading a damaged library would kill this one.
    script = """
import os, pathlib
from fp8_fx.kernels import problem
from fp8_fx.kernels.cpu.build import FLAGS, load_kernels

def build():
    return load_kernels.__wrapped__(problem.Problem(K=1, Ns=()).format, (*FLAGS, "-O0"))

build()
(file,) = pathlib.Path().glob("*.so")
whole = file.read_bytes()
for number, size in enumerate([len(whole) // 2, 0]):
    folder = pathlib.Path(str(number))  # The loader would remember a path that it has seen.
    folder.mkdir()
    (folder / file.name).write_bytes(whole[:size])
    os.chdir(folder)
    assert build().linear and len(pathlib.Path(file.name).read_bytes()) == len(whole)
"""
    environment = os.environ | {"FP8_FX_CACHE_DIR": "."}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
