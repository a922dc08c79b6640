"""The backend on a real GPU: CUDA graphs, tuning, and weights that change under both."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import fp8_fx
from fp8_fx import ops
from fp8_fx.tuning import tuner
from tests.helpers import (
    DEVICE,
    Layer,
    assert_matches,
    compiled,
    count_packings,
    dynamo_graphs,
    fp8_linear,
    mlp,
    simulate,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.inductor,
    pytest.mark.filterwarnings("error:fp8_fx"),  # A fallback must not pass for the kernel.
]


@pytest.fixture(autouse=True)
def _no_choices_no_grad():
    ops.choices.clear()
    with torch.no_grad():
        yield


def small(tokens=8):
    return mlp(256, 128).to(DEVICE, torch.bfloat16), torch.randn(tokens, 256).to(
        DEVICE, torch.bfloat16
    )


@pytest.mark.parametrize("kernel", ["auto", "fused", "split", "scaled_mm"])
def test_each_kernel_option_runs(kernel):
    model, x = small(40)
    fast = compiled(model, kernel=kernel)
    got, expected = fast(x), simulate(model, x)
    if kernel in ("auto", "fused"):
        assert_matches(got, expected)
    else:  # Inductor's division is approximate, which flips a code now and then.
        assert (got - expected).norm() < 0.25 * (model(x) - expected).norm()
    assert kernel in ("auto", fp8_fx.report(fast).layers["0"].kernel)


@pytest.mark.parametrize("converted", [False, True])
def test_reduce_overhead_replays_and_follows_new_weights(converted):
    model, x = small()
    original = copy.deepcopy(model)
    counters.clear()
    fast = compiled(fp8_fx.quantize_(model) if converted else model, mode="reduce-overhead")
    for step in range(8):
        if step >= 4:
            original[0].reset_parameters()
            model.load_state_dict(
                copy.deepcopy(original.state_dict()), assign=step == 6 and not converted
            )
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches(fast(x.normal_()), simulate(original, x))
    assert not counters["inductor"]["cudagraph_skips"]
    assert list(torch._inductor.cudagraph_trees.get_manager(0, False).get_roots())
    assert dynamo_graphs() == 1


def test_a_captured_graph_sees_refreshed_weights():
    model, x = small()
    fast, graph = compiled(model, kernel="fused"), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    model[0].weight.data.normal_()
    fp8_fx.refresh(model)
    graph.replay()
    assert_matches(y, simulate(model, x))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_tied_head_is_quantized_once_and_data_writes_are_seen(monkeypatch, mode):
    model = Layer(
        lambda m, ids: m.head(m.table(ids)), table=nn.Embedding(64, 32), head=nn.Linear(32, 64)
    )
    model.head.weight = model.table.weight
    model, ids = model.to(DEVICE), torch.arange(5, device=DEVICE)
    fast = compiled(model, recipe={"head": "rowwise"}, kernel="fused", mode=mode)
    packings = count_packings(monkeypatch)
    for step in range(8):
        if step == 5:
            model.table.weight.data += 1
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches(fast(ids), simulate(model, ids))
    assert len(packings) == 2


def test_tunings_persist_and_add_no_guard(monkeypatch):
    model, _ = small()
    fast, timings, real = compiled(model, dynamic=True), [], tuner.time_runners
    monkeypatch.setattr(tuner, "time_runners", lambda *args: timings.append(1) or real(*args))
    counters.clear()
    for _ in range(2):
        for tokens in (9, 13, 16, 70, 128):
            x = small(tokens)[1]
            assert_matches(fast(x), simulate(model, x))
        ops.choices.clear()
    assert (len(timings), dynamo_graphs()) == (2, 1)


def test_nothing_is_tuned_during_capture(monkeypatch):
    model, x = small()
    expected = simulate(model, x)
    fp8_fx.quantize_(model)(x)
    ops.choices.clear()
    monkeypatch.setattr(tuner, "time_runners", None)
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="during CUDA-graph capture"), torch.cuda.graph(graph):
        y = model(x)
    graph.replay()
    assert_matches(y, expected)
    assert not ops.choices


def test_a_gated_block_trains_through_the_kernels():
    parts = {name: nn.Linear(128, 128) for name in ("gate", "up")}
    model = Layer(lambda m, x: F.silu(m.gate(x)) * m.up(x) + x, **parts).to(DEVICE)
    x = torch.randn(20, 128, device=DEVICE, requires_grad=True)
    with torch.enable_grad():
        y = compiled(model, kernel="fused")(x)
        got, wanted = (
            torch.autograd.grad(each.sum(), [x, *model.parameters()]) for each in (y, model(x))
        )
    assert_matches(y, simulate(model, x))
    for ours, eager in zip(got, wanted, strict=True):
        assert (ours - eager).norm() < 0.05 * eager.norm()


def test_quantize_peaks_at_the_model_plus_one_layer():
    torch.cuda.synchronize()
    empty = torch.cuda.memory_allocated()
    model = mlp(*[2048] * 9).to(DEVICE, torch.bfloat16)
    size = torch.cuda.memory_allocated() - empty
    torch.cuda.reset_peak_memory_stats()
    fp8_fx.quantize_(model)
    assert torch.cuda.max_memory_allocated() - empty <= size * 9 / 8
    assert torch.cuda.memory_allocated() - empty <= 0.52 * size


def test_a_converted_model_moves_between_devices():
    model, x = small()
    expected = simulate(model, x)
    fp8_fx.quantize_(model.cpu())
    fast = compiled(model, kernel="fused")
    assert_matches(compiled(model.to(DEVICE), kernel="fused")(x), expected)
    model.cpu().to(DEVICE)
    assert_matches(fast(x), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_layer_runs_on_its_own_device():
    model, x = (each.to("cuda:1") for each in small())
    assert_matches(compiled(model)(x), fp8_linear(x, *model.parameters()))
    assert torch.cuda.current_device() == 0
