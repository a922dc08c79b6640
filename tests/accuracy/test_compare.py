import copy
import json
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fp8_fx
from fp8_fx import cli
from tests.checkpoint.helpers import bits
from tests.helpers import DEVICE, Layer, compiled, mlp
from tests.models import tiny


def pair(build=tiny.llama, scheme="nvfp4"):
    reference = build()
    return fp8_fx.quantize_(copy.deepcopy(reference), scheme), reference


@torch.no_grad()
def test_the_figures_of_a_language_model():
    (model, reference), tokens = pair(), torch.randint(1, 100, (6, 50))
    result = fp8_fx.compare(model, reference, tokens.split(6))
    got, exact = (each(tokens, labels=tokens) for each in (model, reference))
    logs = [each.logits.double().log_softmax(-1) for each in (got, exact)]
    kl = F.kl_div(*logs, reduction="none", log_target=True).sum(-1)
    noise = (got.logits - exact.logits).square().sum()
    expected = {
        "rows": 300,
        "kl": kl.mean(),
        "kl_standard_error": max(kl.std() / 300**0.5, kl.mean(1).std() / 6**0.5),
        "kl_max": kl.max(),
        "top1_agreement": (logs[0].argmax(-1) == logs[1].argmax(-1)).double().mean(),
        "perplexity": got.loss.exp(),
        "reference_perplexity": exact.loss.exp(),
        "snr": 10 * (exact.logits.square().sum() / noise).log10(),
        "cosine": torch.cosine_similarity(got.logits, exact.logits, -1).mean(),
    }
    found = result.to_dict()
    assert 1 <= found.pop("kl_p99") / kl.flatten().sort().values[296] <= 1.05
    assert found == pytest.approx({name: float(x) for name, x in expected.items()}, rel=1e-4)
    assert f"{result.perplexity:.3f}" in str(result) and len(str(result).splitlines()) == 9
    assert result._repr_html_().count("<rect") > 3


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_count(side):
    model, reference = pair(scheme="nvfp4_weight_only")
    texts = ["w5 w9 w2 w77 w8", "w3 w4"]
    padded = tiny.tokenizer()(texts, padding=True, padding_side=side, return_tensors="pt")
    apart = [tiny.tokenizer()(text, return_tensors="pt") for text in texts]
    found, expected = (fp8_fx.compare(model, reference, x).to_dict() for x in ([padded], apart))
    assert found == pytest.approx(expected, rel=1e-3) and found["rows"] == 7


@torch.no_grad()
def test_labels_of_a_decoder_and_of_an_encoder_decoder():
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1, "decoder_start_token_id": 0}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=100, **sizes))
    labels = tiny.tokens()
    labels[0, 3:] = -100
    batch = {"input_ids": tiny.tokens(), "labels": labels}
    for model in (tiny.llama(), t5.eval()):
        result = fp8_fx.compare(model, None, [batch])
        assert result.perplexity == pytest.approx(float(model(**batch).loss.exp()), rel=1e-5)
        assert result.kl is result.reference_perplexity is result.snr is None


def test_what_applies_to_other_models():
    masked = transformers.BertForMaskedLM(transformers.BertConfig(**tiny._DECODER))
    result = fp8_fx.compare(*pair(lambda: masked), [tiny.tokens()])
    assert result.kl > 0 and result.perplexity is None
    result = fp8_fx.compare(*pair(lambda: mlp(32, 16)), [torch.randn(5, 32)])
    assert (result.kl, result.top1_agreement, result.perplexity) == (None,) * 3
    assert 10 < result.snr < 25 and "Relative error" in result._repr_html_()
    own = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 32), nn.Linear(32, 100))
    assert fp8_fx.compare(*pair(lambda: own), [tiny.tokens()]).perplexity > 50


def test_a_compiled_model_on_its_own_device_and_nothing_changes():
    reference = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout())
    reference[0].eval()
    model, before = compiled(copy.deepcopy(reference).to(DEVICE)), bits(reference)
    batches, state = [torch.randn(8, 32)], torch.get_rng_state()
    assert 25 < fp8_fx.compare(model, reference, batches).snr < 35
    assert bits(reference) == before and torch.equal(torch.get_rng_state(), state)
    assert [module.training for module in reference] == [False, True, True]


def test_memory_does_not_grow_and_logits_are_widened_in_pieces():
    outputs, widest = [], [0]

    def forward(m, x):
        assert sum(output() is not None for output in outputs) <= 1
        outputs.append(weakref.ref(logits := torch.randn(1, 512, 4096, dtype=torch.bfloat16)))
        return {"logits": logits}

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.itemsize > 2:
                widest[0] = max(widest[0], result.numel())
            return result

    with Watching():
        assert fp8_fx.compare(Layer(forward), Layer(forward), [torch.ones(1)] * 3).rows == 3 * 512
    assert 0 < widest[0] <= 512 * 4096 / 8


def test_broken_outputs_show():
    model, reference = pair()
    model.lm_head.weight.data[3] = math.nan
    result = fp8_fx.compare(model, reference, [tiny.tokens()])
    assert math.isnan(result.kl) and math.isnan(result.kl_max) and "nan" in result._repr_html_()
    with pytest.raises(ValueError, match="two forms of one model"):
        fp8_fx.compare(mlp(8, 4), mlp(8, 5), [torch.ones(1, 8)])
    with pytest.raises(ValueError, match="nothing but padding"):
        fp8_fx.compare(*pair(), [{"input_ids": tiny.tokens(), "attention_mask": 0 * tiny.tokens()}])


def test_explain_points_to_it_at_once(monkeypatch):
    model, _ = pair()
    monkeypatch.setattr(torch, "compile", None)
    with pytest.warns(UserWarning, match=r"fp8_fx\.compare"):
        explaining = fp8_fx.explain(model)
    assert explaining(tiny.tokens()).layers["model.layers.0.mlp.up_proj"].scheme == "nvfp4"


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.llama().save_pretrained("plain")
    tiny.tokenizer().save_pretrained("plain")
    fp8_fx.save(fp8_fx.from_pretrained("plain", "mxfp4"), "small")
    (tmp_path / "text").write_text(" ".join(f"w{number * 7 % 99}" for number in range(60)))
    return tmp_path


def status_of(*arguments):
    try:
        cli.main(["eval", *arguments])
    except SystemExit as stop:
        return stop.code
    return 0


@torch.no_grad()
def test_the_command(folders, capsys):
    common = ["small", "--text", "text", "--against", "plain", "--json", "out.json"]
    assert status_of(*common, "--max-kl", "5") == 0
    tokens = tiny.tokenizer()((folders / "text").read_text(), return_tensors="pt").input_ids
    plain = transformers.AutoModelForCausalLM.from_pretrained("plain")
    expected = fp8_fx.compare(fp8_fx.from_pretrained("small"), plain, [tokens])
    assert json.loads((folders / "out.json").read_text()) == pytest.approx(
        expected.to_dict(), rel=1e-3
    )
    assert "Top-1 agreement" in capsys.readouterr().out
    assert status_of(*common, "--max-kl", "1e-4") == 3
    assert status_of("plain", "--text", "text", "--json", "out.json") == 0
    alone = json.loads((folders / "out.json").read_text())
    assert alone["perplexity"] == pytest.approx(
        float(plain(tokens, labels=tokens).loss.exp()), 1e-4
    )
    assert alone["kl"] is None


def test_the_commands_errors_are_one_line(folders):
    (folders / "empty").write_text("\ufeff \r\n")
    (folders / "short").write_text("w1")
    tiny.llama().save_pretrained("other")
    transformers.ViTModel(tiny.vit().config).save_pretrained("vision")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["new"])
    tokenizer.save_pretrained("other")
    for arguments, cause in [
        ("small --text empty", "is empty"),
        ("small --text short", "fewer than two tokens"),
        ("small --text absent", "No such file"),
        ("small --text text --against other", "different tokenizers"),
        ("vision --text text", "ViTModel, and no causal language model"),
        ("small --text text --max-kl 1", "needs --against"),
        ("small --text text --json text", "would be lost"),
        ("small --text text --max-tokens 9999999", "must be from 2 to"),
    ]:
        message = status_of(*arguments.split())
        assert message.startswith("fp8-fx: ") and cause in message and "\n" not in message
