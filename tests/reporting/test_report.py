import dataclasses

import sympy
import torch
from torch import nn

import fp8_fx
from fp8_fx.kernels.devices import H100
from fp8_fx.tuning import cost
from tests.helpers import Layer, compiled, mlp, schemes


def test_records_and_text():
    parts = {"layers": mlp(*[32] * 6), "lm_head": nn.Linear(32, 160), "spare": nn.Linear(32, 4)}
    model = Layer(lambda m, x: m.lm_head(m.layers(x)), **parts)
    fast = compiled(model, recipe={"layers.2": None})
    fast(torch.randn(3, 32))
    report = fp8_fx.report(fast)
    layer = report.layers["layers.0"]
    assert (layer.scheme, layer.reason, layer.key, layer.kernel) == (
        "rowwise",
        None,
        "*",
        "cpu",
    )
    assert (layer.shape, layer.fused_bias, layer.bytes_before, layer.bytes_after) == (
        (32, 32),
        True,
        4096,
        1152,
    )
    (graph,) = report.graphs
    assert [each.code.count("fp8_fx.linear") for each in (graph.before, graph.after)] == [0, 4]
    for expected in [
        "Matrix weights quantized: 40%.\nLayers: 4 quantized to rowwise, 3 left alone.",
        "Both copies are in memory",
        "layers.{0-1,3-4}  4      32 × 32   rowwise",
        "To measure them here, run fp8-fx check",
        "Left alone: layers.2\n  Why: the recipe key 'layers.2' leaves it alone.",
        "Left alone: spare\n  Why: no compiled graph has used it",
    ]:
        assert expected in str(report)
    assert "pay off" not in str(report) and "H100" not in str(report)
    for name, layer in report.layers.items():
        report.layers[name] = dataclasses.replace(layer, device=torch.device("cuda"))
    for text in (str(report), report._repr_html_()):
        assert "will not pay off" in text and "Speed-ups are predictions" in text


def test_each_compile_of_one_model_has_its_own_report():
    model = mlp(8, 8)
    first, second, unused = (
        compiled(model, recipe={"*": s}) for s in ("rowwise", "weight_only", {})
    )
    for fast in (first, second):
        fast(torch.randn(3, 8))
    assert [schemes(each)["0"] for each in (first, second, unused, model)] == [
        "rowwise",
        "weight_only",
        None,
        "weight_only",
    ]
    assert schemes(model[0]) == {"": "weight_only"}


def test_the_roofline_is_symbolic_and_its_break_even_is_exact():
    assert cost.M in cost.seconds(H100, "rowwise").free_symbols
    large, small = cost.predict(H100, "rowwise", 28672, 4096), cost.predict(H100, "rowwise", 64, 64)
    assert 1.7 < large.speedup_1 < 2 and 1.7 < large.speedup_4096 < 2 and large.break_even == 1
    assert small.speedup_1 < 1 and small.break_even is None

    tokens = cost.predict(H100, "rowwise", 2048, 1024).break_even
    gain = cost.seconds(H100, None) - cost.seconds(H100, "rowwise")
    gain = gain.subs(
        dict(zip(sympy.symbols("N K", positive=True, integer=True), (2048, 1024), strict=True))
    )
    assert gain.subs(cost.M, tokens - 1) < 0 <= gain.subs(cost.M, tokens)


def test_a_break_that_ends_an_empty_graph_is_listed():
    def forward(m, x):
        print("before any work")
        return m.inner(x)

    model = Layer(forward, inner=nn.Linear(8, 8))
    torch.compile(model, backend="eager")(torch.randn(3, 8))
    assert not fp8_fx.report(model).graph_breaks
    fast = compiled(model, recipe={"inner": "rowwise"})
    fast(torch.randn(3, 8))
    assert [each.source for each in fp8_fx.report(fast).graph_breaks] == [
        'print("before any work")'
    ]
