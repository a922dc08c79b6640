"""Memory that does not grow with depth, and work that can be interrupted."""

import gc
import pickle
import signal
import tempfile
import threading

import pytest
import torch
import transformers

import fp8_fx
from fp8_fx.accuracy import calibration, suggestion
from fp8_fx.weights import convert
from fp8_fx.weights.tensor import FP8Weight
from tests.helpers import Layer, mlp


def live_bytes():
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    storages = [x.untyped_storage() for x in tensors if x.layout == torch.strided and x.is_cpu]
    return sum({id(each): each.nbytes() for each in storages}.values())


def test_the_last_block_of_a_deep_model_needs_no_more_memory(monkeypatch):
    def held_at_the_end(depth):
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
        config = transformers.LlamaConfig(num_hidden_layers=depth, vocab_size=10, **sizes)
        model, held = transformers.LlamaModel(config), []

        def measuring(*args):
            held.append(live_bytes() if len(held) == 7 * depth - 1 else 0)
            return fit_weight(*args)

        monkeypatch.setattr(calibration, "fit_weight", measuring)
        gc.collect()
        before = live_bytes()
        fp8_fx.quantize_(model, None, torch.randint(10, (2, 1, 64)).unbind(), method="gptq")
        return held[-1] - before

    fit_weight, hessian = calibration.fit_weight, 4 * 256**2
    shallow, deep = held_at_the_end(1), held_at_the_end(4)
    # A few sums for each input channel are all that a block leaves behind.
    assert hessian < shallow and deep - shallow < hessian / 4


def test_ranking_holds_no_copy_of_the_weights(monkeypatch):
    model, held, main_output = mlp(*[256] * 9), [], suggestion.main_output
    monkeypatch.setattr(
        suggestion, "main_output", lambda x: held.append(live_bytes()) or main_output(x)
    )
    gc.collect()
    before = live_bytes()
    fp8_fx.suggest_recipe(model, [torch.randn(1, 256)], bits=6)
    assert held[0] - before < model[0].weight.nbytes / 4


@pytest.mark.parametrize("method", [None, "gptq"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_failure_halfway_leaves_nothing_behind(method, error, monkeypatch, tmp_path):
    def failing(*args):
        if list(folder.glob("*/*")):
            raise error
        return fit_weight(*args)

    fit_weight, folder = calibration.fit_weight, tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(calibration, "fit_weight", failing)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    model = mlp(8, 8, 8, 8)
    before = pickle.dumps(model)
    with pytest.raises(error):
        fp8_fx.quantize_(model, {"*": "int8"}, torch.randn(3, 16, 8).unbind(), method=method)
    assert pickle.dumps(model) == before and not list(folder.iterdir())
    assert not [each for each in threading.enumerate() if each.name.startswith("fp8_fx")]


def test_an_error_in_a_paused_batch_reaches_the_caller():
    calls = iter(range(4, -1, -1))
    model = Layer(lambda m, x: m.net[1](m.net[0](x) * (1 / next(calls))), net=mlp(8, 8, 8))
    with pytest.raises(ZeroDivisionError):
        fp8_fx.quantize_(model, None, torch.randn(3, 16, 8).unbind(), method="gptq")
    assert not any(isinstance(each, FP8Weight) for each in model.parameters())


def test_ctrl_c_waits_while_the_result_is_installed(monkeypatch):
    def interrupted(*args, install=convert.install):
        signal.raise_signal(signal.SIGINT)
        install(*args)

    monkeypatch.setattr(convert, "install", interrupted)
    model, before = mlp(8, 8, 8), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fp8_fx.quantize_(model, None, [torch.randn(4, 8)])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert all(isinstance(each.weight, FP8Weight) for each in model)


def test_paused_batches_run_under_the_callers_autocast():
    modes = []

    def forward(m, x):
        modes.append((torch.is_autocast_enabled("cpu"), torch.is_grad_enabled()))
        return m.net(x)

    with torch.autocast("cpu"):
        fp8_fx.quantize_(Layer(forward, net=mlp(8, 8)), None, [torch.randn(64, 8)], method="gptq")
    assert modes == [(True, False)] * 2
