"""`quantize_`, and the life of the weights that it leaves behind."""

import copy
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

import fp8_fx
from benchmarks.cases import GPUS
from fp8_fx import ops
from fp8_fx.weights import convert, packing
from tests.helpers import (
    Layer,
    assert_matches,
    compiled,
    fp8_calls,
    mlp,
    rounded,
    schemes,
    simulate,
)

X = torch.linspace(-2, 3, 96).sin().view(3, 32)


def pair(*sizes, recipe=None):
    original = mlp(*sizes)
    return original, fp8_fx.quantize_(copy.deepcopy(original), recipe)


def stored(model):
    return [model[0].weight.codes.view(torch.uint8).tolist(), model[0].weight.scale.tolist()]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "x",
    [X, X[0], X.expand(2, 3, 32), torch.stack([X, -X]).transpose(0, 1)],
    ids=lambda x: str(x.stride()),
)
def test_eager_mode_runs_in_fp8(mode, x):
    original, model = pair(32, 16)
    with mode():
        assert_matches(model(x), simulate(original, x))


def test_built_under_inference_mode():
    with torch.inference_mode():
        original, model = pair(32, 16)
        assert_matches(compiled(model)(X), simulate(original, X))
        assert_matches(model(X), simulate(original, X))


def test_each_original_is_freed_before_the_next_is_converted(monkeypatch):
    model = mlp(256, 256, 256, 256).bfloat16()
    compiled(model)(torch.randn(2, 256).bfloat16())
    originals = [weakref.ref(layer.weight.untyped_storage()) for layer in model]
    alive, real = [], convert.quantize_weight
    monkeypatch.setattr(
        convert,
        "quantize_weight",
        lambda *args, **_: alive.append(sum(o() is not None for o in originals)) or real(*args),
    )
    fp8_fx.quantize_(model)
    assert alive == [3, 2, 1] and not any(each() for each in originals)
    assert model[0].weight.quantized.nbytes <= 0.52 * 256 * 256 * 2
    assert "Both copies" not in str(fp8_fx.report(compiled(model)))


@pytest.mark.inductor
def test_it_compiles_with_fusions_and_passes_gradients():
    parts = {name: nn.Linear(32, 32) for name in ("gate", "up", "down")}
    original = Layer(lambda m, x: x + m.down(F.silu(m.gate(x)) * m.up(x)), **parts)
    model = fp8_fx.quantize_(copy.deepcopy(original))
    fast, x = compiled(model, fullgraph=True), X.clone().requires_grad_()
    assert_matches(fast(x), simulate(original, x))
    assert len(fp8_calls(fast)) == 2
    got, eager, exact = (torch.autograd.grad(f(x).sum(), x)[0] for f in (fast, model, original))
    torch.testing.assert_close(got, eager)
    assert (got - exact).norm() < 0.03 * exact.norm()


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    _, other = pair(32, 16)
    other.load_state_dict(torch.load(file, weights_only=True))
    return other


def assigned(model):
    other = mlp(32, 16).to("meta")
    other.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return other


ROUND_TRIPS = {
    "to": lambda model: model.to(torch.bfloat16).to("cpu").half().float(),
    "shared": lambda model: model.share_memory(),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "state_dict": saved_and_loaded,
    "assign": assigned,
}


@pytest.mark.parametrize("trip", ROUND_TRIPS)
def test_round_trips_keep_codes_and_scales(trip):
    original, model = pair(32, 16)
    before = stored(model)
    compiled(model)(X)
    model = ROUND_TRIPS[trip](model)
    assert stored(model) == before and isinstance(model[0].weight, nn.Parameter)
    original[0].bias = model[0].bias
    for each in (model, compiled(model)):
        assert_matches(each(X), simulate(original, X))


@pytest.mark.parametrize("scheme", ["rowwise", "blockwise", "int8", "nvfp4", "mxfp4"])
def test_a_deep_copy_has_its_own_codes_and_keeps_ties(scheme):
    original, model = pair(32, 32, 32, recipe={"*": scheme})
    original[1].weight, model[1].weight = original[0].weight, model[0].weight
    model[0].weight.mark = ["of a library"]
    clone, state, view = copy.deepcopy((model, model.state_dict(), model[0].weight.T[:, :8]))
    model[0].weight.copy_(torch.zeros(32, 32))
    assert clone[1].weight is clone[0].weight and clone[0].weight.mark == ["of a library"]
    assert isinstance(clone[0].weight, nn.Parameter) and not isinstance(view, nn.Parameter)
    assert torch.equal(view, clone[0].weight.T[:, :8])
    model.load_state_dict(state)
    for copied in (clone, model):
        assert_matches(copied(X), simulate(original, X, scheme=scheme))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_moves_while_a_graph_and_a_view_refer_to_its_weights(mode):
    original, model = pair(32, 32, 32)
    original[1].weight, model[1].weight = original[0].weight, model[0].weight
    x, weight, before = X.clone().requires_grad_(), model[0].weight, stored(model)
    y, view = model(x), weight.T
    model.to("cpu")
    assert torch.equal(*(torch.autograd.grad(z.sum(), x, None, True)[0] for z in (y, model(x))))
    with mode():
        model.bfloat16()
        assert model[0].weight is weight is model[1].weight and stored(model) == before
        for ours, theirs in zip(model, original, strict=True):
            theirs.bias = ours.bias
        assert_matches(model(X.bfloat16()), simulate(original, X.bfloat16()))
    assert view.dtype == torch.float32
    assert model.to("meta")[0].weight.codes.is_meta


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_sparse_and_nested_inputs(mode):
    original, model = pair(32, 16)
    expected = simulate(original, X)
    with mode():
        for sparse in (X.to_sparse(), X.to_sparse_csr()):
            assert_matches(model(sparse), expected)
        for layout in (torch.strided, torch.jagged):
            nested = torch.nested.nested_tensor([X[:1], X[1:]], layout=layout)
            assert_matches(torch.cat(model(nested).unbind()), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int32])
def test_a_bias_that_no_kernel_reads_is_named(dtype):
    weight = pair(32, 16)[1][0].weight
    with pytest.raises(ValueError, match=f"a bias must be .*, not {dtype}"):
        F.linear(X, weight, torch.ones(16, dtype=dtype))


def test_a_shallow_copy_that_outlives_its_layer_names_the_remedy():
    shallow = copy.copy(fp8_fx.quantize_(nn.Linear(32, 16)))
    with pytest.raises(ReferenceError, match="deepcopy"):
        shallow.bfloat16()


def test_format_1_still_loads():
    state = torch.load(Path(__file__).with_name("state_dict_format_1.pt"), weights_only=True)
    model = fp8_fx.quantize_(mlp(4, 2))
    model.load_state_dict(state)
    assert model[0].weight.codes.float().tolist() == [[448, 224, -112, 0], [-448, 56, 28, 14]]
    assert model(torch.tensor([448.0, 0, 0, 0])).tolist() == [448 * 448 + 1, -448 * 224 + 2]


@pytest.mark.parametrize("assign", [False, True])
def test_loading_an_unquantized_state_dict_requantizes(assign):
    _, model = pair(32, 16)
    fast, new = compiled(model), mlp(32, 16)
    fast(X)
    address = model[0].weight.codes.data_ptr()
    model.load_state_dict(new.state_dict(), assign=assign)
    assert assign or model[0].weight.codes.data_ptr() == address
    for each in (model, fast):
        assert_matches(each(X), simulate(new, X))


def test_an_unconverted_model_loads_dequantized_weights():
    original, model = pair(32, 16)
    other = mlp(32, 16)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other[0].weight, rounded(original[0].weight).float())


def test_assigning_data_requantizes():
    original, model = pair(32, 16)
    model[0].weight.data = original[0].weight.data = torch.randn(16, 32)
    assert_matches(model(X), simulate(original, X))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.add_(1),
        lambda w: w.data[0].zero_(),
        lambda w: w.T.copy_(torch.ones(32, 16)),
        lambda w: nn.init.normal_(w),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: torch.add(torch.ones(16, 32), 1, out=w),
    ],
)
def test_other_writes_are_refused(write):
    _, model = pair(32, 16)
    before = stored(model)
    with pytest.raises(RuntimeError, match="freed this weight's original"):
        write(model[0].weight)
    assert stored(model) == before


def test_the_recipe_is_followed_by_conversion_and_by_later_compiles():
    original, model = pair(32, 16, 8, recipe={"0": "weight_only", "1": None})
    fast = compiled(model)
    for each in (model, fast):
        assert_matches(each(X), original[1](simulate(original[0], X, scheme="weight_only")))
    assert schemes(fast) == {"0": "weight_only", "1": None}


def test_ties():
    parts = {"table": nn.Embedding(32, 32)} | {
        name: nn.Linear(32, 32) for name in ("head", "a", "b")
    }
    model = Layer(None, **parts)
    table = model.head.weight = model.table.weight
    model.b.weight = model.a.weight
    assert fp8_fx.quantize_(model).head.weight is table
    assert model.a.weight is model.b.weight and hasattr(model.a.weight, "codes")
    fp8_fx.quantize_(model, {"head": "rowwise"})
    assert model.table.weight is table and hasattr(model.head.weight, "codes")


def test_a_meta_weight_is_refused_before_anything_changes():
    model = mlp(32, 16, 8)
    model[1].to("meta")
    with pytest.raises(ValueError, match="'1' is on the meta device"):
        fp8_fx.quantize_(model)
    assert type(model[0].weight) is nn.Parameter


def test_safetensors_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(RuntimeError, match=r"Save it with fp8_fx.save or torch\.save"):
        save_file(pair(32, 16)[1].state_dict(), tmp_path / "weights")


@pytest.mark.parametrize("scheme", ["tensorwise", "weight_only", "blockwise", "mxfp8"])
def test_a_nan_weight_spoils_its_channel_however_it_arrives(scheme):
    layer = nn.Linear(32, 200)
    layer.weight.data[3, 5] = torch.nan
    clean = fp8_fx.quantize_(nn.Linear(32, 200), {"*": scheme})
    clean.weight.codes.view(torch.uint8)[3, 5] = 0xFF  # as a file may hold it
    for each in (fp8_fx.quantize_(layer, {"*": scheme}), pickle.loads(pickle.dumps(clean))):
        y = each(torch.ones(2, 32))
        assert y[:, 3].isnan().all() and y[:, 128:].isfinite().all()


def test_a_card_with_fnuz_gets_no_negative_zero(monkeypatch):
    monkeypatch.setattr(packing, "gpu_of", lambda device: GPUS["gfx942"])
    layer = nn.Linear(32, 8)
    layer.weight.data[:, 1:] = -1e-9
    assert not (fp8_fx.quantize_(layer).weight.codes.view(torch.uint8) == 0x80).any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("scheme", ["rowwise", "blockwise", "nvfp4_weight_only"])
def test_a_plain_eager_call_takes_the_short_way_to_the_same_result(monkeypatch, scheme, mode):
    layer, x = nn.Linear(32, 8), torch.randn(2, 3, 32)
    expected = simulate(layer, x, scheme=scheme)
    fp8_fx.quantize_(layer, {"*": scheme})
    with mode():
        assert_matches(layer(x.mT.contiguous().mT), expected)
        monkeypatch.setattr(ops, "linear", None)
        assert_matches(layer(x), expected)
        monkeypatch.undo()
        with pytest.raises(ValueError, match="has 16 features, and the layer takes 32"):
            layer(x[..., :16].contiguous())
