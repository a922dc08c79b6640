"""Pretrained models from the hub."""

from pathlib import Path

import pytest
import torch
import transformers

import fp8_fx
from tests.helpers import compiled, schemes, simulate

pytestmark = pytest.mark.pretrained
LICENCE = Path("/usr/share/common-licenses/GPL-3")


def mean_kl(exact, approximate):
    exact, approximate = exact.log_softmax(-1), approximate.log_softmax(-1)
    return float((exact.exp() * (exact - approximate)).sum(-1).mean())


GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def language_model(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.accuracy
@pytest.mark.inductor
@pytest.mark.skipif(not LICENCE.exists(), reason="needs Debian's copy of the GPL-3 text")
@pytest.mark.parametrize("name, lowest, highest", [(GPT2, 0.012, 0.021), (SMOL, 0.018, 0.035)])
@torch.no_grad()
def test_kl_to_the_original(name, lowest, highest):
    model, tokenizer = language_model(name)
    text = tokenizer(" ".join(LICENCE.read_text().split()), return_tensors="pt").input_ids
    fast, rows = compiled(model, fullgraph=True), text[0, : 8 * 512].view(8, 1, 512)
    kl = sum(mean_kl(model(row).logits, fast(row).logits) for row in rows) / 8
    print(f"KL of {name}: {kl:.4f}")
    assert lowest < kl <= highest


@pytest.mark.parametrize(
    "name, layers", [(GPT2, 48), pytest.param(SMOL, 210, marks=pytest.mark.accuracy)]
)
def test_generate(name, layers):
    model, tokenizer = language_model(name)
    prompt = tokenizer("One, two, three, four,", return_tensors="pt")
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True}
    exact = model.generate(**prompt, **options, output_logits=True).logits
    model.compile(backend="fp8_fx")
    for beams in (1, 2):
        output = model.generate(**prompt, **options, num_beams=beams, output_logits=True)
        assert "five" in tokenizer.decode(output.sequences[0])
        assert 1e-5 < mean_kl(exact[0], output.logits[0][:1]) < 0.1
    assert list(schemes(model).values()).count("rowwise") == layers


def text_inputs():
    return {"input_ids": torch.randint(1000, 2000, (1, 12))}


OTHERS = {
    "google-bert/bert-base-uncased": (73, text_inputs),
    "google/vit-base-patch16-224": (73, lambda: {"pixel_values": torch.randn(1, 3, 224, 224)}),
    "google-t5/t5-small": (
        96,
        lambda: text_inputs() | {"decoder_input_ids": torch.tensor([[0, 5]])},
    ),
    "openai/whisper-tiny": (
        64,
        lambda: {
            "input_features": torch.randn(1, 80, 3000),
            "decoder_input_ids": torch.tensor([[50258, 9]]),
        },
    ),
}


@pytest.mark.parametrize("name", OTHERS)
@torch.no_grad()
def test_encoders_and_encoder_decoders(name):
    layers, make_inputs = OTHERS[name]
    model, inputs = transformers.AutoModel.from_pretrained(name, dtype=torch.float32), make_inputs()
    fast = compiled(model, strict=True)
    exact, simulated, got = (
        f(**inputs)[0] for f in (model, lambda **kw: simulate(model, **kw), fast)
    )
    # One flipped rounding spreads through a deep model, so only the size of the error is stable.
    assert 0.5 < (got - exact).norm() / (simulated - exact).norm() < 1.5
    assert list(schemes(fast).values()) == ["rowwise"] * layers
    assert not fp8_fx.report(fast).graph_breaks
