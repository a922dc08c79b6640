"""The backend under Dynamo's modes, and what it hands to Inductor."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.utils import counters

import fp8_fx
from fp8_fx.compat import inductor
from tests.helpers import (
    Layer,
    assert_matches,
    compiled,
    dynamo_graphs,
    mlp,
    record_launches,
    schemes,
    simulate,
)


@pytest.mark.inductor
def test_dynamic_shapes_need_one_graph():
    model = mlp(32, 16)
    fast, before = compiled(model, dynamic=True, fullgraph=True), dynamo_graphs()
    with torch.no_grad():
        for tokens in (2, 3, 17, 129):
            x = torch.randn(tokens, 32)
            assert_matches(fast(x), simulate(model, x))
    assert dynamo_graphs() == before + 1


@pytest.mark.inductor
@pytest.mark.parametrize(
    "how", [{"mode": "reduce-overhead"}, {"options": {"mode": "reduce-overhead"}}]
)
def test_modes_reach_inductor(monkeypatch, how):
    seen, real = [], inductor.lower
    monkeypatch.setattr(inductor, "lower", lambda *a: seen.append(a[2]) or real(*a))
    model, x = mlp(32, 16), torch.randn(3, 32)
    assert_matches(torch.compile(model, backend="fp8_fx", **how)(x), simulate(model, x))
    assert seen == [{"triton.cudagraphs": True}]


@pytest.mark.inductor
@pytest.mark.parametrize("kernel", ["fused", "split"])
def test_inductor_calls_the_kernel_once_for_a_linear_with_bias(monkeypatch, kernel):
    if torch.cuda.is_available():
        pytest.skip("needs the interpreter")
    model, x = mlp(32, 16), torch.randn(32, 3).T
    launches = record_launches(monkeypatch)
    with torch.no_grad():
        assert_matches(compiled(model, kernel=kernel)(x), simulate(model, x))
    assert [each.name for each in launches] == ["fp8_linear"]
    assert (launches[0].arguments["x"] is None) == (kernel == "split")  # Inductor has quantized.


@pytest.mark.inductor
def test_gradients_are_straight_through():
    def forward(m, x):
        return m.q(x) + F.silu(m.gate(x)) * m.up(x) + x @ m.flipped

    parts = {name: nn.Linear(32, 16) for name in ("q", "gate", "up")}
    model = Layer(forward, flipped=torch.randn(32, 16), **parts)
    x, direction = torch.randn(2, 3, 32, requires_grad=True), torch.randn(2, 3, 16)
    leaves = dict(model.named_parameters(), x=x)
    fast = compiled(model, fullgraph=True)
    got, eager = (
        torch.autograd.grad(f(x), list(leaves.values()), direction) for f in (fast, model)
    )
    assert set(schemes(fast).values()) == {"rowwise"}
    for name, ours, theirs in zip(leaves, got, eager, strict=True):
        if name.startswith(("q", "flipped")):
            torch.testing.assert_close(ours, theirs)
        else:  # These depend on the quantized values of the gate's two halves.
            assert 0 < (ours - theirs).norm() < 0.06 * theirs.norm()


@pytest.mark.inductor
def test_weights_reach_inductor_as_static_inputs(monkeypatch):
    seen, real = [], inductor.lower

    def spy(module, inputs, options):
        result = real(module, inputs, options)
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        seen.append([(each.dtype, each.ndim, at in static) for at, each in enumerate(inputs)])
        return result

    monkeypatch.setattr(inductor, "lower", spy)
    with torch.no_grad(), torch._functorch.config.patch(enable_autograd_cache=False):
        compiled(mlp(32, 16))(torch.randn(3, 32))
    f32 = torch.float32
    assert len(seen[0]) == 4  # The original weight is not among them.
    assert set(seen[0]) == {
        (f32, 2, False),
        (f32, 1, True),
        (torch.uint8, 2, True),
        (f32, 2, True),
    }


SECOND_PROCESS = """
import json, sys, torch
from torch._dynamo.utils import counters
torch.manual_seed(0)
torch.set_num_threads(int(sys.argv[1]))
model = torch.nn.Sequential(torch.nn.Linear(32, 16))
with torch.no_grad():
    y = torch.compile(model, backend="fp8_fx")(torch.randn(3, 32))
print(json.dumps([y.tolist(), counters["aot_autograd"]["autograd_cache_hit"]]))
"""


@pytest.mark.thorough
@pytest.mark.inductor
def test_a_second_process_needs_no_import_and_reuses_the_caches(tmp_path):
    model, x = mlp(32, 16), torch.randn(3, 32)
    with torch.no_grad():
        compiled(model)(x)
    command = [sys.executable, "-c", SECOND_PROCESS, str(torch.get_num_threads())]
    output = subprocess.check_output(command, cwd=tmp_path)
    y, hits = json.loads(output)
    assert_matches(torch.tensor(y), simulate(model, x))
    assert hits == 1


@pytest.mark.inductor
def test_cached_code_serves_neither_another_recipe_nor_other_source(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = mlp(32, 16), torch.randn(3, 32)

    def hits(scheme):
        torch.compiler.reset()
        counters.clear()
        with torch.no_grad():
            y = compiled(model, recipe={"*": scheme})(x)
        assert_matches(y, simulate(model, x, scheme=scheme))
        return counters["aot_autograd"]["autograd_cache_hit"]

    assert [hits("rowwise"), hits("rowwise"), hits("weight_only")] == [0, 1, 0]
    monkeypatch.setattr("fp8_fx.backend.compiled.source_hash", lambda: "edited")
    assert hits("rowwise") == 0


def broken(m, x):
    x = m.first(x)
    torch._dynamo.graph_break()
    return m.second(x)


def test_names_and_recipes_hold_across_graph_breaks():
    blocks = [Layer(broken, first=nn.Linear(8, 8), second=nn.Linear(8, 8)) for _ in range(3)]
    model, x = nn.Sequential(*blocks), torch.randn(3, 8)
    fast = compiled(model, recipe={"1.second": None})
    with torch.no_grad():
        assert_matches(fast(x), simulate(model, x, spared=[model[1].second.weight]))
    names = [f"{index}.{name}" for index in range(3) for name in ("first", "second")]
    assert schemes(fast) == dict.fromkeys(names, "rowwise") | {"1.second": None}
    assert [each.source for each in fp8_fx.report(fast).graph_breaks] == [
        "torch._dynamo.graph_break()"
    ]


def test_the_backend_adds_no_graph_break():
    model, x = Layer(broken, first=nn.Linear(8, 8), second=nn.Linear(8, 8)), torch.randn(3, 8)
    counts = []
    for backend in ("eager", "fp8_fx"):
        before = dynamo_graphs()
        torch.compile(model, backend=backend)(x)
        counts.append(dynamo_graphs() - before)
    assert counts == [2, 2]


@pytest.mark.parametrize("how", ["forward", "compile", "closure", "argument"])
def test_every_way_to_compile_finds_the_names(how):
    model, x = Layer(lambda m, x: m.net(x), net=mlp(8, 8, 8)), torch.randn(3, 8)
    expected = simulate(model, x, spared=[model.net[1].weight])
    arguments = {"backend": "fp8_fx", "options": {"recipe": {"net.1": None}}}
    if how == "compile":
        model.compile(**arguments)
    fast = {
        "forward": lambda: torch.compile(model.forward, **arguments),
        "compile": lambda: model,
        "closure": lambda: torch.compile(lambda x: model(x), **arguments),
        "argument": lambda: torch.compile(lambda x, net: net(x), **arguments),
    }[how]()
    assert_matches(fast(x, model) if how == "argument" else fast(x), expected)
    assert schemes(fast) == schemes(model) == {"net.0": "rowwise", "net.1": None}


def test_a_function_of_two_models_prefixes_their_names():
    encoder, decoder, x = mlp(8, 8), mlp(8, 8), torch.randn(3, 8)
    fast = compiled(lambda x: decoder(encoder(x)), recipe={"decoder": None})
    assert_matches(fast(x), decoder(simulate(encoder, x)))
    assert schemes(fast) == {"encoder.0": "rowwise", "decoder.0": None}


def test_a_parameter_outside_any_model():
    fast, x = compiled(lambda x, weight: F.linear(x, weight)), torch.randn(3, 8)
    for _ in range(3):
        weight = nn.Parameter(torch.randn(4, 8))
        assert_matches(fast(x, weight), simulate(F.linear, x, weight))
    assert schemes(fast) == {"weight": "rowwise"}


def test_an_edited_or_reordered_recipe_takes_effect():
    model, x = mlp(8, 8, 8), torch.randn(3, 8)
    recipe = {"[01]": "rowwise", "[1]": None}
    first = compiled(model, recipe=recipe)
    assert_matches(first(x), simulate(model, x))
    spared = simulate(model, x, spared=[model[1].weight])
    assert_matches(compiled(model, recipe=dict(reversed(recipe.items())))(x), spared)
    recipe["[01]"] = None
    assert_matches(compiled(model, recipe=recipe, runs_fp8=False)(x), model(x))
    assert_matches(first(x), simulate(model, x))
    assert schemes(first) == {"0": "rowwise", "1": "rowwise"}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"recipie": {}}, "Unknown option 'recipie'. Nearest: 'recipe'"),
        ({"kernel": "fuse"}, "Nearest: 'fused'"),
        ({"fusions": {"sibling": False}}, "Nearest: 'siblings'"),
        ({"recipe": {"ne.0": None}}, "matches no module.*Nearest: 'net.0'"),
    ],
)
def test_mistakes_in_options_name_the_nearest(options, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        compiled(Layer(lambda m, x: m.net(x), net=mlp(8, 8)), **options)(torch.randn(3, 8))


def test_strict_raises_only_for_layers_that_the_recipe_selects():
    parts = {"fine": nn.Linear(8, 8), "wide": nn.Linear(8, 8).double(), "lm_head": nn.Linear(8, 8)}
    model = Layer(lambda m, x: (m.lm_head(m.fine(x)), m.wide(x.double())), **parts)
    with pytest.raises(BackendCompilerFailed, match=r"cannot rewrite 'wide'.*float64"):
        compiled(model, strict=True)(torch.randn(3, 8))
    fast = compiled(model, strict=True, recipe={"wide": None})
    fast(torch.randn(3, 8))
    assert schemes(fast) == {"fine": "rowwise", "wide": None, "lm_head": None}


@pytest.mark.inductor
def test_threads_each_get_their_own_result():
    model = Layer(
        lambda m, ids: m.head(m.table(ids)), table=nn.Embedding(64, 32), head=nn.Linear(32, 64)
    )
    model.head.weight = model.table.weight
    fast = compiled(model.requires_grad_(False), recipe={"head": "rowwise"})
    inputs = [torch.randint(64, (5,)) for _ in range(200)]
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        for ids, y in zip(inputs, pool.map(fast, inputs), strict=True):
            assert_matches(y, simulate(model, ids))


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, fp8_fx
model, x = torch.nn.Sequential(torch.nn.Linear(32, 16)), torch.randn(3, 32)
fast = torch.compile(model, backend="fp8_fx", options={"kernel": "fused"})
with torch.no_grad():
    plain, y = model(x), fast(x)
    assert torch.equal(y, fp8_fx.quantize_(model)(x)) and not torch.equal(y, plain)
assert fp8_fx.report(fast).layers["0"].kernel == "cpu"
"""


@pytest.mark.thorough
def test_it_runs_where_triton_is_absent():
    assert subprocess.run([sys.executable, "-c", WITHOUT_TRITON]).returncode == 0


@pytest.mark.inductor
def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        model = Layer(
            lambda m, x: (m.a(x), m.b(x.sin())), a=nn.Linear(600, 600), b=nn.Linear(600, 600)
        )
        fast = compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
        x = torch.randn(3, 600)
        outputs = fast(x)
        sum(outputs).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    for got, expected in zip(outputs, simulate(model, x), strict=True):
        assert_matches(got, expected)
    assert len(fp8_fx.report(fast).graphs) == 2  # one for each bucket of gradients
    torch.testing.assert_close(model.a.weight.grad, x.sum(0).expand(600, 600))
