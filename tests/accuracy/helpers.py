import copy

import torch

import fp8_fx


def quantized(model, recipe=None, calibration=None, method=None):
    return fp8_fx.quantize_(copy.deepcopy(model), recipe, calibration, method=method)


def assert_same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    assert first.keys() == second.keys()
    assert all(torch.equal(first[key] + 0, second[key] + 0) for key in first)


def correlated(tokens, width):
    """Inputs that lie near a small subspace, as a model's do."""
    spanned = torch.randn(tokens, width // 8) @ torch.randn(width // 8, width)
    return spanned + 0.1 * torch.randn(tokens, width)


def weight_error(converted, exact, x):
    """The squared error that a weight of [outputs, inputs] brings to its outputs."""
    return float((x @ (converted.dequantize() - exact.detach()).T).square().sum())
