"""Host code that only a GPU reaches, run against stand-ins for the card."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.cases import BF16, GATE, Case, using
from fp8_fx.kernels import counters, linear, reference
from fp8_fx.kernels.devices import H100
from fp8_fx.tuning import check, select, timing, tuner
from fp8_fx.tuning.probe import exact_operands
from tests.kernels.cases import CASES

CPU, META, MIB = torch.device("cpu"), torch.device("meta"), 2**20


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


class Memory(TorchDispatchMode):
    """The most bytes that tensors made inside it held at once."""

    now = peak = 0

    def __init__(self):
        super().__init__()
        self.seen = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            return 0  # The only value that a check reads is its count of wrong outputs.
        result = func(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if storage not in self.seen:
                self.seen.add(storage)
                self.count(storage.nbytes())
                weakref.finalize(storage, self.count, -storage.nbytes())
        return result

    def count(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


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
def test_the_first_use_needs_256_mib_beyond_one_launch(monkeypatch, clock, case):
    for kernel in (linear.fp8_linear, linear.fp8_quantize):
        monkeypatch.setattr(kernel, "run", lambda *_, **__: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(reference, "tokens_by_expert", lambda *_: [(0, slice(None))])
    pieces = check._pieces  # All but the last are of one size, and meta ops are slow.
    monkeypatch.setattr(check, "_pieces", lambda *a: itertools.islice(pieces(*a), 2))
    runners = dict(list(select.candidates(case.problem, H100, "auto").items())[:2])

    with Memory() as launch:
        operands = exact_operands(case.problem, case.size, META)
        launch.peak = launch.now
        next(iter(runners.values()))(operands)
    with Memory() as first_use:
        assert select.choose_on_gpu(case.problem, case.size, META, "auto", runners).name in runners
    assert launch.peak <= first_use.peak <= launch.peak + 256 * MIB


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


def test_candidates_are_built_side_by_side_before_the_first_check(monkeypatch):
    case, meeting, devices = Case("", 4, 64, (32,)), threading.Barrier(2, timeout=30), []

    def build(operands):
        meeting.wait()
        devices.append(operands.x.device)
        raise triton.OutOfResources(2, 1, "shared memory")

    monkeypatch.setattr(tuner, "gpu_of", lambda device: H100)
    monkeypatch.setattr(tuner.os, "cpu_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(tuner.Tuner, "works", lambda self, name: False)
    runners = dict.fromkeys(["fused a", "fused b"], SimpleNamespace(build=build))
    assert tuner.Tuner(case.problem, case.size, torch.device("cuda"), runners, True)._best() is None
    assert devices == [META, META]


def test_tuning_runs_on_another_thread_and_the_same_stream(monkeypatch):
    entered = []

    @contextlib.contextmanager
    def enter(what):
        entered.append((what, threading.get_ident()))
        yield

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "ours")
    monkeypatch.setattr(torch.cuda, "device", enter)
    monkeypatch.setattr(torch.cuda, "stream", enter)
    gpu = torch.device("cuda", 1)
    thread = tuner._off_thread(gpu, threading.get_ident)
    assert entered == [(gpu, thread), ("ours", thread)] and thread != threading.get_ident()


def test_streams_and_captured_launches_have_counters_of_their_own(monkeypatch):
    state, zeros = SimpleNamespace(stream=1, capturing=False), torch.zeros
    driver = SimpleNamespace(get_current_stream=lambda index: state.stream)
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=int))
    monkeypatch.setattr(torch, "zeros", lambda *shape, dtype, device: zeros(shape, dtype=dtype))
    monkeypatch.setattr(counters, "_by_stream", {})
    monkeypatch.setattr(counters, "_spare", defaultdict(list))

    def take(**changes):
        vars(state).update(changes)
        return counters.counters_for(torch.device("cuda", 0))

    first = take()
    assert take() is first
    others = [take(stream=2), *(take(capturing=True) for _ in range(3000))]
    assert len({each.data_ptr() for each in [first, *others]}) == 3002
    assert not torch.stack(others).any()
