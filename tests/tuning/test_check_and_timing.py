"""The arithmetic of timing and of checking, which needs values that no stand-in driver gives."""

import functools
from types import SimpleNamespace

import pytest
import torch

from benchmarks.cases import Case, using
from fp8_fx.formats.schemes import SCHEMES
from fp8_fx.kernels import reference
from fp8_fx.tuning import check, timing
from fp8_fx.tuning.probe import exact_operands
from tests.kernels.cases import CASES

CPU, MIB = torch.device("cpu"), 2**20
EIGHT_BIT = [name for name, scheme in SCHEMES.items() if scheme.weights.code.packing == 1]


@pytest.fixture
def clock(monkeypatch):
    """A card with 60 MiB of L2, whose events read `clock.now` in milliseconds."""
    clock = SimpleNamespace(now=0.0)

    class Event:
        def __init__(self, *_, **__):
            self.at = None

        def record(self):
            self.at = clock.now

        def elapsed_time(self, end):
            return end.at - self.at

    stream = SimpleNamespace(synchronize=lambda: None)
    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    properties = SimpleNamespace(L2_cache_size=60 * MIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(timing, "keep_gpu_busy", lambda cycles: None)
    return clock


@pytest.mark.parametrize("scheme", ["rowwise", "nvfp4"])
def test_timing_gives_seconds_a_call_and_never_repeats_a_weight(clock, scheme):
    case, weights = Case("", 4, 64, (32,), options=using(scheme)), []

    def taking(milliseconds):
        def runner(operands):
            clock.now += milliseconds
            weights.append(operands.codes[0].data_ptr())
            assert reference.linear(case.problem, operands)[0].isfinite().all()

        return runner

    operands = exact_operands(case.problem, case.size, CPU)
    times = timing.time_runners({"slow": taking(3), "fast": taking(1)}, operands)
    assert times == pytest.approx({"slow": 3e-3, "fast": 1e-3})
    assert all(len(set(weights[at : at + 8])) == 8 for at in range(len(weights) - 8))


@pytest.mark.parametrize("case", [each for each in CASES if each.tokens > 4], ids=str)
def test_the_pieces_of_a_check_cover_every_output(monkeypatch, case):
    monkeypatch.setattr(check, "PIECE", case.K * (case.tokens // 3))
    exact = functools.partial(reference.linear, case.problem)

    def wrong_in_the_corners(operands):
        outputs = exact(operands)
        outputs[0][0, 0] = outputs[-1][-1, -1] = torch.nan
        return outputs

    fault = check.mismatch(case.problem, case.size, CPU, wrong_in_the_corners)
    assert fault == "2 outputs differ from the reference"


@pytest.mark.parametrize("scheme", EIGHT_BIT)
def test_the_checks_weights_hold_every_finite_code(scheme):
    case = Case("", 1, 64, (64,), options=using(scheme))
    (codes,) = exact_operands(case.problem, case.size, CPU).codes
    never_stored = set() if "int8" in scheme else {0x7F, 0x80, 0xFF}  # NaN and -0
    assert set(codes.view(torch.uint8).flatten().tolist()) == set(range(256)) - never_stored


@pytest.mark.parametrize(
    "misread",
    [
        pytest.param(lambda bits: bits.where(bits & 0x78 != 0, 0), id="subnormals-as-zero"),
        pytest.param(lambda bits: bits.where(bits != 0x7E, 0x7D), id="largest"),
        pytest.param(lambda bits: bits.where(bits & 0x78 != 0x10, bits & 0xFE), id="last-bit"),
    ],
)
@pytest.mark.parametrize("scheme", [name for name in EIGHT_BIT if "int8" not in name])
def test_the_check_sees_a_kernel_that_misreads_a_few_codes(scheme, misread):
    case = Case("", 4, 1024, (128,), options=using(scheme))

    def faulty(operands):
        codes = misread(operands.codes[0].view(torch.uint8))
        return reference.linear(case.problem, operands._replace(codes=[codes]))

    assert check.mismatch(case.problem, case.size, CPU, faulty)
