"""The executor's number formats, against PyTorch's."""

from fractions import Fraction

import numpy as np
import pytest
import torch

from tests.ptx.executor import numbers

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}


def all_codes(name):
    dtype = numbers.FLOATS[name].dtype
    bits = np.arange(np.iinfo(dtype).max + 1).astype(dtype)
    return bits, torch.from_numpy(bits.view(np.uint8)).view(DTYPES[name]).float()


@pytest.fixture(autouse=True)
def _quiet_nans():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", DTYPES)
def test_every_code_decodes_and_encodes_again(name):
    format, (bits, values) = numbers.FLOATS[name], all_codes(name)
    np.testing.assert_array_equal(format.decode(bits), values.numpy())
    expected = np.where(values.isnan(), format.nan, bits)
    np.testing.assert_array_equal(format.encode(format.decode(bits)), expected)


@pytest.mark.parametrize("name", DTYPES)
def test_ties_and_their_neighbours_round_as_in_pytorch(name):
    values = all_codes(name)[1]
    values = values[values.isfinite()].unique()
    ties = values[:-1] / 2 + values[1:] / 2
    inputs = torch.cat([ties, ties.nextafter(values[:-1]), ties.nextafter(values[1:])])
    got = numbers.FLOATS[name].encode(inputs.double().numpy())
    np.testing.assert_array_equal(got.view(np.uint8), inputs.to(DTYPES[name]).view(torch.uint8))


def test_overflow_saturation_and_truncation():
    f16, e4m3 = numbers.FLOATS["f16"], numbers.FLOATS["e4m3"]
    values = np.array([65520, -np.inf, 1 + 2**-10 - 2**-20])
    assert f16.encode(values).tolist() == [0x7C00, 0xFC00, 0x3C01]
    assert f16.encode(values, toward_zero=True).tolist() == [0x7BFF, 0xFC00, 0x3C00]
    values = np.array([470, -np.inf, np.nan])
    assert e4m3.encode(values, saturate=True).tolist() == [0x7E, 0xFE, 0x7F]


def test_the_formats_of_block_scaled_products():
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert numbers.E2M1_VALUES.tolist() == magnitudes + [-size for size in magnitudes]
    scales = torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    np.testing.assert_array_equal(numbers.E8M0_VALUES, scales.double())


def test_a_fused_multiply_add_is_rounded_once():
    # The product is a tie in fp32, and the addend too small to change a float64.
    factor, addend = 1 + 2**-12, 2.0**-80
    assert Fraction(factor) ** 2 == 1 + Fraction(1, 2**11) + Fraction(1, 2**24)
    total = numbers.fused_multiply_add(factor, factor, np.array([addend, 0, -addend]))
    assert total.astype(np.float32).tolist() == [1 + 2**-11 + 2**-23, 1 + 2**-11, 1 + 2**-11]
