"""Building, checking and tuning kernels, and what the launches after that look like."""

import json
import threading

import pytest
import torch

import fp8_fx
from benchmarks.cases import BF16, GATE, Case, using
from fp8_fx import cli, ops
from fp8_fx.formats.schemes import SCHEMES
from fp8_fx.kernels.devices import gpu_of
from fp8_fx.kernels.launch import counters
from fp8_fx.kernels.launch.launcher import Launcher
from fp8_fx.tuning import select, store, tuner
from fp8_fx.tuning.probe import exact_operands
from tests.helpers import python
from tests.stand_in.helpers import CUDA, NO_FALLBACKS, converted_layer

pytestmark = NO_FALLBACKS
MIB = 2**20


def test_the_first_call_tunes_and_later_ones_launch_once(driver, capsys):
    layer, x = converted_layer()
    layer(x)
    assert "fp8_fx: tuning 8 × 256 × 128" in capsys.readouterr().err
    assert set(driver.names()) == {"fp8_linear", "fp8_quantize"}
    driver.forget_launches()
    y = layer(x)
    (launch,) = driver.launches()
    tensors = (x, layer.weight.codes, layer.weight.scale, layer.bias, y)
    assert launch.name == "fp8_linear" and {t.data_ptr() for t in tensors} <= set(launch.words)

    ops.choices.clear()  # As in a new process, which checks the stored choice and times nothing.
    driver.forget_launches()
    layer(x)
    assert driver.names() == ["fp8_linear"] * 2 and not capsys.readouterr().err


def test_tuning_launches_on_the_callers_stream(driver):
    layer, x = converted_layer()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        layer(x)
    assert {launch.stream for launch in driver.launches()} == {stream.cuda_stream}


def test_candidates_are_built_side_by_side(monkeypatch):
    meeting, first_two, build = threading.Barrier(2, timeout=60), iter(range(2)), Launcher.build

    def build_after_meeting(launcher, operands):
        if next(first_two, None) is not None:
            meeting.wait()
        return build(launcher, operands)

    monkeypatch.setattr(tuner.os, "cpu_count", lambda: 2)
    monkeypatch.setattr(Launcher, "build", build_after_meeting)
    layer, x = converted_layer()
    layer(x)
    assert next(first_two, None) is None


def test_nothing_is_checked_or_timed_during_capture(driver):
    layer, x = converted_layer()
    layer(x)
    ops.choices.clear()
    driver.forget_launches()
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="during CUDA-graph capture"), torch.cuda.graph(graph):
        layer(x)
    graph.replay()
    assert driver.names("replayed") == ["fp8_linear"] and not driver.names()
    assert not ops.choices


def test_streams_and_captured_launches_have_counters_of_their_own():
    first = counters.counters_for(CUDA)
    assert counters.counters_for(CUDA) is first
    with torch.cuda.stream(torch.cuda.Stream()):
        others = [counters.counters_for(CUDA)]
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        others += [counters.counters_for(CUDA) for _ in range(4000)]  # more than are spare
    assert len({tensor.data_ptr() for tensor in [first, *others]}) == 4002


def test_a_layer_on_a_second_device_launches_there(driver):
    near, far = converted_layer(), converted_layer("cuda:1")
    for (layer, x), device in [(near, 0), (far, 1)] * 2:
        driver.forget_launches()
        assert layer(x).device == x.device
        assert {launch.device for launch in driver.launches()} == {device}
        assert torch.cuda.current_device() == 0


def test_threads_meet_in_the_first_use(driver):
    layer, x = converted_layer()
    streams, start, done = [torch.cuda.Stream() for _ in range(4)], threading.Barrier(4), []

    @torch.no_grad()
    def serve(stream):
        start.wait()
        with torch.cuda.stream(stream):
            done.extend(layer(x) for _ in range(3))

    threads = [threading.Thread(target=serve, args=[stream]) for stream in streams]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == 12
    assert {launch.stream for launch in driver.launches()} == {s.cuda_stream for s in streams}


def test_a_first_use_after_the_main_thread_has_ended(driver):
    script = """
import threading
from tests.stand_in.helpers import converted_layer

layer, x = converted_layer()

def serve():
    threading.main_thread().join()
    print(tuple(layer(x).shape))

threading.Thread(target=serve).start()
"""
    assert python("-c", script).strip() == "(8, 128)"
    assert "fp8_linear" in driver.names()


def test_a_driver_that_reports_no_bandwidth(driver):
    script = """
import fp8_fx
from tests.stand_in.helpers import converted_layer

layer, x = converted_layer()
layer(x)
record = fp8_fx.report(layer).layers[""]
print(record.kernel, record.prediction, "predicted" in str(fp8_fx.report(layer)))
"""
    assert python("-c", script, STAND_IN_HIDES_MEMORY_CLOCK="1").split() == [
        "fused",
        "None",
        "False",
    ]
    assert "fp8_linear" in driver.names()


def test_codes_that_tma_cannot_read_are_copied_with_a_warning(driver):
    layer, x = converted_layer(tokens=64)
    codes = layer.weight.codes
    shifted = codes.new_empty(codes.numel() + 8)[8:].view_as(codes)
    layer.weight.codes = shifted
    with pytest.warns(UserWarning, match="multiple of 16 bytes"):
        layer(x)
    launch = driver.launches()[-1]
    assert launch.name == "fp8_linear" and shifted.data_ptr() not in launch.words
    assert any(len(parameter) == 256 for parameter in launch.parameters)  # a tensor map
    assert fp8_fx.report(layer).layers[""].kernel == "fused"


@pytest.mark.parametrize("stored", ["scaled_mm", "agreed"])
def test_checks_leave_nothing_in_a_cuda_graphs_pool(stored, monkeypatch):
    """A stored library call needs a checked spare, and another rank's choice needs a check."""
    case = Case("", 8, 256, (128,))
    if stored == "scaled_mm":
        monkeypatch.setattr(store, "load", lambda key: "scaled_mm")
    else:
        select.choose(case.problem, case.size, CUDA, "auto")  # Its stored choice is another.
        monkeypatch.setattr(store, "agree", lambda key, ours: "scaled_mm")
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):  # So does Inductor's warm-up, for this thread alone.
        assert select.choose(case.problem, case.size, CUDA, "auto").name == "scaled_mm"
    assert not pool.snapshot()


MIXTRAL = {"experts": 8, "grouped": True, "biases": (None,)}


@pytest.mark.parametrize(
    "case",
    [
        Case("mixtral-gate-up", 2, 4096, (28672,), options=MIXTRAL),
        Case("mixtral-down", 8193, 14336, (4096,), options=using("nvfp4", **MIXTRAL)),
        Case("llama-gate", 4097, 4096, (14336, 14336), options=using("blockwise", **GATE)),
        Case("llama-down", 1, 28672, (8192,), options=using("nvfp4", residual=BF16)),
        Case("small", 16, 4096, (4096,)),
    ],
    ids=str,
)
def test_the_first_use_needs_256_mib_beyond_one_launch(case, monkeypatch):
    runners = dict(list(select.candidates(case.problem, gpu_of(CUDA), "auto").items())[:2])
    # The groups' ends read as zeros, which would leave the reference no work.
    monkeypatch.setattr("fp8_fx.kernels.reference.tokens_by_expert", lambda *_: [(0, slice(None))])
    counters.counters_for(CUDA)

    def peak_of(work):
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated()

    operands = exact_operands(case.problem, case.size, CUDA)
    launch = peak_of(lambda: next(iter(runners.values()))(operands))
    operands = None
    first_use = peak_of(
        lambda: select.choose_on_gpu(case.problem, case.size, CUDA, "auto", runners)
    )
    assert launch <= first_use <= launch + 256 * MIB


@pytest.mark.parametrize(
    "schemes",
    [["rowwise", "nvfp4"], pytest.param(list(SCHEMES), marks=pytest.mark.slow)],
    ids=["small", "whole"],
)
def test_the_check_command(schemes, driver, tmp_path, monkeypatch):
    if len(schemes) < len(SCHEMES):
        monkeypatch.setattr(cli.check, "SCHEMES", schemes)
        monkeypatch.setitem(cli.check._SIZES, "cuda", (256, 2, (8,)))
    cli.main(["check", "--json", str(tmp_path / "check.json")])
    rows = json.loads((tmp_path / "check.json").read_text())["rows"]
    assert {row["scheme"] for row in rows} == set(schemes)
    assert {row["kernel"] for row in rows} == {"fused"}
    assert len({launch.function for launch in driver.launches("replayed")}) >= len(schemes)
