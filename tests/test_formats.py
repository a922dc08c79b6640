"""Formats as values: what they refuse, and that nothing else needs to know them."""

from dataclasses import replace

import pytest
import torch

from fp8_fx.formats.blockwise import BLOCKWISE_INPUT, BLOCKWISE_WEIGHT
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
