"""Every code of each format, through the compiled products, dequantizer and quantizer."""

import itertools
import math

import pytest
import torch

from benchmarks.cases import BF16, F16, F32, GPUS
from fp8_fx.formats.format import E4M3
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels.launch.dequantizer import Dequantizer
from fp8_fx.kernels.launch.fused import Fused
from fp8_fx.kernels.launch.quantizer import Quantizer
from fp8_fx.kernels.launch.tiles import candidate_tiles
from fp8_fx.kernels.problem import Operands, Problem
from tests.ptx.bridge import executing
from tests.ptx.runs import ARCHS, CPU, can_run, sampled

pytestmark = pytest.mark.ptx
K = N = 256
BYTES = torch.arange(256, dtype=torch.uint8)
QUANTIZING = [name for name, scheme in SCHEMES.items() if scheme.inputs]
WEIGHT_ONLY = [name for name in SCHEMES if name not in QUANTIZING]


def problem_of(scheme, tokens, input_dtype=F32):
    """Its output is fp32, which holds every value. A rotation would mix the codes."""
    setting = Setting(scheme, rotate=scheme != "int8")
    return Problem(M=tokens, K=K, Ns=(N,), input_dtype=input_dtype, dtype=F32, setting=setting)


def on_cards(schemes):
    pairs = itertools.product(ARCHS, schemes)
    return [(arch, scheme) for arch, scheme in pairs if can_run(arch, problem_of(scheme, 1))]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def weight_of_all_codes(format):
    """Each row has every code, each column too, and each row has another block scale."""
    weight = format.empty((N, K), CPU)
    codes = BYTES[:, None] + BYTES[None, :]
    if format.code.packing == 2:
        codes = codes[:, ::2] % 16 + codes[:, 1::2] % 16 * 16
    weight.codes.view(torch.uint8).copy_(codes)
    weight.scale.fill_(1)
    if format.is_microscaled:
        weight.block_scales.view(torch.uint8).copy_(BYTES[:, None])
    elif format.block_scale:
        weight.block_scales.copy_(torch.tensor([[1, 0.25], [8, 0.5]]))
    return weight


def finite_weight(format, dtype):
    """Without what a main loop need not handle: NaN, and values that `dtype` cannot hold."""
    weight = weight_of_all_codes(format)
    if format.code == E4M3:
        weight.codes.view(torch.uint8)[weight.codes.float().isnan()] = 0
    if format.block_scale == E4M3:  # These have no sign.
        weight.block_scales.view(torch.uint8).remainder_(127)
    elif format.is_microscaled:
        lowest, highest = (-14, 6) if dtype == F16 else (-117, 109)
        weight.block_scales.clamp_(127 + lowest, 127 + highest)
    return weight


PRODUCTS = [
    *((arch, scheme, BF16, 256) for arch, scheme in on_cards(SCHEMES) if scheme != "tensorwise"),
    *itertools.product(["sm_80", "sm_90"], WEIGHT_ONLY, [F16], [64]),
    ("sm_80", "weight_only", F32, 64),
    *(("sm_90", f"{name}_weight_only", BF16, 16) for name in ("nvfp4", "mxfp4", "mxfp8")),
]
SAMPLED_PRODUCTS = [
    *itertools.product(["sm_80"], ["weight_only", "int8_weight_only"], [BF16], [256]),
    *itertools.product(["sm_80"], ["weight_only", "int8_weight_only"], [F16], [64]),
    ("sm_89", "mxfp4_weight_only", BF16, 256),
    ("sm_80", "nvfp4_weight_only", BF16, 256),
    ("sm_80", "nvfp4_weight_only", F16, 64),
    ("sm_80", "mxfp8_weight_only", BF16, 256),
    ("sm_90", "mxfp8_weight_only", F16, 64),
    ("sm_90", "rowwise", BF16, 256),
    ("sm_120", "nvfp4", BF16, 256),
]


@pytest.mark.parametrize(
    "arch, scheme, dtype, tokens", [sampled(row, row in SAMPLED_PRODUCTS) for row in PRODUCTS]
)
def test_a_product_with_the_identity_decodes_every_code(arch, scheme, dtype, tokens):
    problem, gpu = problem_of(scheme, tokens, dtype), GPUS[arch]
    weight = finite_weight(problem.format, dtype)
    peak = 1 if problem.weight_only else problem.format.code.largest  # Its scale is one.
    scale = torch.ones(1) if problem.setting.has_tensor_scale else None
    operands = Operands(None, biases=[None], x_scale=scale).with_weights([weight])
    runner = Fused(problem, gpu, candidate_tiles(problem, gpu)[0])
    with executing(gpu):
        batches = (peak * torch.eye(K, dtype=dtype)).split(tokens)
        got = torch.cat([runner(operands._replace(x=x))[0] for x in batches])
    assert_same(got, peak * weight.dequantize().T)


@pytest.mark.parametrize(
    "arch, scheme", [sampled(row, row[0] == "sm_80") for row in on_cards(WEIGHT_ONLY)]
)
def test_the_dequantizer_decodes_every_code_with_every_scale(arch, scheme):
    problem = problem_of(scheme, 128)
    weight = weight_of_all_codes(problem.format)
    with executing(GPUS[arch]):
        got = Dequantizer(problem, GPUS[arch])(weight, like=torch.empty(0))
    assert_same(got, weight.dequantize())


def quantize(arch, problem, x):
    """What the kernel makes of `x`, and what the reference makes of it."""
    scale = torch.ones(1) if problem.setting.has_tensor_scale else None
    with executing(GPUS[arch]):
        operands = Quantizer(problem, GPUS[arch])(Operands(x, x_scale=scale))
    expected = problem.setting.input_format.quantize(x, scale=scale)
    return operands.quantized_input(problem.setting), expected


def assert_same_bits(got, expected):
    for name, tensor in expected.tensors.items():
        assert_same(got.tensors[name].view(torch.uint8), tensor.view(torch.uint8))


def code_values(code):
    """In ascending order. The quantizer never writes int8's -128."""
    values = code.decode(BYTES.view(code.dtype))
    return values[values.abs() <= code.largest].unique()


def midpoints(code):
    values = code_values(code)
    return (values[:-1] + values[1:]) / 2


def with_neighbours(values):
    infinity = values.new_tensor(math.inf)
    return torch.cat([values, values.nextafter(infinity), values.nextafter(-infinity)])


def in_rows(values, code):
    """Rows of K in which every 16 begin with the largest code, so that all scales are one."""
    values = torch.nn.functional.pad(values, (0, -len(values) % (K // 16 * 15))).view(-1, 15)
    return torch.nn.functional.pad(values, (1, 0), value=code.largest).view(-1, K)


SAMPLED_QUANTIZERS = [
    ("sm_80", "int8"),
    ("sm_89", "rowwise"),
    ("sm_90", "blockwise"),
    ("sm_90", "mxfp4"),
    ("sm_120", "mxfp8"),
    ("sm_120", "nvfp4"),
]
QUANTIZERS = [sampled(row, row in SAMPLED_QUANTIZERS) for row in on_cards(QUANTIZING)]


@pytest.mark.parametrize("arch, scheme", QUANTIZERS)
def test_the_quantizer_writes_every_code_and_rounds_ties_to_even(arch, scheme):
    problem = problem_of(scheme, 64)
    format, code = problem.format, problem.format.code
    near_ties = with_neighbours(midpoints(code).half()).float()
    x = in_rows(torch.cat([code_values(code), near_ties, torch.tensor([-(2.0**-14)])]), code)
    if format.is_microscaled:  # One block for each scale whose largest value is finite.
        scales = format.block_scale.decode(BYTES.view(format.block_scale.dtype))
        peaks = (scales.abs() * code.largest).nan_to_num(0, 0)
        x = torch.cat([x, peaks.repeat_interleave(format.block_size).view(-1, K)])
    got, expected = quantize(arch, problem, x)
    assert_same_bits(got, expected)
    assert torch.equal(code.decode(got.codes).unique(), code_values(code))
    assert not format.is_microscaled or len(got.block_scales.view(torch.uint8).unique()) >= 127


@pytest.mark.parametrize(
    "arch", [sampled([arch], arch == "sm_89") for arch in ("sm_89", "sm_90", "sm_120")]
)
def test_e4m3_is_rounded_once(arch):
    x = in_rows(with_neighbours(midpoints(E4M3)), E4M3)
    assert_same_bits(*quantize(arch, problem_of("rowwise", 64), x))


@pytest.mark.parametrize("arch, scheme", QUANTIZERS)
def test_nan_and_infinity_spoil_only_their_own_tokens(arch, scheme):
    problem = problem_of(scheme, 64)
    x = in_rows(code_values(problem.format.code), problem.format.code)[:1].repeat(5, 1)
    x[1, 7], x[2, 100], x[3] = math.nan, -math.inf, 0
    got, expected = quantize(arch, problem, x)
    values, good = got.dequantize(), [0, 3, 4]
    assert values.isfinite().all(1).tolist() == [True, False, False, True, True]
    assert_same(values[good], expected.dequantize()[good])


@pytest.mark.slow
@pytest.mark.parametrize("arch, scheme", on_cards(QUANTIZING))
def test_random_values_get_the_references_bits(arch, scheme):
    """With int8's rotation."""
    problem = Problem(M=64, K=K, Ns=(N,), input_dtype=F32, setting=Setting(scheme))
    x = torch.randn(61, K) * torch.randn(61, K).mul(2).exp()
    got, expected = quantize(arch, problem, x)
    assert_same_bits(got, expected)
