"""What only parallel hardware can show: races, CUDA graphs, streams and very large operands."""

from dataclasses import replace

import pytest
import torch

from benchmarks.cases import BF16, F32, GATE, Case, using
from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels import reference
from fp8_fx.kernels.devices import gpu_of
from fp8_fx.kernels.launch import counters
from fp8_fx.kernels.launch.fused import Fused
from fp8_fx.kernels.launch.split import Split
from fp8_fx.kernels.launch.tiles import candidate_tiles
from fp8_fx.kernels.problem import Operands
from fp8_fx.tuning.check import mismatch
from fp8_fx.tuning.probe import Size, exact_operands
from fp8_fx.tuning.select import candidates
from fp8_fx.weights.packing import quantize_weight
from tests.helpers import DEVICE

pytestmark = pytest.mark.gpu

EXPERTS = {"experts": 8, "grouped": True}
LARGE = [
    Case("decode-qkv", 1, 4096, (4096, 1024, 1024)),
    Case("decode-split-k", 1, 14336, (4096,), options={"residual": BF16}),
    Case("few-split-k", 13, 14336, (1024,)),
    Case("few-gated", 16, 4096, (14336, 14336), options=GATE),
    Case("middling", 200, 4096, (4096,)),
    Case("prefill-qkv", 2000, 4096, (4096, 1024, 1024)),
    Case("prefill-gated", 1000, 2048, (5632, 5632), options=GATE),
    Case("lazy", 9000, 4096, (4096, 1024)),
    Case("lazy-one-wave", 300, 4096, (1024,)),
    Case("ragged", 777, 1001, (5003,)),
    *(
        Case(f"{scheme}-{tokens}", tokens, 4096, (4096, 1024), options=using(scheme))
        for scheme in ("tensorwise", "blockwise", "nvfp4", "mxfp8", "mxfp4", "int8")
        for tokens in (1, 13, 1000)
    ),
    *(
        Case(f"experts-{scheme}-{tokens}", tokens, 2048, (1536,), options=using(scheme, **EXPERTS))
        for scheme in ("rowwise", "blockwise")
        for tokens in (20, 3000)
    ),
]


def fused_and_split(case):
    gpu = gpu_of(DEVICE)
    tile = candidate_tiles(case.problem, gpu)[0]
    ours = replace(tile, lazy_input=case.name.startswith("lazy"))
    return Fused(case.problem, gpu, ours), Split(case.problem, gpu, tile)


def rounds(case, count):
    """Operands that differ from round to round, so that stale scratch gives a wrong result."""
    operands = exact_operands(case.problem, case.size, DEVICE)
    return [operands._replace(x=torch.randn_like(operands.x)) for _ in range(count)]


def differences(got, expected):
    return sum((a != b).sum() for a, b in zip(got, expected, strict=True))


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_every_candidate_matches_at_full_size(case):
    runners = candidates(case.problem, gpu_of(DEVICE), "auto")
    runners.pop("scaled_mm", None)
    for name, runner in runners.items():
        assert mismatch(case.problem, case.size, DEVICE, runner) is None, name


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_fused_equals_split_two_thousand_times(case):
    fused, split = fused_and_split(case)
    inputs = rounds(case, 5)
    expected = [split(each) for each in inputs]
    wrong = sum(differences(fused(inputs[n % 5]), expected[n % 5]) for n in range(2000))
    assert wrong == 0


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_two_streams_at_once(case):
    fused, split = fused_and_split(case)
    inputs, streams = rounds(case, 3), [torch.cuda.Stream(), torch.cuda.Stream()]
    expected = [split(each) for each in inputs]
    torch.cuda.synchronize()
    outputs = []
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # Both queues fill up, then drain together.
    for n in range(60):
        with torch.cuda.stream(streams[n % 2]):
            outputs.append(fused(inputs[n % 3]))
    torch.cuda.synchronize()
    assert sum(differences(got, expected[n % 3]) for n, got in enumerate(outputs)) == 0


@pytest.mark.parametrize("spares", [True, False])
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_graphs_captured_on_one_stream_replay_on_two(case, spares, monkeypatch):
    fused, split = fused_and_split(case)
    inputs, graphs, outputs = rounds(case, 2), [torch.cuda.CUDAGraph() for _ in range(2)], []
    fused(inputs[0])
    if not spares:
        monkeypatch.setitem(counters._spare, DEVICE, [])
    for graph, operands in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            outputs.append([fused(operands) for _ in range(3)])
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for _ in range(30):
        expected = [split(each._replace(x=each.x.normal_())) for each in inputs]
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for results, wanted in zip(outputs, expected, strict=True):
            assert sum(differences(got, wanted) for got in results) == 0


@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_a_chain_of_launches_waits_for_each_link(tokens):
    """Each launch may begin before the previous one ends, and reads what that one writes."""
    case = Case("", tokens, 4096, (4096,))
    fused, split = fused_and_split(case)
    (operands,) = rounds(case, 1)

    def chain(runner, after_each):
        x = operands.x
        for _ in range(20):
            (x,) = runner(operands._replace(x=x))
            after_each()
        return x

    expected = chain(split, torch.cuda.synchronize)
    for runner in (fused, split):
        chain(runner, lambda: None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            got = chain(runner, lambda: None)
        for _ in range(50):
            graph.replay()
            assert torch.equal(got, expected)


@pytest.mark.parametrize(
    "tokens, K, width",
    [(2**19 + 5, 4096, 64), (2**19 + 5, 64, 4096), (2**19 + 5, 64, 4099), (3, 4096, 2**19 + 64)],
)
def test_more_than_two_to_the_31_elements(tokens, K, width):
    case = Case("", tokens, K, (width,))
    small = exact_operands(
        Case("", 1, K, (min(width, 4099),)).problem, Size(min(tokens, 7)), DEVICE
    )

    def tiled(tensor, count):
        return tensor[torch.arange(count, device=DEVICE) % len(tensor)]

    weight = [[tiled(each[0], width)] for each in (small.codes, small.scales, small.biases)]
    operands = Operands(tiled(small.x, tokens), *weight)
    (got,) = fused_and_split(case)[0](operands)
    corner = Operands(operands.x[-3:], *([each[0][-64:]] for each in weight))
    torch.testing.assert_close(got[-3:, -64:], reference.linear(case.problem, corner)[0])


@pytest.mark.parametrize("tokens", [16, 512])
def test_precise_accumulation_is_closer_to_the_reference(tokens):
    errors = {}
    for fast in (True, False):
        case = Case("", tokens, 8192, (1024,), F32, {"setting": Setting(fast_accum=fast)})
        torch.manual_seed(0)
        _, codes, scale, *_ = quantize_weight(
            torch.randn(1024, 8192, device=DEVICE), case.problem.format
        )
        operands = rounds(case, 1)[0]._replace(codes=[codes], scales=[scale])
        (got,) = fused_and_split(case)[0](operands)
        (expected,) = reference.linear(case.problem, operands)
        errors[fast] = float((got - expected).norm() / expected.norm())
    assert errors[False] <= errors[True] < 5e-3
    assert errors[False] < 3e-4
