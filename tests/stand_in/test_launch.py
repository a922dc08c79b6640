"""A launcher's short way to the driver, against Triton's ordinary launch."""

import pytest
import torch
import triton

from benchmarks.cases import ADA, BF16, GROUPED, Case, using
from fp8_fx.kernels.devices import gpu_of
from fp8_fx.kernels.launch.launcher import Launcher
from fp8_fx.tuning.probe import exact_operands
from fp8_fx.tuning.select import candidates
from tests.kernels.cases import CASES
from tests.stand_in.helpers import CUDA, NO_FALLBACKS

pytestmark = NO_FALLBACKS

# Between them, these pass every kind of argument.
SAMPLE = [
    Case("split-k", 13, 8192, (64,), options={"residual": BF16}, candidate="fused"),
    Case(
        "tma-norm",
        48,
        128,
        (64, 32),
        options={"biases": (None, BF16), "norm": ADA},
        candidate="split",
    ),
    Case("tma-store", 4096, 128, (2048,), candidate="persistent"),
    Case("experts", 9, 128, (64,), options=using("nvfp4", **GROUPED), candidate="fused"),
    Case("dequantized", 70, 64, (32,), options=using("mxfp4_weight_only"), candidate="dequantized"),
]


@pytest.fixture
def compared(driver, monkeypatch):
    """Follows each short launch with an ordinary one. The list gets each launch that was equal."""
    equal, short_launch = [], Launcher.launch

    def both_ways(launcher, operands):
        made, builds = launcher.allocate(operands), dict(launcher.builds)
        with monkeypatch.context() as patch:
            patch.setattr(launcher, "allocate", lambda _: made)  # Both get the same addresses.
            written = short_launch(launcher, operands)
            if launcher.builds == builds:  # The first launch of a build is an ordinary one.
                patch.setattr(launcher, "builds", {})
                patch.setattr(launcher, "launches", {})
                short_launch(launcher, operands)
                *_, short, ordinary = driver.launches()
                assert short == ordinary and short.parameters
                equal.append(short)
        return written

    monkeypatch.setattr(Launcher, "launch", both_ways)
    return equal


def runner_for(case):
    runners = candidates(case.problem, gpu_of(CUDA), "auto")
    return next(runner for name, runner in runners.items() if case.candidate in name)


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(case, marks=pytest.mark.everyday) for case in SAMPLE[:2]),
        *SAMPLE[2:],
        *(pytest.param(case, marks=pytest.mark.slow) for case in CASES),
    ],
    ids=str,
)
def test_each_short_launch_sends_the_bytes_of_an_ordinary_one(case, compared):
    runner, side_stream = runner_for(case), torch.cuda.Stream()
    # Triton would build anew for a count of one or of a multiple of 16, had we let it.
    for tokens in (case.tokens, 16, 1):
        tokens = min(tokens, case.tokens)
        operands = exact_operands(case.problem, case.size._replace(tokens=tokens), CUDA)
        for stream in (torch.cuda.default_stream(), side_stream, side_stream):
            with torch.cuda.stream(stream):
                runner(operands)
    assert len(compared) >= 8
    assert {launch.stream for launch in compared} == {0, side_stream.cuda_stream}


def test_a_pointer_that_is_aligned_differently_gets_another_build(compared):
    case = SAMPLE[0]
    runner, operands = runner_for(case), exact_operands(case.problem, case.size, CUDA)
    (scale,) = operands.scales
    shifted = scale.new_empty(scale.numel() + 1)[1:].view_as(scale)
    for scales in ([scale], [shifted]) * 2:
        runner(operands._replace(scales=scales))
    usual, other = compared
    assert usual.function != other.function and shifted.data_ptr() in other.words


def test_a_profilers_hook_hears_of_short_launches(compared):
    case, heard = SAMPLE[0], []
    runner, operands = runner_for(case), exact_operands(case.problem, case.size, CUDA)
    runner(operands)
    triton.knobs.runtime.launch_enter_hook.add(heard.append)
    try:
        runner(operands)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(heard.append)
    assert len(compared) == 1
    assert [metadata.get()["name"] for metadata in heard] == ["fp8_linear"] * 2
