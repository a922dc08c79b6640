"""BERT on 8 × 128 tokens, against ONNX Runtime's and torchao's dynamic int8."""

import copy
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import fp8_fx
from benchmarks.accuracy import TEST_TEXT
from benchmarks.cpu.timing import make_wanted, median_seconds, print_table

MODELS = {"encoder": None, "bert": "google-bert/bert-base-uncased"}
_SHAPE = (8, 128)
Encoder = Callable[[Tensor], Tensor]


class _HiddenStates(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens).last_hidden_state


def run(part: str, only: str) -> None:
    model, tokens = _model_and_tokens(MODELS[part])
    makers = {
        "fp32": lambda: model,
        "fp32, compiled": lambda: torch.compile(model),
        "ONNX Runtime, dynamic int8": lambda: _onnx_runtime(model, tokens),
        "torchao, dynamic int8, compiled": lambda: _torchao(model),
        "`int8`, compiled": lambda: _ours(model, "int8"),
        "`rowwise`, compiled": lambda: _ours(model, "rowwise"),
    }
    encoders = make_wanted(makers, only)
    exact = model(tokens)
    runs = {name: functools.partial(encode, tokens) for name, encode in encoders.items()}
    rows = {}
    for name, seconds in median_seconds(runs, 9).items():
        error = (runs[name]() - exact).norm() / exact.norm()
        rows[name] = {"ms": f"{seconds * 1e3:.0f}", "Relative error": f"{error:.3f}"}
    print_table(MODELS[part] or "Four BERT-base blocks, random weights", rows)


def _model_and_tokens(name: str | None) -> tuple[nn.Module, Tensor]:
    if name is None:
        config = transformers.BertConfig(num_hidden_layers=4)
        model = transformers.BertModel(config, add_pooling_layer=False)
        return _HiddenStates(model).eval(), torch.randint(config.vocab_size, _SHAPE)
    model = transformers.BertModel.from_pretrained(name, add_pooling_layer=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pieces = tokenizer(
        TEST_TEXT.read_text(), truncation=True, max_length=_SHAPE[1], return_overflowing_tokens=True
    )
    return _HiddenStates(model).eval(), torch.tensor(pieces.input_ids[: _SHAPE[0]])


def _ours(model: nn.Module, scheme: str) -> Encoder:
    return torch.compile(fp8_fx.quantize_(copy.deepcopy(model), scheme), backend="fp8_fx")


def _torchao(model: nn.Module) -> Encoder:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = copy.deepcopy(model)
    quantize_(model, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return torch.compile(model)


def _onnx_runtime(model: nn.Module, tokens: Tensor) -> Encoder:
    import onnxruntime
    from onnxruntime.quantization import quant_pre_process, quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between two runs
    with tempfile.TemporaryDirectory() as folder:
        exported, fused, quantized = (Path(folder, f"{name}.onnx") for name in "abc")
        torch.onnx.export(
            model, (tokens,), exported, input_names=["tokens"], external_data=False, verbose=False
        )
        quant_pre_process(exported, fused, skip_symbolic_shape=True)
        quantize_dynamic(fused, quantized, op_types_to_quantize=["MatMul"])
        session = onnxruntime.InferenceSession(quantized, options)
    return lambda tokens: torch.from_numpy(session.run(None, {"tokens": tokens.numpy()})[0])
