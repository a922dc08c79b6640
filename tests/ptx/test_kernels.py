"""Real builds of the kernels, executed on the CPU and compared with the reference."""

from dataclasses import replace

import pytest
import torch
import triton

from benchmarks.cases import BF16, F16, F32, GPUS
from fp8_fx.formats.schemes import SCHEMES
from fp8_fx.kernels import reference
from fp8_fx.kernels.launch import fused
from fp8_fx.kernels.launch.fused import Fused
from fp8_fx.kernels.launch.norm import NormTensors, launch_norm
from fp8_fx.kernels.triton import counter_layout, norm
from fp8_fx.tuning.probe import Size, exact_operands
from tests.kernels.cases import CASES
from tests.ptx.bridge import executing
from tests.ptx.executor.faults import Fault
from tests.ptx.runs import (
    ARCHS,
    CPU,
    REST,
    SAMPLE,
    Run,
    can_run,
    looping,
    named,
    sample_outcome,
    sampled,
    shaped,
)

pytestmark = pytest.mark.ptx


@pytest.mark.parametrize("index", range(len(SAMPLE)), ids=map(str, SAMPLE))
def test_the_sample_matches_the_reference(index):
    mismatch, records = sample_outcome(index)
    assert records and mismatch is None


@pytest.mark.slow
@pytest.mark.parametrize("run", REST, ids=str)
def test_the_rest_match_the_reference(run):
    with executing(run.gpu, seed=REST.index(run)) as bridge:
        assert run.mismatch() is None
    assert bridge.records


def _on_one_card_each(cases):
    """The cards take turns, among those that can run a case and have more than its default."""
    for index, case in enumerate(cases):
        runs = [Run(arch, case) for arch in ARCHS if can_run(arch, case.problem)]
        runs = [run for run in runs if len(run.runners()) > 1]
        if runs:
            yield runs[index % len(runs)]


@pytest.mark.slow
@pytest.mark.parametrize("run", list(_on_one_card_each(CASES[::3])), ids=str)
def test_the_other_candidates_match_the_reference(run):
    _, *others = run.runners().items()
    with executing(run.gpu):
        mismatches = {name: run.mismatch(runner) for name, runner in others}
    assert mismatches == dict.fromkeys(mismatches)


def test_the_sample_reaches_every_scheme_card_and_variant():
    assert {run.case.problem.setting.scheme for run in SAMPLE} == set(SCHEMES)
    assert {run.arch for run in SAMPLE} == set(ARCHS)
    runners = [run.runner() for run in SAMPLE]
    assert {type(runner).__name__ for runner in runners} == {"Fused", "Split", "Dequantized"}
    configs = [runner.config for runner in runners if isinstance(runner, Fused)]
    assert {config.quantizers for config in configs} == {"each", "all", "lazy", "none"}
    assert {config.grouped for config in configs if config.experts} == {True, False}
    assert {config.norm.centered for config in configs if config.norm} == {True, False}
    assert any(config.SPLIT_K > 1 for config in configs)
    for switch in ("swap", "tma", "tma_store", "persistent", "gated", "prefetch", "unpacks_pairs"):
        assert {getattr(config, switch) for config in configs} == {True, False}, switch


COOPERATING = [
    sampled([looping()], True),
    sampled([looping("lazy_input")], True),
    sampled([named("sm_89", "few-split-k-siblings")], True),
    sampled([shaped("sm_80", "int8", "many")], False),
    sampled([shaped("sm_80", "int8", "many", "lazy_input")], False),
    sampled([shaped("sm_120", "nvfp4", "decode")], False),
    sampled([shaped("sm_120", "blockwise", "many", "lazy_input")], False),
    sampled([named("sm_90", "experts-many-blockwise")], False),
]


@pytest.mark.parametrize("run", COOPERATING)
def test_launches_reuse_their_counters_however_many_programs_are_resident(run):
    with executing(run.gpu) as bridge:
        for seed, resident in enumerate([1, 2, 64]):
            bridge.resident = resident
            assert run.mismatch(seed=seed) is None
            side = int(bridge.counters[0])
            assert side in (0, 1) and bridge.counters[counter_layout.DONE + side] == 0
            assert not bridge.counters[counter_layout.TILE_COUNTERS :].any()


def test_different_kernels_share_one_streams_counters():
    runs = [
        named("sm_90", "experts-many"),
        shaped("sm_90", "rowwise", "decode", "prefetch"),
        looping("lazy_input"),
        named("sm_90", "experts-many"),
    ]
    with executing(GPUS["sm_90"]):
        assert [run.mismatch() for run in runs] == [None] * len(runs)


@pytest.mark.slow
def test_lazy_bands_of_several_tiles():
    run = named("sm_89", "many-bounded", "lazy_input")
    run.case = replace(run.case, tokens=8400)  # There are more tiles of 64 tokens than bands.
    runner = Fused(run.case.problem, run.gpu, replace(run.runner().tile, BLOCK_M=64))
    with executing(run.gpu, resident=5) as bridge:
        assert run.mismatch(runner) is None
    assert not bridge.counters.any()


def test_split_k_gives_the_same_bits_in_any_order():
    run = named("sm_89", "few-split-k-siblings")
    operands = exact_operands(run.case.problem, Size(5), CPU)
    operands = operands._replace(x=torch.randn(5, run.case.K))
    for codes in operands.codes:  # Sums of these are rounded, so their order shows.
        codes.copy_(torch.randn(codes.shape).mul(2).exp().clamp(max=448))
    outputs = []
    for seed in range(3):
        with executing(run.gpu, seed, resident=4):
            outputs.append(torch.cat(run.runner()(operands), 1))
    assert run.runner().config.SPLIT_K > 2
    assert all(torch.equal(output, outputs[0]) for output in outputs[1:])


# The width, the dtype, and whether there are a bias and a weight. The last two loop over chunks.
NORMS = [(4096, BF16, True), (80, F16, False), (2051, F32, True), (8208, BF16, False)]


@pytest.mark.parametrize(
    "arch, width, dtype, has_vectors",
    [
        sampled([arch, *shape], shape == NORMS[index])
        for index, arch in enumerate(ARCHS)
        for shape in NORMS
    ],
)
def test_bias_residual_and_norm(arch, width, dtype, has_vectors):
    y, residual = (torch.randn(3, width).to(dtype) for _ in range(2))
    bias, weight = (torch.randn(width).to(dtype) if has_vectors else None for _ in range(2))
    normed, total = torch.empty(3, width), torch.empty_like(y)
    with executing(GPUS[arch]):
        launch_norm(NormTensors(y, bias, residual, weight, normed, total), 0.5)
    expected = reference.add_rms_norm(y, bias, residual, weight, 0.5, F32, dtype)
    torch.testing.assert_close(normed, expected[0])
    assert torch.equal(total, expected[1])


def test_the_bridge_leaves_triton_and_the_launchers_as_they_were():
    def state():
        run_norm = norm.fp8_add_rms_norm.run
        return triton.runtime.driver._active, Fused.launch, fused.counters_for, run_norm

    before = state()
    with pytest.raises(Fault), executing(GPUS["sm_90"]):
        assert all(new != old for new, old in zip(state(), before, strict=True))
        raise Fault
    assert state() == before
