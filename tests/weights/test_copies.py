"""Under plain torch.compile, the FP8 copy follows its weight through the weight's whole life."""

import copy
import gc
import itertools
import linecache
import sys
import weakref
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fp8_fx
from fp8_fx.model import catalog
from fp8_fx.weights import copies, packing, watch
from fp8_fx.weights.copies import fp8_copies
from tests.helpers import (
    Layer,
    assert_matches,
    compiled,
    count_packings,
    dynamo_graphs,
    mlp,
    schemes,
    simulate,
)

X = torch.linspace(-2, 3, 96).sin().view(3, 32)


def optimizer_step(model, **options):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.1, **options).step()


def add_through_data(model):
    model[0].weight.data += torch.randn(16, 32)


WRITES = {
    "load": lambda model: model.load_state_dict(mlp(32, 16).state_dict()),
    "assign": lambda model: model.load_state_dict(mlp(32, 16).state_dict(), assign=True),
    "step": optimizer_step,
    "fused-step": lambda model: optimizer_step(model, fused=True),
    "data-add": add_through_data,
    "data-copy": lambda model: model[0].weight.data.copy_(torch.randn(16, 32)),
    "data-element": lambda model: model[0].weight.data[3, 4].add_(2),
    "data-assign": lambda model: setattr(model[0].weight, "data", torch.randn(16, 32)),
    "numpy": lambda model: model[0].weight.detach().numpy()[2].fill(0.5),
}


def codes_of(module):
    (fp8_copy,) = fp8_copies[module].values()
    return fp8_copy.quantized.codes


@pytest.mark.inductor
@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_write_requantizes_once_in_place(monkeypatch, write):
    model, packings = mlp(32, 16), count_packings(monkeypatch)
    fast = compiled(model)
    fast(X)
    address, graphs = codes_of(model[0]).data_ptr(), dynamo_graphs()
    for _ in range(2):
        WRITES[write](model)
        for _ in range(3):
            assert_matches(fast(X), simulate(model, X))
    assert (len(packings), codes_of(model[0]).data_ptr(), dynamo_graphs()) == (3, address, graphs)


@pytest.mark.inductor
def test_autograd_does_not_cause_requantization_and_training_converges(monkeypatch):
    model, packings = mlp(32, 16), count_packings(monkeypatch)
    fast, optimizer = compiled(model), torch.optim.SGD(model.parameters(), 0.2)
    first = (fast(X) + fast(X)).square().mean() / 4
    first.backward()
    assert len(packings) == 1
    for _ in range(20):
        optimizer.step()
        optimizer.zero_grad()
        fast(X).square().mean().backward()
    assert_matches(fast(X), simulate(model, X))
    assert fast(X).square().mean() < first / 10


def test_refresh_covers_a_write_through_an_old_pointer():
    model = mlp(32, 16)
    array, fast = model[0].weight.detach().numpy(), compiled(model)
    fast(X)
    array *= -1
    fp8_fx.refresh(model)
    assert_matches(fast(X), simulate(model, X))


def test_swapped_storages_are_noticed():
    model = mlp(32, 32, 32)
    fast = compiled(model)
    fast(X)
    model[0].weight.data, model[1].weight.data = model[1].weight.data, model[0].weight.data
    assert_matches(fast(X), simulate(model, X))


@pytest.mark.inductor
@torch.no_grad()
def test_parameters_in_one_flat_buffer(monkeypatch):
    model, packings = mlp(32, 16, 8), count_packings(monkeypatch)
    flat = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(flat, model.parameters())
    fast = compiled(model)
    for step in range(6):
        if step == 3:
            flat.data.neg_()
        assert_matches(fast(X), simulate(model, X))
    assert len(packings) == 4


@pytest.mark.parametrize("memory", ["mapped", "shared"])
def test_memory_that_cannot_be_marked(monkeypatch, tmp_path, memory):
    model, packings = mlp(32, 16), count_packings(monkeypatch)
    if memory == "mapped":
        save_file(model.state_dict(), tmp_path / "weights")
        model.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    fast = compiled(model.share_memory() if memory == "shared" else model)
    for step in range(6):
        if step == 3:
            WRITES["data-element"](model)
        assert_matches(fast(X), simulate(model, X))
    assert len(packings) == 2


@pytest.mark.inductor
@pytest.mark.parametrize("split", [False, True])
@torch.no_grad()
def test_a_tied_head_leaves_the_embedding_alone(monkeypatch, split):
    def forward(m, ids):
        hidden = m.table(ids)
        if split:
            torch._dynamo.graph_break()
        return hidden, m.head(hidden)

    model = Layer(forward, table=nn.Embedding(64, 32), head=nn.Linear(32, 64))
    model.head.weight = model.table.weight
    fast, ids = compiled(model, recipe={"head": "rowwise"}), torch.arange(5)
    packings = count_packings(monkeypatch)
    for step in range(6):
        if step == 3:
            model.table.weight.data += 1
        hidden, logits = fast(ids)
        assert torch.equal(hidden, model.table(ids))
        assert_matches(logits, simulate(model, ids)[1])
    assert len(packings) == 2


def test_a_write_by_another_compiled_graph_is_seen():
    model = mlp(32, 16)
    fast, double = (
        compiled(model),
        compiled(torch.no_grad()(lambda: model[0].weight.data.mul_(2)), runs_fp8=False),
    )
    for _ in range(3):
        assert_matches(fast(X), simulate(model, X))
        double()


def test_two_models_of_one_class_keep_their_weights_and_recipes():
    models = [mlp(32, 16, 8) for _ in range(3)]
    fp8_fx.configure(models[2], {"1": None})
    fasts, graphs = [compiled(model) for model in models], dynamo_graphs()
    for _ in range(2):
        for model, fast, spared in zip(models, fasts, ([], [], [models[2][1].weight]), strict=True):
            assert_matches(fast(X), simulate(model, X, spared=spared))
    assert [schemes(fast)["1"] for fast in fasts] == ["rowwise", "rowwise", None]
    assert dynamo_graphs() == graphs + 1


@pytest.mark.inductor
@torch.no_grad()
def test_twelve_blocks_compiled_one_by_one():
    model = nn.Sequential(
        *(Layer(lambda m, x: m.fc(x) + x, fc=nn.Linear(32, 32)) for _ in range(12))
    )
    plain, graphs = copy.deepcopy(model), dynamo_graphs()
    fp8_fx.configure(model, {"3": None, "7.fc": None})
    for block in model:
        block.compile(backend="fp8_fx", dynamic=True)
    for tokens in (3, 7):
        x = torch.randn(tokens, 32)
        for index, (block, twin) in enumerate(zip(model, plain, strict=True)):
            assert_matches(block(x), twin(x) if index in (3, 7) else simulate(twin, x))
    assert (dynamo_graphs() - graphs, len(fp8_fx.report(model).graphs)) == (1, 2)
    assert [name for name, scheme in schemes(model).items() if not scheme] == ["3.fc", "7.fc"]


def test_configure_after_compiling_takes_effect_and_survives_a_copy():
    model = mlp(32, 16)
    fast = compiled(model)
    assert_matches(fast(X), simulate(model, X))
    fp8_fx.configure(model, {"0": "weight_only"})
    for each in (fast, compiled(copy.deepcopy(model))):
        assert_matches(each(X), simulate(model, X, scheme="weight_only"))


@pytest.mark.parametrize("built_inside", [False, True])
def test_inference_mode(built_inside):
    with torch.inference_mode(built_inside):
        model = mlp(32, 16)
    fast = compiled(model)
    with torch.inference_mode():
        for _ in range(2):
            assert_matches(fast(X), simulate(model, X))
            model[0].weight.mul_(-2)
    with torch.no_grad():
        assert_matches(fast(X), simulate(model, X))


def test_meta_weights_are_left_alone_until_they_are_loaded():
    model = mlp(32, 16).to("meta")
    fast = compiled(model, runs_fp8=False)
    assert fast(X.to("meta")).shape == (3, 16)
    assert "meta" in fp8_fx.report(fast).layers["0"].reason
    model.load_state_dict(mlp(32, 16).state_dict(), assign=True)
    assert_matches(fast(X), simulate(model, X))


@pytest.mark.inductor
@pytest.mark.parametrize("converted", [False, True])
def test_deleting_the_model_frees_its_weights(converted):
    model = fp8_fx.quantize_(mlp(32, 16)) if converted else mlp(32, 16)
    fast = compiled(model)
    with torch.no_grad():
        fast(X)
    report = fp8_fx.report(fast)
    held = [model[0].weight.codes] if converted else [codes_of(model[0]), model[0].weight]
    storages = [weakref.ref(each.untyped_storage()) for each in held]
    del model, fast, held
    gc.collect()
    assert [each() for each in storages] == [None] * len(storages)
    assert report.layers["0"].scheme == "rowwise"


@pytest.mark.parametrize("requantizing", [False, True])
def test_an_interrupt_at_any_step_leaves_no_weight_stale(requantizing):
    model, states = mlp(32, 16), [mlp(32, 16).state_dict() for _ in range(2)]
    fast = compiled(model)
    fast(X)

    files = {module.__file__ for module in (copies, packing, watch)}

    def interrupted_at(count):
        def trace(frame, event, argument):
            nonlocal count
            if frame.f_code.co_filename not in files:
                return None
            # Leaving `with lock` is one step for a real signal, and has a line event of its own.
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            count -= event == "line" and "with lock" not in line
            if count == 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            fast(X)
        except KeyboardInterrupt as interrupt:
            return interrupt  # A notebook keeps it too, and with it every frame.
        finally:
            sys.settrace(None)

    for count in itertools.count(1):
        original = model[0].weight.data
        if requantizing:
            model[0].weight.data = -original
        interrupt = interrupted_at(count)
        model[0].weight.data = original
        assert_matches(fast(X), simulate(model, X))
        model.load_state_dict(states[count % 2])
        assert_matches(fast(X), simulate(model, X))
        if interrupt is None:
            break
    assert count > 20


@torch.no_grad()
def test_a_storage_can_be_freed_and_refilled():
    model = mlp(32, 16)
    fast, weight = compiled(model), model[0].weight
    fast(X)
    saved, size = -weight, weight.nbytes
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(size)
    weight.copy_(saved)
    assert_matches(fast(X), simulate(model, X))


@torch.no_grad()
def test_a_call_with_many_graph_breaks_walks_the_model_once():
    def block(m, x):
        torch._dynamo.graph_break()
        return m.fc(x)

    model = nn.Sequential(*(Layer(block, fc=nn.Linear(32, 32)) for _ in range(40)))
    fast = compiled(model, recipe={"3": None}, runs_fp8=False)
    with mock.patch.object(catalog, "own_matrices", wraps=catalog.own_matrices) as visit:
        y = fast(X)
    assert visit.call_count == len(list(model.modules()))
    assert_matches(y, simulate(model, X, spared=[model[3].fc.weight]))
