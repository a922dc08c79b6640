"""The examples in docs/ run as they stand, on tiny models in folders with the hub's names."""

import os
import subprocess
import sys
import warnings

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import save_file

import fp8_fx
from tests.checkpoint.helpers import E4M3, bits, schemes_in, settings
from tests.helpers import assert_matches, fp8_linear, launch_count, schemes, snippets
from tests.integrations.test_diffusers import pipeline
from tests.models import tiny

# A pipeline sets its own size when it is built, which this ignores.
SMALL_PICTURES = property(lambda _: 8, lambda *_: None)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _language_model():
    for each in (tiny.llama(), tiny.tokenizer()):
        each.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.usefixtures("_language_model")
def test_transformers(capsys):
    scope, (*loading, training) = {}, snippets("docs/transformers.md")
    for snippet in loading:
        exec(snippet, scope)
    assert len(settings(scope["model"])) == 7 and "FP8Weight(rowwise)" in capsys.readouterr().out
    exec(training, scope)
    assert list(schemes(scope["model"]).values()).count("rowwise") == 7
    again = fp8_fx.from_pretrained("smollm-tuned")
    assert bits(again) == bits(scope["model"])
    assert any("lora_B" in name and weight.any() for name, weight in again.named_parameters())


@pytest.mark.usefixtures("_language_model")
def test_judging(capsys):
    scope = {}
    exec(snippets("docs/judging.md")[0], scope)
    assert 0 < scope["result"].kl < 0.1 and "Top-1 agreement" in capsys.readouterr().out


def test_diffusers(monkeypatch):
    monkeypatch.setattr(
        diffusers.FluxPipeline, "default_sample_size", SMALL_PICTURES, raising=False
    )
    sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(
        intermediate_size=32, bos_token_id=0, eos_token_id=0, **sizes
    )
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = 8
    encoders = {
        "text_encoder": transformers.CLIPTextModel(clip),
        "text_encoder_2": transformers.T5EncoderModel(
            transformers.T5Config(d_ff=32, d_kv=8, **sizes)
        ),
        "tokenizer": tokenizer,
        "tokenizer_2": tokenizer,
    }
    source = diffusers.FluxPipeline(**pipeline().components | encoders)
    source.save_pretrained("black-forest-labs/FLUX.1-schnell")
    cast = {name: each.to(E4M3) for name, each in source.transformer.state_dict().items()}
    save_file(cast, "flux1-schnell-fp8.safetensors")
    layer, down, up = "transformer_blocks.0.attn.to_q", torch.randn(4, 64), torch.randn(64, 4)
    lora = {f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}
    save_file(lora, "style.safetensors")

    scope, (convert, load, with_config, single_file, calibrate) = {}, snippets("docs/diffusers.md")
    exec(convert, scope)
    merged = scope["pipe"].transformer.get_submodule(layer).weight
    expected = source.transformer.get_submodule(layer).weight + up @ down
    assert (merged.dequantize().cpu() - expected).norm() < 0.05 * expected.norm()

    before = launch_count()
    exec(load, scope)
    assert launch_count() > before
    assert f"{layer}.base_layer.weight" in settings(scope["pipe"].transformer)
    with pytest.raises(RuntimeError, match="Merge adapters"):
        scope["pipe"].fuse_lora()

    exec(with_config, scope)
    assert schemes_in(scope["pipe"].transformer) == {"int8"}

    exec(single_file, scope)
    assert schemes_in(scope["denoiser"]) == {"weight_only"}

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fp8_fx keeps plain rounding")  # Few tokens reach some.
        exec(calibrate, scope)
    assert schemes_in(scope["pipe"].transformer) == {"nvfp4_weight_only"}


def exported():
    """The first example's variables, and what the FP8 reference makes of its input."""
    scope = {}
    exec(snippets("docs/export.md")[0], scope)
    torch.manual_seed(0)
    first, second = torch.nn.Linear(64, 128), torch.nn.Linear(128, 64)
    hidden = torch.nn.functional.gelu(fp8_linear(scope["x"].cpu(), first.weight, first.bias))
    return scope, fp8_linear(hidden, second.weight, second.bias).to(scope["device"])


def in_a_new_process(script, x, **environment):
    torch.save(x, "x.pt")
    script = f"import torch, torch._inductor, fp8_fx\nx = torch.load('x.pt')\n{script}"
    return subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment)


def test_export():
    scope, expected = exported()
    assert_matches(scope["y"], expected)
    loaded = torch.export.load("model.pt2").module()
    assert_matches(loaded(scope["x"][:3]), expected[:3])
    assert schemes_in(loaded) == {"rowwise"}


@pytest.mark.slow
def test_aotinductor():
    scope, expected = exported()
    exec(snippets("docs/export.md")[1], scope)
    assert_matches(scope["y"], expected)
    script = "torch.save(torch._inductor.aoti_load_package('compiled.pt2')(x), 'y.pt')"
    in_a_new_process(script, scope["x"][:3])
    assert_matches(torch.load("y.pt"), expected[:3])


@pytest.mark.thorough
@pytest.mark.inductor
def test_saved_caches_spare_a_new_machine_the_compilation(tmp_path):
    scope, expected = exported()
    exec(snippets("docs/export.md")[2], scope)
    assert_matches(scope["y"], expected)
    torch.save(scope["model"], "module.pt")
    script = f"""
torch.set_num_threads({torch.get_num_threads()})
torch.compiler.load_cache_artifacts(open("caches.bin", "rb").read())
with torch.no_grad():
    y = torch.compile(torch.load("module.pt", weights_only=False), backend="fp8_fx")(x)
torch.save(y, "y.pt")
print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""
    hits = in_a_new_process(script, scope["x"], TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "empty"))
    assert int(hits) == 1
    assert_matches(torch.load("y.pt"), expected)
