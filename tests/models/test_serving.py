"""Models set up as the README says stay in FP8 on every step of every request."""

import re

import peft
import pytest
import torch
import transformers

import fp8_fx
from tests.helpers import DEVICE, fp8_calls, launch_count, snippets
from tests.models import tiny

# Length, batch size and left padding. The first six take `model.compile` past the recompile limit.
REQUESTS = [
    *((5, 1, 0), (9, 1, 0), (17, 1, 0), (8, 2, 0), (8, 2, 3), (12, 4, 5)),
    *((1, 1, 0), (3, 3, 1), (20, 2, 11), (6, 4, 0), (2, 1, 0), (7, 3, 4)),
]
STEPS = 3


class Steps(transformers.LogitsProcessor):
    """How many weights the FP8 op has multiplied by in each step of `generate`."""

    def __init__(self):
        self.counts, self.last = [], launch_count()

    def __call__(self, input_ids, scores):
        self.counts.append(launch_count() - self.last)
        self.last = launch_count()
        return scores


def request(model, length, batch, padding):
    if model.config.model_type == "whisper":
        features = torch.randn(min(batch, 2), 80, 3000, dtype=model.dtype, device=DEVICE)
        features[0, :, length * 100 :] = 0
        return {"input_features": features, "language": "en"}
    mask = torch.ones(batch, length, dtype=torch.int64, device=DEVICE)
    mask[0, :padding] = 0
    return {"input_ids": torch.randint_like(mask, 5, 100) * mask, "attention_mask": mask}


def assert_serves_in_fp8(model, compiles):
    fp8_fx.quantize_(model).to(DEVICE)
    (setup,) = re.findall(r"fp8_fx\.compile_generate.*", "".join(snippets("README.md")))
    exec(setup, {"model": model, "fp8_fx": fp8_fx})
    model.generation_config.disable_compile = not compiles
    config = model.generation_config.compile_config
    config.mode = "default"  # The replay of a CUDA graph cannot be counted.
    names = [name for name, layer in fp8_fx.report(model).layers.items() if layer.scheme]
    # The encoder, and the decoder's keys and values of its output, run once for each request.
    once = r"(^|\.)encoder\.|(EncDecAttention|encoder_attn)\.[kv]"
    each_step = sum(not re.search(once, name) for name in names)
    for shape in REQUESTS:
        steps = Steps()
        model.generate(
            **request(model, *shape),
            min_new_tokens=STEPS,
            max_new_tokens=STEPS,
            pad_token_id=0,
            logits_processor=transformers.LogitsProcessorList([steps]),
        )
        assert steps.counts == [len(names), *[each_step] * (STEPS - 1)], shape
    report = fp8_fx.report(model)
    assert each_step and all(report.layers[name].kernel for name in names)
    assert not report.warnings and (fp8_calls(model) or not compiles)


def with_lora(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.quick_cases(r"<lambda>")
@pytest.mark.parametrize(
    "build", [pytest.param(tiny.llama, marks=pytest.mark.inductor), lambda: with_lora(tiny.qwen2())]
)
def test_a_compiled_decode_step_serves_every_request(build):
    assert_serves_in_fp8(build(), compiles=True)


MODELS = {
    "gpt2": ("openai-community/gpt2", transformers.AutoModelForCausalLM),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM),
    "flan-t5": ("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM),
    "whisper": ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq),
    "peft": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
}


@pytest.mark.quick_cases(r"peft.*")
@pytest.mark.pretrained
@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_pretrained_models_serve_every_request(name, compiles):
    model = MODELS[name][1].from_pretrained(MODELS[name][0], dtype=torch.float32)
    assert_serves_in_fp8(with_lora(model) if name == "peft" else model, compiles)


@pytest.mark.gpu
@pytest.mark.inductor
@pytest.mark.pretrained
@pytest.mark.filterwarnings("error:fp8_fx")
@torch.no_grad()
def test_minilm_on_the_fused_kernel():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
    inputs = transformers.AutoTokenizer.from_pretrained(name)("Eight bits", return_tensors="pt").to(
        DEVICE
    )
    fast = torch.compile(model, backend="fp8_fx", options={"kernel": "fused"})
    exact, ours = (each(**inputs)[0].mean(1).float() for each in (model, fast))
    assert 0.99 < torch.cosine_similarity(exact, ours) < 1
    assert {each.kernel for each in fp8_fx.report(fast).layers.values()} == {"fused"}


def test_compile_generate_refuses_what_it_cannot_set_up():
    with pytest.raises(TypeError, match="Linear is no transformers model that can generate"):
        fp8_fx.compile_generate(torch.nn.Linear(2, 2), 8)
    with pytest.raises(ValueError, match="number of tokens"):
        fp8_fx.compile_generate(tiny.llama(), 0)


def test_a_model_that_compiles_its_decode_step_is_saved_and_loaded(tmp_path):
    model = fp8_fx.compile_generate(fp8_fx.quantize_(tiny.llama()), 16)
    model.save_pretrained(tmp_path)
    assert transformers.GenerationConfig.from_pretrained(tmp_path).max_cache_len == 16
    assert fp8_fx.from_pretrained(tmp_path).generation_config.max_cache_len == 16
    # As older releases wrote it.
    (tmp_path / "generation_config.json").write_text(model.generation_config.to_json_string())
    assert fp8_fx.from_pretrained(tmp_path).generation_config.max_cache_len == 16
