"""Pretrained models from the hub."""

import functools
import statistics

import pytest
import torch
import transformers

import fp8_fx
from benchmarks.accuracy import METHODS, TEXTS, Bench, Method
from fp8_fx.accuracy.outputs import mean_kl
from tests.helpers import compiled, schemes, simulate

pytestmark = pytest.mark.pretrained
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_text = pytest.mark.skipif(not TEXTS.exists(), reason="needs Debian's copy of the GPL")


def language_model(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.accuracy
@pytest.mark.inductor
@needs_text
@pytest.mark.parametrize("name, lowest, highest", [(GPT2, 0.012, 0.021), (SMOL, 0.018, 0.035)])
def test_kl_to_the_original(name, lowest, highest):
    bench = Bench(name)
    plain = bench.kl(compiled(bench.model, fullgraph=True))
    assert lowest < plain <= highest
    tuned = bench.kl(bench.quantized(Method("rowwise", calibrated=True, suggested=True)))
    print(f"KL of {name}: {plain:.4f} plain, {tuned:.4f} tuned")
    assert tuned <= 0.7 * plain


@functools.cache
def bench_of(name):
    return Bench(name)


@functools.cache
def kl_of(name, label):
    kl = bench_of(name).kl(bench_of(name).quantized(METHODS[label]))
    print(f"KL of {name}, {label}: {kl:.4f}")
    return kl


@pytest.mark.accuracy
@needs_text
@pytest.mark.parametrize(
    "recipe, plain, target",
    [
        ("rowwise", "rowwise", 0.75),
        ("keep=3", "rowwise", 0.5),
        ("weight_only", "weight_only", 0.6),
        ("nvfp4_weight_only", "nvfp4_weight_only", 0.42),
        ("nvfp4", "nvfp4", 0.7),
    ],
)
def test_gptq_against_plain_rounding(recipe, plain, target):
    ratios = [kl_of(x, f"`{recipe}`, GPTQ") / kl_of(x, f"`{plain}`") for x in (GPT2, SMOL)]
    assert statistics.geometric_mean(ratios) <= target


@pytest.mark.accuracy
@needs_text
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_six_bits_close_most_of_the_gap(name):
    four, six, eight = (kl_of(name, f"`{each}`") for each in ("nvfp4", "bits=6", "rowwise"))
    assert four - six >= 0.6 * (four - eight)


@pytest.mark.thorough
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
        84,  # It keeps its `wo` layers in fp32.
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


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", [x if "whisper" in x else pytest.param(x, marks=pytest.mark.slow) for x in OTHERS]
)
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
    assert list(schemes(fast).values()).count("rowwise") == layers
    reasons = {None, "it is a convolution", "the model lists it in _keep_in_fp32_modules"}
    assert {x.reason for x in fp8_fx.report(fast).layers.values()} <= reasons
    assert not fp8_fx.report(fast).graph_breaks
