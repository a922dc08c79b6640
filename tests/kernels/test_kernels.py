"""The kernels against the reference: on the GPU if there is one, else in the interpreter."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from benchmarks.cases import BF16, F32, GATE, GATE_UP, GPUS, GROUPED, QKV, Case, using
from fp8_fx import ops
from fp8_fx.formats.format import FLOATS
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels import reference
from fp8_fx.kernels.devices import H100, gpu_of
from fp8_fx.kernels.launch.dequantizer import DequantizeArguments, Dequantizer
from fp8_fx.kernels.launch.fused import Fused, LinearArguments
from fp8_fx.kernels.launch.quantizer import QuantizeArguments, Quantizer
from fp8_fx.kernels.launch.split import Split
from fp8_fx.kernels.launch.tiles import Tile, candidate_tiles, count_tiles
from fp8_fx.kernels.problem import Operands
from fp8_fx.kernels.triton import counter_layout
from fp8_fx.tuning.check import mismatch
from fp8_fx.tuning.probe import Size, exact_operands
from fp8_fx.tuning.select import candidates
from tests.conftest import HAS_GPU
from tests.helpers import DEVICE, assert_matches, record_launches
from tests.kernels.cases import CASES

# With so few processors, small problems reach the large persistent tiles.
SMALL_GPU = replace(gpu_of(DEVICE), processors=4)
BY_NAME = {case.name: case for case in CASES}
interpreter_only = pytest.mark.skipif(HAS_GPU, reason="needs the interpreter")


def fused(case, gpu=SMALL_GPU):
    return Fused(case.problem, gpu, candidate_tiles(case.problem, gpu)[0])


@pytest.mark.quick_cases(
    r"(decode|few-no|weight-only|tensorwise|e4m3|experts-few|rms-decode).*|many|.*-few-.*"
)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_candidate_matches_the_reference(case):
    runners = candidates(case.problem, SMALL_GPU, "auto")
    runners.pop("scaled_mm", None)
    faults = {
        name: mismatch(case.problem, case.size, DEVICE, runner) for name, runner in runners.items()
    }
    assert runners and faults == dict.fromkeys(runners)


def test_the_cases_reach_every_variant():
    builds = [
        Fused(case.problem, replace(H100, processors=4), tile).config
        for case in CASES
        for tile in candidate_tiles(case.problem, replace(H100, processors=4))
    ]
    assert {build.quantizers for build in builds} == {"each", "all", "lazy", "none"}
    for switch in ("swap", "tma", "tma_store", "store_halves", "persistent", "gated"):
        assert {getattr(build, switch) for build in builds} == {True, False}, switch
    assert {(build.grouped, build.persistent) for build in builds if build.experts} == {
        (True, True),
        (True, False),
        (False, False),
    }
    assert {build.SPLIT_K for build in builds} >= {1, 2}
    assert {build.COLUMNS < build.K for build in builds} == {True, False}


@pytest.mark.parametrize(
    "name, dtype, setting",
    [
        *((name, dtype, Setting()) for name in ("decode-odd", "many") for dtype in FLOATS),
        ("few-no-bias", BF16, Setting(scale_ub=3.0)),
        ("few-long-odd-rows", F32, Setting(scale_ub=3.0)),
        ("few-no-bias", BF16, Setting("tensorwise")),
        ("few-long-odd-rows", F32, Setting("blockwise", 3.0)),
        ("few-no-bias", BF16, Setting("blockwise", ue8m0=True)),
        ("few-no-bias", BF16, Setting("nvfp4")),
        ("decode", F32, Setting("nvfp4")),
        ("few-no-bias", BF16, Setting("mxfp8")),
        ("decode", F32, Setting("mxfp8", 3.0)),
        ("few-no-bias", BF16, Setting("mxfp4")),
        ("few-no-bias", BF16, Setting("int8")),
        ("decode", F32, Setting("int8", 3.0)),
        ("few-long-odd-rows", F32, Setting("int8")),
    ],
)
@pytest.mark.parametrize("path", [Fused, Split])
def test_codes_match_bit_for_bit(monkeypatch, path, name, dtype, setting):
    if SMALL_GPU.arch == "sm_89":
        pytest.skip("this card casts through fp16")
    case = replace(BY_NAME[name], dtype=dtype, Ns=(16,))
    problem = replace(case.problem, setting=setting)
    x = torch.randn(case.tokens, case.K) * torch.randn(case.tokens, case.K).mul(2).exp()
    operands = exact_operands(problem, case.size, DEVICE)._replace(x=x.to(DEVICE, dtype))
    launches = record_launches(monkeypatch)
    path(problem, SMALL_GPU, candidate_tiles(problem, SMALL_GPU)[0])(operands)
    expected = setting.input_format.quantize(
        operands.x, scale=operands.x_scale, scale_ub=setting.scale_ub
    )
    arguments, config = launches[0].arguments, launches[0].arguments["CFG"]
    wanted = {
        "x_codes": expected.codes,
        "x_scales": expected.scale,
        "x_block_scales": expected.block_scales,
    }
    if config.stores_values:
        wanted |= {
            "x_codes": expected.unscaled().to(config.format.exact_dtype),
            "x_block_scales": None,
        }
    if config.transposes_scales:
        wanted["x_block_scales"] = expected.block_scales.T.contiguous()
    for key, tensor in wanted.items():
        assert (arguments[key] is None) == (tensor is None)
        if tensor is not None:  # Scratch goes on past its end.
            got = arguments[key].flatten()[: tensor.numel()]
            bits = tensor.dtype if config.stores_values else torch.uint8  # Values may be -0 or 0.
            assert torch.equal(got.view(bits), tensor.flatten().view(bits))


@pytest.mark.parametrize("name", ["decode", "few-no-bias", "many", "many-gated-residual"])
def test_fused_is_one_launch_and_split_is_two(monkeypatch, name):
    case = BY_NAME[name]
    operands = exact_operands(case.problem, case.size, DEVICE)
    launches = record_launches(monkeypatch)
    fused(case)(operands)
    assert [each.name for each in launches] == ["fp8_linear"]
    Split(case.problem, SMALL_GPU, candidate_tiles(case.problem, SMALL_GPU)[0])(operands)
    assert [each.name for each in launches[1:]] == ["fp8_quantize", "fp8_linear"]


@interpreter_only
@pytest.mark.parametrize("name", ["few-split-k-siblings", "many-odd", "experts-few"])
def test_shuffled_programs_reuse_their_flags(monkeypatch, name):
    from tests.interpreter import reorder_programs

    case, shared = BY_NAME[name], torch.zeros(counter_layout.SIZE, dtype=torch.int32)
    monkeypatch.setattr("fp8_fx.kernels.launch.fused.counters_for", lambda device: shared)
    for seed in range(3):
        with monkeypatch.context() as patch:
            reorder_programs(patch, seed)
            assert mismatch(case.problem, case.size, DEVICE, fused(case)) is None
        side = (seed + 1) % 2
        assert (shared[0], shared[counter_layout.DONE + side]) == (side, 0)
        assert not shared[counter_layout.TILE_COUNTERS :].any()


@pytest.mark.quick_cases(r"many-odd.*")
@interpreter_only
@pytest.mark.parametrize(
    "name, tokens", [("many-odd", 200), ("many-siblings-aligned", 140), ("many-bounded", 8400)]
)
def test_lazy_programs_in_any_order_leave_their_counters_clear(monkeypatch, name, tokens):
    from tests.interpreter import reorder_programs

    case, shared = (
        replace(BY_NAME[name], tokens=tokens),
        torch.zeros(counter_layout.SIZE, dtype=torch.int32),
    )
    monkeypatch.setattr("fp8_fx.kernels.launch.fused.counters_for", lambda device: shared)
    reorder_programs(monkeypatch, 0)
    tile = next(each for each in candidate_tiles(case.problem, SMALL_GPU) if each.lazy_input)
    tile = replace(tile, BLOCK_M=64)  # With 8,400 tokens, a band then has two tiles.
    assert mismatch(case.problem, case.size, DEVICE, Fused(case.problem, SMALL_GPU, tile)) is None
    assert not shared.any()


@interpreter_only
@pytest.mark.parametrize(
    "arch, wanted, case",
    [
        ("sm_100", "swizzled", Case("", 130, 512, (144,), options=using("nvfp4"))),
        ("sm_100", "swizzled", Case("", 70, 256, (16, 272), options=using("mxfp8"))),
        ("sm_121", "dequantizing", BY_NAME["nvfp4-few-siblings"]),
        ("sm_90", "split_k=2", Case("", 70, 2048, (24,), options=using("weight_only"))),
        ("sm_75", "", BY_NAME["weight-only-gated"]),
        *(
            ("sm_75", "int_mm", BY_NAME[f"int8-{x}"])
            for x in ("many-gated", "odd-bounded", "experts")
        ),
        ("sm_75", "", Case("", 9, 144, (130,), options=using("blockwise_weight_only", **GROUPED))),
    ],
)
def test_candidates_of_other_cards(arch, wanted, case):
    runners = candidates(case.problem, replace(SMALL_GPU, arch=arch), "auto")
    faults = [mismatch(case.problem, case.size, DEVICE, runners[x]) for x in runners if wanted in x]
    assert faults and not any(faults)


@interpreter_only
@pytest.mark.parametrize(
    "arch, name",
    [
        ("sm_80", "weight-only-decode"),
        ("sm_80", "weight-only-siblings"),
        ("sm_80", "blockwise-weight-only"),
        ("sm_80", "e4m3-input-few"),
        ("sm_80", "blockwise-e4m3-input"),
        ("sm_89", "many-gated-residual"),
        ("sm_89", "many-precise"),
        ("sm_120", "many"),
        ("sm_120", "blockwise-many-gated"),
        ("gfx942", "decode-siblings"),
        ("gfx942", "many"),
        ("gfx942", "e4m3-input-few"),
        ("gfx942", "weight-only-gated"),
        ("gfx942", "blockwise-few-odd"),
        ("gfx942", "nvfp4-few-siblings"),
        ("sm_80", "nvfp4-weight-only"),
        ("sm_100", "nvfp4-decode"),
        ("sm_100", "nvfp4-many-gated"),
        ("sm_120", "nvfp4-few-siblings"),
        ("sm_120", "experts-nvfp4"),
        ("sm_100", "mxfp8-many-gated"),
        ("sm_120", "mxfp8-decode"),
        ("gfx950", "mxfp8-few-siblings"),
        ("gfx942", "mxfp8-few-siblings"),
        ("sm_80", "mxfp8-weight-only"),
        ("sm_100", "mxfp4-many-gated"),
        ("gfx950", "mxfp4-decode"),
        ("sm_80", "int8-many-gated"),
        ("gfx942", "int8-few-siblings"),
    ],
)
def test_code_paths_of_other_cards(arch, name):
    case, gpu = BY_NAME[name], replace(SMALL_GPU, arch=arch, shared_memory=65_536)
    assert mismatch(case.problem, case.size, DEVICE, fused(case, gpu)) is None


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "arch, scheme",
    [
        (SMALL_GPU.arch, "weight_only"),
        ("sm_80", "weight_only"),
        (SMALL_GPU.arch, "int8_weight_only"),
        (SMALL_GPU.arch, "rowwise"),
        ("gfx942", "rowwise"),
    ],
)
def test_every_finite_code_decodes_exactly(arch, scheme, dtype):
    if HAS_GPU and arch == "gfx942":
        pytest.skip("needs the interpreter")
    bits = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    codes = bits[bits & 0x7F != 0x7F].view(torch.float8_e4m3fn)[:, None]
    if scheme == "int8_weight_only":
        codes = bits.view(torch.int8)[:, None]
    if arch == "gfx942":  # As `prepare` leaves a weight there.
        codes = codes[codes.view(torch.uint8) != 0x80][:, None]
    setting = replace(BY_NAME["decode"].problem.setting, scheme=scheme)
    case = Case("", 1, 1, (len(codes),), dtype, {"setting": setting, "biases": (None,)})
    x = torch.full((1, 1), 448.0, dtype=dtype, device=DEVICE)
    scales = torch.full(codes.shape, 2.0**-4, device=DEVICE)
    (y,) = fused(case, replace(SMALL_GPU, arch=arch))(Operands(x, [codes], [scales], [None]))
    assert torch.equal(y, (codes.float().T * 28).to(dtype))


@pytest.mark.parametrize("fault", ["bias", "term"])
def test_the_check_sees_small_faults(fault):
    case = BY_NAME["decode"]

    def faulty(operands):
        x = operands.x.clone()
        x[:, 300] *= fault != "term"
        biases = [None] if fault == "bias" else operands.biases
        return reference.linear(case.problem, operands._replace(x=x, biases=biases))

    assert mismatch(case.problem, Size(2), DEVICE, faulty)


@pytest.mark.parametrize("kernel", ["fused", "reference"])
@pytest.mark.parametrize("width, dtype, vectors", [(64, BF16, True), (2051, F32, False)])
def test_bias_residual_and_norm(kernel, width, dtype, vectors):
    y, residual = torch.randn(2, 2, 3, width, device=DEVICE).to(dtype)
    bias, weight = torch.randn(2, width, device=DEVICE).to(dtype) if vectors else (None, None)
    normed, total = ops.add_rms_norm(y, bias, residual, weight, 0.5, F32, dtype, kernel)
    assert_matches(total, (y.double() + residual + (bias if vectors else 0)).to(dtype))
    expected = total.double() / (total.double().square().mean(-1, keepdim=True) + 0.5).sqrt()
    assert_matches(normed, (expected * (weight if vectors else 1)).float())


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_checks_weights_are_exact_in_tf32(scheme):
    problem = Case("", 3, 1024, (130,), options={"setting": Setting(scheme)}).problem
    values = exact_operands(problem, Size(3), DEVICE).weights(problem.format)[0].dequantize()
    assert not (values.view(torch.int32) & 0x1FFF).any()


@pytest.mark.parametrize("arch", GPUS)
def test_every_kind_of_problem_has_a_tile(arch):
    for scheme, tokens, gated, experts in product(SCHEMES, (1, 32, 512), (False, True), (0, 8)):
        options = {"setting": Setting(scheme), "gated": gated, "experts": experts}
        case = Case(
            "", tokens, 256, (256,) * (1 + gated), options=options | {"grouped": experts > 0}
        )
        tiles = candidate_tiles(case.problem, GPUS[arch])
        assert tiles and all(tile.num_stages >= 2 for tile in tiles)


@pytest.mark.parametrize("arch", GPUS)
def test_split_k_never_needs_more_counters_than_there_are(arch):
    for scheme, M, N, dtype in product(SCHEMES, (1, 256, 4096, 10**6), (64, 4096), (BF16, F32)):
        case = Case("", M, 8192, (N,), dtype, using(scheme))
        for tile in candidate_tiles(case.problem, GPUS[arch]):
            room = counter_layout.LAZY - counter_layout.TILE_COUNTERS
            assert tile.split_k == 1 or count_tiles(M, (N,), tile) <= room


def test_lazy_input_cannot_go_with_split_k():
    with pytest.raises(ValueError, match="lazy_input and split K"):
        Tile(128, 128, 64, 8, 4, split_k=2, lazy_input=True)


@pytest.mark.parametrize(
    "arch, scheme, most",
    [
        ("sm_80", "int8", 38),
        ("sm_80", "weight_only", 20),
        ("sm_80", "nvfp4_weight_only", 17),
        ("sm_90", "rowwise", 52),
        ("sm_90", "int8", 50),
        ("sm_90", "nvfp4", 40),
        ("sm_90", "weight_only", 26),
        ("sm_90", "nvfp4_weight_only", 22),
    ],
)
def test_how_many_candidates_a_llama_builds_before_its_first_token(arch, scheme, most):
    layers = [(4096, QKV, {}), (4096, (4096,), {}), (4096, GATE_UP, GATE), (14336, (4096,), {})]
    cases = [
        Case("", tokens, K, Ns, options=using(scheme, **options))
        for tokens, (K, Ns, options) in product((512, 1), layers)
    ]
    assert sum(len(candidates(case.problem, GPUS[arch], "auto")) for case in cases) <= most


def test_amd_gets_another_build_for_a_storage_of_two_gibibytes(monkeypatch):
    case, builds = Case("", 2, 4096, (4096,)), []
    monkeypatch.setattr(Fused.kernel, "run", lambda *_, **__: builds.append(1) or "a build")
    launcher = fused(case, GPUS["gfx942"])
    for M in (2, 2**18):
        launcher(
            exact_operands(case.problem, Size(2), torch.device("meta"))._replace(
                x=torch.empty(M, 4096, dtype=BF16, device="meta")
            )
        )
    assert len(builds) == len(launcher.builds) == 2


@pytest.mark.parametrize(
    "arguments, launcher",
    [(LinearArguments, Fused), (QuantizeArguments, Quantizer), (DequantizeArguments, Dequantizer)],
)
def test_named_arguments_are_in_the_order_of_their_kernels_parameters(arguments, launcher):
    assert list(arguments._fields) == launcher.kernel.arg_names
