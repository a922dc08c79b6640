"""Linears inside higher-order ops."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8_fx
from fp8_fx.passes.regions import all_graphs
from tests.helpers import DEVICE, Layer, assert_matches, compiled, fp8_linear, schemes, simulate
from tests.models import tiny

recomputed = functools.partial(checkpoint, use_reentrant=False)
SAVE_PRODUCTS = [torch.ops.fp8_fx.launch.default, torch.ops.aten.mm.default]
selective = functools.partial(create_selective_checkpoint_contexts, SAVE_PRODUCTS)


@torch.compiler.nested_compile_region
def region(block, x):
    return block(x)


def twice(f, x):
    start = torch.zeros((), dtype=torch.int64)
    return while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, f(x)), (start, x))[1]


def step(f, carried, row):
    y = f(carried + row)
    return y, y.clone()


def looped(f, x):
    rows = [torch.zeros_like(x[0])]
    for row in x:
        rows.append(f(rows[-1] + row))
    return torch.stack(rows[1:])


# Each op around a function, and the same without it.
OPS = {
    "checkpoint": (recomputed, lambda f, x: f(x)),
    "selective": (functools.partial(recomputed, context_fn=selective), lambda f, x: f(x)),
    "region": (lambda f, x: region(f, region(f, x) * 1), lambda f, x: f(f(x))),
    "cond": (lambda f, x: torch.cond(x.abs().sum() > 0, f, lambda x: -x, (x,)), lambda f, x: f(x)),
    "else": (lambda f, x: torch.cond(x.abs().sum() < 0, torch.neg, f, (x,)), lambda f, x: f(x)),
    "while": (twice, lambda f, x: f(f(x))),
    "scan": (lambda f, x: scan(functools.partial(step, f), x[0] * 0, x)[1], looped),
    "map": (map_rows, lambda f, x: f(x)),
    "nested": (
        lambda f, x: recomputed(lambda x: torch.cond(x.abs().sum() > 0, f, torch.neg, (x,)), x),
        lambda f, x: f(x),
    ),
}


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate_proj, self.up_proj, self.down = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate_proj(h)) * self.up_proj(h))


def pair(op):
    """A model with the op, and one with the same weights without it."""
    (inside, outside), block = OPS[op], Block().to(DEVICE)
    model = Layer(lambda m, x: inside(m.block, x), block=block)
    return model, Layer(lambda m, x: outside(m.block, x), block=copy.deepcopy(block))


def assert_close(got, expected):
    """Far closer than the unquantized result, which is off by over 1e-3."""
    assert (got - expected).norm() < (3e-4 if got.is_cuda else 1e-5) * expected.norm()


def check_inference(op, converted):
    model, plain = pair(op)
    x = torch.randn(3, 32, device=DEVICE)
    fast = compiled(fp8_fx.quantize_(model) if converted else model, strict=True, fullgraph=True)
    assert_close(fast(x), simulate(plain, x))
    layers = fp8_fx.report(fast).layers
    assert set(schemes(fast).values()) == {"rowwise"}
    assert {"gate", "rms_prenorm", "bias"} <= set(layers["block.up_proj"].fused)
    assert "residual" in layers["block.down"].fused
    plain.block.down.weight.neg_()
    model.block.down.weight.copy_(plain.block.down.weight)
    assert_close(fast(x), simulate(plain, x))


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("op", OPS)
@torch.no_grad()
def test_bodies_are_rewritten_and_fused_and_follow_their_weights(op, converted):
    check_inference(op, converted)


@pytest.mark.inductor
@pytest.mark.quick_cases("nested")
@pytest.mark.parametrize("op", ["region", "while", "scan", "map", "nested"])
@torch.no_grad()
def test_bodies_lower(op):
    check_inference(op, converted=op != "nested")


@pytest.mark.parametrize("op", OPS)
def test_converted_layers_run_eagerly(op):
    model, plain = pair(op)
    x = torch.randn(3, 32, device=DEVICE)
    with torch.no_grad():
        assert_close(fp8_fx.quantize_(model)(x), simulate(plain, x))
    assert_same_gradients(model, fp8_fx.quantize_(plain), model, x)
    assert [layer.reason for layer in fp8_fx.report(model).layers.values()] == [None] * 3


def gradients(function, model, x):
    inputs = [x.clone().requires_grad_(), *(p for p in model.parameters() if p.requires_grad)]
    y = function(inputs[0])
    return y, *torch.autograd.grad(y.square().sum(), inputs)


def assert_same_gradients(function, reference, model, x):
    for pair in zip(gradients(function, model, x), gradients(reference, reference, x), strict=True):
        assert_close(*pair)


@pytest.mark.inductor
@pytest.mark.quick_cases("checkpoint-False")
@pytest.mark.parametrize(
    ("op", "converted"),
    [("checkpoint", False), ("selective", True), ("region", True), ("cond", False), ("scan", True)],
)
def test_gradients_equal_those_without_the_op(op, converted, monkeypatch):
    model, plain = (fp8_fx.quantize_(each) if converted else each for each in pair(op))
    x = torch.randn(3, 32, device=DEVICE)
    found = gradients(compiled(model, strict=True, fullgraph=True), model, x)
    monkeypatch.setattr("fp8_fx.compat.inductor.lower", lambda module, *_: module.forward)
    for got, expected in zip(found, gradients(compiled(plain), plain, x), strict=True):
        assert_close(got, expected)


@pytest.mark.inductor
@pytest.mark.thorough
def test_checkpointing_still_saves_memory():
    def bytes_saved(call):
        model = Layer(lambda m, x: call(m.block, x), block=Block())
        sizes = []
        fast, x = compiled(model), torch.randn(512, 32, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, id):
            fast(x)
        return sum(size for size in sizes if size >= x.nbytes)

    assert bytes_saved(recomputed) == 512 * 32 * 4 <= bytes_saved(lambda f, x: f(x)) / 3


@pytest.mark.inductor
@pytest.mark.thorough
@torch.no_grad()
def test_parts_of_one_weight_and_dynamic_shapes_in_a_branch():
    def halves(m, x):
        return F.linear(x, m.weight[:32]) * F.linear(x + 1, m.weight[32:])

    model = Layer(
        lambda m, x: torch.cond(x.abs().sum() > 0, lambda x: halves(m, x), torch.neg, (x,)),
        weight=torch.randn(64, 32),
    )
    fast = compiled(model, dynamic=True, strict=True)
    for x in (torch.randn(3, 32), torch.randn(5, 32)):
        assert_close(fast(x), simulate(functools.partial(halves, model), x))


@pytest.mark.parametrize("converted", [False, True])
@torch.no_grad()
def test_a_shared_region_is_rewritten_once_for_each_recipe(converted):
    def forward(m, x):
        for block in m.blocks:
            x = region(block, x)
        return x

    model, x = Layer(forward, blocks=nn.ModuleList(Block() for _ in range(6))), torch.randn(3, 32)
    recipe = {"blocks.[13]": "int8", "blocks.[45].down": None}
    expected = x
    for index, block in enumerate(model.blocks):
        spared = [block.down.weight] if index > 3 else []
        scheme = "int8" if index in (1, 3) else "rowwise"
        expected = simulate(block, expected, spared=spared, scheme=scheme)
    fast = compiled((fp8_fx.quantize_ if converted else fp8_fx.configure)(model, recipe))
    assert_close(fast(x), expected)
    (graph,) = fp8_fx.report(fast).graphs
    assert len(all_graphs(graph.after)) == 1 + 3
    assert [schemes(fast)[f"blocks.{index}.down"] for index in (2, 3, 4)] == [
        "rowwise",
        "int8",
        None,
    ]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("spared", [0, 1])
@torch.no_grad()
def test_a_region_with_a_plain_and_a_converted_weight(spared, order, monkeypatch):
    """Dynamo checks a region's guards in an order that differs from process to process."""
    tracing = pytest.importorskip("torch._dynamo.variables.invoke_subgraph")
    is_reusable = tracing.is_reusable

    def in_order(tx, condition, *rest):
        condition.guards.sort(key=lambda each: "METADATA" in each[-1].create_fn_name())
        condition.guards[:] = condition.guards[::order]
        return is_reusable(tx, condition, *rest)

    monkeypatch.setattr(tracing, "is_reusable", in_order)
    layers, x = nn.ModuleList(nn.Linear(32, 32) for _ in range(2)), torch.randn(3, 32)
    model = Layer(lambda m, x: region(m.layers[1], region(m.layers[0], x)), layers=layers)
    expected = simulate(nn.Sequential(*layers), x, spared=[layers[spared].weight])
    assert_close(compiled(fp8_fx.quantize_(model, {f"layers.{spared}": None}))(x), expected)


@torch.no_grad()
def test_static_scales_are_each_blocks_own():
    blocks = nn.ModuleList(Block() for _ in range(3))
    model = Layer(lambda m, x: [region(block, x) for block in m.blocks], blocks=blocks)
    fp8_fx.quantize_(model, "nvfp4")
    for index, block in enumerate(blocks):
        for layer in (block.gate_proj, block.up_proj, block.down):
            layer.weight.set_input_scale(torch.tensor([0.003 * 1.7**index]))
    fast, x = compiled(model), torch.randn(3, 32)
    for got, block in zip(fast(x), blocks, strict=True):
        assert_close(got, block(x))
    assert len(all_graphs(fp8_fx.report(fast).graphs[0].after)) == 2


@torch.no_grad()
def test_a_weight_that_is_written_outside_the_body_is_left_alone():
    def forward(m, x):
        m.fc.weight.mul_(-1)
        return recomputed(m.fc, x)

    model, x = Layer(forward, fc=nn.Linear(32, 8)), torch.randn(3, 32)
    fast = compiled(model, runs_fp8=False)
    assert torch.equal(fast(x), model.fc(x))
    assert "may write" in fp8_fx.report(fast).layers["fc"].reason


@pytest.mark.parametrize("use_cache", [None, False])
def test_gradient_checkpointing_in_transformers(use_cache):
    model, tokens = tiny.llama().train(), tiny.tokens()
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    fast = compiled(model, strict=True)
    for each in (fast, compiled(plain)):
        each(tokens, labels=tokens, use_cache=use_cache).loss.backward()
    assert list(schemes(fast).values()).count("rowwise") == 14
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


def test_a_checkpoint_that_dynamo_cannot_trace_is_not_silent():
    def breaks(m, x):
        torch._dynamo.graph_break()
        return m.fc(x)

    def build():
        return Layer(lambda m, x: recomputed(breaks, m, x), fc=nn.Linear(32, 8))

    fast, x = compiled(build(), runs_fp8=False), torch.randn(3, 32)
    with pytest.warns(UserWarning, match="cannot trace a checkpointed function"):
        fast(x)
    assert "checkpointed" in fp8_fx.report(fast).warnings[0]
    with pytest.raises(RuntimeError, match=r"checkpointed function.*strict is on"):
        compiled(build(), runs_fp8=False, strict=True)(x)


@pytest.mark.parametrize("order", [(True, False), (False, True)])
@torch.no_grad()
def test_a_layer_that_one_graph_leaves_alone_is_reported_so(order):
    def forward(m, x):
        return F.linear(x, m.fc.weight * 2) if m.training else m.fc(x)

    model, x = Layer(forward, fc=nn.Linear(32, 8)), torch.randn(3, 32)
    fast = compiled(model, runs_fp8=False)
    outputs = {training: fast.train(training)(x) for training in order}
    assert_matches(outputs[False], fp8_linear(x, model.fc.weight, model.fc.bias))
    report = fp8_fx.report(fast)
    assert re.match("in another graph.*computed in the graph", report.layers["fc"].reason)
    assert "but not in every call" in str(report)


@torch.no_grad()
def test_the_report_shows_each_body_under_its_op():
    model, _ = pair("nested")
    fast = compiled(model)
    fast(torch.randn(3, 32, device=DEVICE))
    report = fp8_fx.report(fast)
    assert "fp8_fx.linear" in report.to_dict()["graphs"][0]["after"]
    page = report.narrow("block")._repr_html_()
    nested = re.findall(r'margin-left: (\d)em" title="[^"]*">\w+ = <b>([\w.]+)', page)
    assert {("1", "cond"), ("2", "linear"), ("2", "fp8_fx.linear")} <= set(nested)
    assert page.count('class="frame"') >= 4 or "pygraphviz" in page
