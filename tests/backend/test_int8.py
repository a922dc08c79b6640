"""What is particular to int8: the rotation, and cards without FP8."""

import pytest
import torch
from torch import nn

import fp8_fx
from benchmarks.cases import GPUS
from fp8_fx.backend import decisions
from fp8_fx.formats.int8 import ROTATED_INT8
from fp8_fx.kernels import devices
from fp8_fx.ops import dispatch
from fp8_fx.reporting import gathering
from fp8_fx.tuning import select
from fp8_fx.weights import packing
from tests.helpers import assert_matches, compiled, mlp, rotation, rounded, schemes, simulate


@pytest.mark.parametrize("K, group", [(512, 256), (576, 64), (48, 16), (40, 1)])
def test_the_largest_group_that_divides_a_row_is_rotated(K, group):
    values = torch.randn(3, K)
    quantized = ROTATED_INT8.quantize(values)
    rotated = (values.double().view(3, -1, group) @ rotation(group)).flatten(1)
    assert ((quantized.codes * quantized.scale - rotated).abs() <= 0.5001 * quantized.scale).all()
    assert_matches(quantized.dequantize(), rounded(values, "int8").float())


@torch.no_grad()
def test_rotation_tames_an_outlier_and_can_be_switched_off():
    layer, x = nn.Linear(256, 16), torch.randn(8, 256)
    x[:, 7], layer.weight[:, 7] = 100, 0
    rotated, plain = (
        compiled(layer, recipe={"*": {"scheme": "int8", "rotate": each}})(x)
        for each in (True, False)
    )
    unrotated = [rounded(each, "int8_weight_only") for each in (x, layer.weight)]
    assert_matches(plain, (unrotated[0] @ unrotated[1].T + layer.bias).float())
    assert (rotated - layer(x)).norm() < (plain - layer(x)).norm() / 3


def test_reading_a_converted_weight_gives_its_unrotated_values():
    layer = nn.Linear(64, 8)
    original = layer.weight.detach().clone()
    assert_matches(
        fp8_fx.quantize_(layer, {"*": "int8"}).weight + 0, rounded(original, "int8").float()
    )


@pytest.mark.parametrize("converted", [False, True])
def test_the_report_names_a_layer_that_cannot_be_rotated(converted):
    model, x = fp8_fx.configure(mlp(40, 32, 8), {"*": "int8"}), torch.randn(3, 40)
    expected, run = (
        simulate(model, x, scheme="int8"),
        fp8_fx.quantize_(model) if converted else compiled(model),
    )
    assert_matches(run(x), expected)
    report = fp8_fx.report(run)
    assert [(x.scheme, "unrotated" in str(x.reason)) for x in report.layers.values()] == [
        ("int8", True),
        ("int8", False),
    ]
    assert "Quantized with a limit: 0\n" in str(report)


@pytest.mark.parametrize("arch, kernel", [("sm_80", "fused"), ("sm_75", "int_mm")])
@pytest.mark.filterwarnings("ignore:fp8_fx.*no FP8 tensor cores")
@torch.no_grad()
def test_a_card_without_fp8_is_told_of_int8_and_runs_it(monkeypatch, arch, kernel):
    monkeypatch.setattr(dispatch, "choices", {})
    for module in (select, decisions, gathering, packing):
        monkeypatch.setattr(module, "gpu_of", lambda device: GPUS[arch])
    devices._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="use the scheme 'int8'"):
        devices.scheme_on(GPUS[arch], "rowwise")
    model, x = mlp(32, 16), torch.randn(3, 32)
    compiled(model, kernel="fused", runs_fp8=False)(x)
    assert "the scheme 'int8'" in fp8_fx.report(model).layers["0"].remedy
    fast = compiled(model, kernel="fused", recipe={"*": "int8"})
    assert_matches(fast(x), simulate(model, x, scheme="int8"))
    layer = fp8_fx.report(fast).layers["0"]
    assert (schemes(fast), layer.kernel, layer.reason) == ({"0": "int8"}, kernel, None)


def test_rotate_is_refused_where_it_means_nothing():
    with pytest.raises(ValueError, match="rotate is an option of 'int8'"):
        fp8_fx.configure(mlp(8, 8), {"*": {"scheme": "rowwise", "rotate": False}})
