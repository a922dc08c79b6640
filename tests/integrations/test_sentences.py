"""sentence-transformers' own calls on a converted model."""

import copy

import pytest
import sentence_transformers
import torch
import transformers

import fp8_fx
from tests.checkpoint.helpers import bits, schemes_in
from tests.models import tiny

SENTENCES = [" ".join(f"w{1 + (7 * n + at) % 99}" for at in range(2 + n % 9)) for n in range(40)]
PAIRS = list(zip(SENTENCES, reversed(SENTENCES), strict=True))
KINDS = {
    "SentenceTransformer": (transformers.BertModel, "encode", SENTENCES),
    "CrossEncoder": (transformers.BertForSequenceClassification, "predict", PAIRS),
}


def build(kind, folder):
    KINDS[kind][0](transformers.BertConfig(**tiny._DECODER, num_labels=1)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return opened(kind, folder)


def opened(kind, folder):
    return getattr(sentence_transformers, kind)(str(folder), device="cpu")


def run(kind, model):
    _, method, inputs = KINDS[kind]
    return getattr(model, method)(inputs, convert_to_tensor=True)


@pytest.mark.quick_cases("save-.*")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["save", "save_pretrained", "ours"])
def test_a_saved_folder_runs(kind, how, tmp_path):
    original, folder = build(kind, tmp_path / "source"), tmp_path / "out"
    model = fp8_fx.quantize_(copy.deepcopy(original), "weight_only")
    fp8_fx.save(model, folder) if how == "ours" else getattr(model, how)(str(folder))
    again, expected = opened(kind, folder), run(kind, model)
    torch.testing.assert_close(run(kind, again), expected)
    assert not torch.allclose(run(kind, original), expected, atol=1e-4)
    assert bits(fp8_fx.load(again, folder)) == bits(model)


def test_mixed_schemes_are_barred_and_load_here(tmp_path):
    original = build("SentenceTransformer", tmp_path / "source")
    model = fp8_fx.quantize_(copy.deepcopy(original), {"*.intermediate": "mxfp8"})
    with pytest.warns(UserWarning, match="tells sentence-transformers to refuse"):
        model.save(str(tmp_path / "out"))
    with pytest.raises(ValueError, match="needs fp8_fx"):
        opened("SentenceTransformer", tmp_path / "out")
    assert bits(fp8_fx.load(original, tmp_path / "out")) == bits(model)


@pytest.mark.filterwarnings("ignore:fp8_fx cannot calibrate.*pooler")
@pytest.mark.parametrize("kind", KINDS)
def test_calibrating_and_comparing_take_plain_sentences(kind, tmp_path):
    original, inputs = build(kind, tmp_path), KINDS[kind][2]
    plain = fp8_fx.quantize_(copy.deepcopy(original), "nvfp4_weight_only")
    tuned = fp8_fx.quantize_(copy.deepcopy(original), "nvfp4_weight_only", inputs, method="gptq")
    results = [fp8_fx.compare(model, original, iter(inputs)) for model in (plain, tuned)]
    assert results[0].rows == 40 and results[0].snr < results[1].snr
    assert schemes_in(tuned) == {"nvfp4_weight_only"}
