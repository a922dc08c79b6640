"""The CPU's kernels, with AVX2 where there is that, and as any other processor builds them."""

import contextlib
import dataclasses
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import fp8_fx
from fp8_fx.formats.format import FLOATS
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels import reference
from fp8_fx.kernels.cpu import build, runners
from fp8_fx.kernels.cpu.runners import cpu_runner
from fp8_fx.kernels.problem import Operands, Problem
from fp8_fx.ops import dispatch
from fp8_fx.tuning.check import mismatch
from fp8_fx.tuning.probe import Size
from tests.helpers import assert_matches, simulate
from tests.kernels.cases import CASES

CPU = torch.device("cpu")
BUILDS = pytest.mark.parametrize(
    "flags", [build.FLAGS, (*build.FLAGS, "-DPORTABLE")], ids=["native", "portable"]
)


@BUILDS
@pytest.mark.parametrize("case", CASES, ids=str)
def test_both_paths_match_the_reference(case, flags, monkeypatch):
    monkeypatch.setattr(runners, "_PIECE", 1)  # Several pieces, even for a small weight.
    for M in (1, 128):
        problem = dataclasses.replace(case.problem, M=M)
        assert mismatch(problem, case.size, CPU, cpu_runner(problem, flags)) is None


def identity(setting, K, dtype):
    """A launch whose outputs are its quantized inputs."""
    problem = Problem(M=8, K=K, Ns=(K,), input_dtype=dtype, dtype=torch.float32, setting=setting)
    return problem, [setting.weight_format.quantize(torch.eye(K))]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "setting",
    [*map(Setting, SCHEMES), Setting(scale_ub=3.0), Setting("blockwise", 3.0, ue8m0=True)],
    ids=str,
)
def test_inputs_round_as_in_the_reference(setting, dtype):
    problem, weights = identity(setting, 160, dtype)
    x = (torch.randn(64, 160) * torch.randn(64, 160).mul(3).exp().clamp(max=1e4)).to(dtype)
    scale = torch.tensor([0.01]) if setting.has_tensor_scale else None
    operands = Operands(x, biases=[None], x_scale=scale).with_weights(weights)
    got, expected = cpu_runner(problem)(operands), reference.linear(problem, operands)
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_outputs_round_as_torch_does(dtype):
    every = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype).float()
    biases = torch.cat(
        [every, (every[1:] + every[:-1]) / 2, every * 1.0001, torch.tensor([65519.0, 65520])]
    )
    problem = Problem(M=1, K=1, Ns=(len(biases),), dtype=dtype, biases=(torch.float32,))
    weight = problem.format.quantize(torch.zeros(len(biases), 1))
    operands = Operands(torch.zeros(1, 1).bfloat16(), biases=[biases]).with_weights([weight])
    (y,) = cpu_runner(problem)(operands)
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
@pytest.mark.parametrize("tokens", [3, 70])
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
