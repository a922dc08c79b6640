"""Formats as values: what they refuse, and that nothing else needs to know them."""

from dataclasses import replace

import pytest
import torch

from fp8_fx.formats.blockwise import BLOCKWISE_INPUT, BLOCKWISE_WEIGHT
from fp8_fx.formats.format import E4M3, inverse_of
from fp8_fx.formats.fp8 import ROWWISE
from fp8_fx.formats.int8 import INT8, ROTATED_INT8
from fp8_fx.formats.mx import E8M0, MXFP8
from fp8_fx.formats.nvfp4 import E2M1, NVFP4
from fp8_fx.formats.schemes import SCHEMES, Scheme


@pytest.mark.parametrize(
    "format, changes",
    [
        (ROWWISE, {"block_size": 32}),
        (ROWWISE, {"block_rows": 128}),
        (ROWWISE, {"code": E2M1}),
        (BLOCKWISE_WEIGHT, {"block_size": 48}),
        (BLOCKWISE_WEIGHT, {"block_scale": None}),
        (BLOCKWISE_WEIGHT, {"per_tensor": True}),
        (NVFP4, {"per_tensor": False}),
        (NVFP4, {"block_size": 32}),
        (MXFP8, {"block_rows": 2}),
        (MXFP8, {"code": INT8}),
        (ROTATED_INT8, {"per_tensor": True}),
    ],
)
def test_an_impossible_format_is_refused(format, changes):
    with pytest.raises(ValueError, match=type(format).__name__):
        replace(format, **changes)


def test_a_scheme_needs_formats_that_meet():
    with pytest.raises(ValueError, match="format of one row"):
        Scheme(MXFP8, BLOCKWISE_INPUT, "weight_only")


@pytest.mark.parametrize("format", dict.fromkeys(each.weights for each in SCHEMES.values()))
def test_a_quantized_matrix_has_its_formats_layout(format):
    values = torch.randn(130, 256)
    quantized, empty = format.quantize(values), format.empty(values.shape, "meta")
    assert quantized.format == format and quantized.shape == (130, 256)
    assert [(x.dtype, x.shape) for x in quantized.tensors.values()] == [
        (x.dtype, x.shape) for x in empty.tensors.values()
    ]
    limit = 0.15 if format.code == E2M1 else 0.03
    assert (quantized.dequantize() - values).norm() < limit * values.norm()


def test_mx_scales_are_the_smallest_powers_of_two_that_do_not_saturate():
    values = torch.tensor([448.0, 449, 1, 0, torch.inf])[:, None].expand(5, 32)
    assert MXFP8.quantize(values).block_scales.flatten().tolist() == [127, 128, 119, 2, 255]
    every = torch.arange(256, dtype=torch.uint8)
    expected = every.view(torch.float8_e8m0fnu).float()
    torch.testing.assert_close(E8M0.decode(every), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", [ROWWISE, NVFP4, MXFP8, BLOCKWISE_WEIGHT])
def test_the_fast_rounding_of_a_search_gives_the_formats_codes(format):
    values = torch.randn(130, 256) * torch.randn(130, 256).mul(2).exp()
    plain = format.quantize(values)
    codes = format.code.nearest(values * inverse_of(plain.value_scales()))
    assert torch.equal(plain.with_codes(codes).dequantize(), plain.dequantize())


@pytest.mark.parametrize("code", [E4M3, E2M1])
def test_the_fast_rounding_takes_ties_to_even_and_saturates(code):
    values = torch.arange(-(2**18), 2**18) / 2**10 * torch.tensor([[1], [2]])
    stored = code.encode(values.clamp(-code.largest, code.largest)).to(code.dtype)
    assert torch.equal(code.nearest(values), code.decode(stored))


@pytest.mark.parametrize("format", dict.fromkeys(each.weights for each in SCHEMES.values()))
def test_a_range_of_inputs_has_the_same_values(format):
    quantized = format.quantize(torch.randn(130, 512))
    assert torch.equal(quantized.inputs(256, 512).dequantize(), quantized.dequantize()[:, 256:])
    assert (quantized.inputs(8, 24) is None) == (format.block_size > 0 or format == ROTATED_INT8)
