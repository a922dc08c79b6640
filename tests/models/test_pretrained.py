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


@pytest.mark.skipif(not LICENCE.exists(), reason="needs Debian's copy of the GPL-3 text")
@pytest.mark.parametrize(
    "name, layers, lowest, highest",
    [
        ("openai-community/gpt2", 48, 0.012, 0.021),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 210, 0.018, 0.035),
    ],
)
@torch.no_grad()
def test_language_models_stay_close_and_generate(name, layers, lowest, highest):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = tokenizer(" ".join(LICENCE.read_text().split()), return_tensors="pt").input_ids
    fast = compiled(model, fullgraph=True)
    rows = text[0, : 8 * 512].view(8, 1, 512)
    kl = sum(mean_kl(model(row).logits, fast(row).logits) for row in rows) / 8
    print(f"KL of {name}: {kl:.4f}")
    assert lowest < kl <= highest
    assert list(schemes(fast).values()).count("rowwise") == layers

    prompt = tokenizer("One, two, three, four,", return_tensors="pt")
    model.compile(backend="fp8_fx", dynamic=True)
    for beams in (1, 2):
        output = model.generate(**prompt, max_new_tokens=3, num_beams=beams, do_sample=False)
        assert "five" in tokenizer.decode(output[0])


def text_inputs():
    return {"input_ids": torch.randint(1000, 2000, (1, 12))}


OTHERS = {
    "google-bert/bert-base-uncased": (73, text_inputs),
    "google/vit-base-patch16-224": (73, lambda: {"pixel_values": torch.randn(1, 3, 224, 224)}),
    "google-t5/t5-small": (96, lambda: text_inputs() | {"decoder_input_ids": torch.tensor([[0, 5]])}),
    "openai/whisper-tiny": (
        64,
        lambda: {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.tensor([[50258, 9]])},
    ),
}


@pytest.mark.parametrize("name", OTHERS)
@torch.no_grad()
def test_encoders_and_encoder_decoders(name):
    layers, make_inputs = OTHERS[name]
    model, inputs = transformers.AutoModel.from_pretrained(name, dtype=torch.float32), make_inputs()
    fast = compiled(model, strict=True)
    exact, simulated, got = (f(**inputs)[0] for f in (model, lambda **kw: simulate(model, **kw), fast))
    # One flipped rounding spreads through a deep model, so only the size of the error is stable.
    assert 0.5 < (got - exact).norm() / (simulated - exact).norm() < 1.5
    assert list(schemes(fast).values()) == ["rowwise"] * layers
    assert not fp8_fx.report(fast).graph_breaks
