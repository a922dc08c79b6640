"""The stand-in refuses what a driver would. Otherwise "no driver error" would say nothing."""

import ctypes

import pytest
import torch

from benchmarks.cases import Case
from fp8_fx.kernels.devices import H100
from fp8_fx.tuning.probe import exact_operands
from fp8_fx.tuning.select import candidates
from tests.stand_in.helpers import CUDA


@pytest.fixture
def refuses(driver):
    """Asserts that a call fails and that the driver has logged why, and then clears the log."""

    def check(reason, call):
        with pytest.raises(RuntimeError):
            call()
        assert driver.faults() == [reason]
        driver.file.write_text("")

    return check


def launched_once(tokens=8):
    case = Case("", tokens, 256, (128,))
    launcher = next(iter(candidates(case.problem, H100, "fused").values()))
    operands = exact_operands(case.problem, case.size, CUDA)
    launcher(operands)
    return launcher, operands


@pytest.mark.parametrize(
    "reason, call",
    [
        ("waiting for the device during capture", lambda: torch.cuda.synchronize()),
        ("waiting for a stream during capture", lambda: torch.cuda.default_stream().synchronize()),
    ],
)
def test_waiting_during_capture(refuses, reason, call):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        refuses(reason, call)


def test_allocating_during_capture(driver):
    address = ctypes.c_void_p()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert ctypes.CDLL("libcuda.so.1").cudaMalloc(ctypes.byref(address), ctypes.c_size_t(16))
    assert driver.faults() == ["an allocation during capture"]
    driver.file.write_text("")


def test_a_launch_on_the_wrong_device(refuses):
    launcher, operands = launched_once()
    with torch.cuda.device(1):
        refuses("a function of another device", lambda: launcher(operands))
    far_bias = operands._replace(biases=[operands.biases[0].to("cuda:1")])
    refuses("memory of another device", lambda: launcher(far_bias))


def test_a_tensor_map_that_leaves_its_allocation(refuses):
    launcher, operands = launched_once(tokens=64)
    torch.cuda.empty_cache()
    whole = torch.empty(2**25, dtype=torch.uint8, device=CUDA)  # an allocation of its own
    short_codes = operands._replace(codes=[whole[-256:].view(1, 256)])
    refuses("a tensor map that leaves its allocation", lambda: launcher(short_codes))


def test_memory_runs_out_at_48_gigabytes():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(49 * 10**9, dtype=torch.uint8, device=CUDA)
