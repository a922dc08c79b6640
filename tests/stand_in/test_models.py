"""Whole models through Inductor, CUDA graphs and the hosts' offloading."""

import pytest
import torch
import transformers
from torch._dynamo.utils import counters

import fp8_fx
from benchmarks.hosts import generate
from fp8_fx.formats.format import Quantized
from tests.helpers import count_packings, mlp
from tests.models import tiny
from tests.stand_in.helpers import CUDA, NO_FALLBACKS

pytestmark = [NO_FALLBACKS, pytest.mark.inductor]
LAUNCHES_A_BLOCK = 4


def replayed_step(driver, call):
    """Our launches in the fourth call. The first three warm up and capture."""
    for _ in range(4):
        driver.forget_launches()
        torch.compiler.cudagraph_mark_step_begin()
        call()
    assert not driver.launches() and not driver.launches("captured")
    return driver.launches("replayed")


@pytest.mark.parametrize(
    "build, converted",
    [
        pytest.param(tiny.gpt2, False, marks=pytest.mark.everyday),
        (tiny.llama, False),
        (tiny.llama, True),
    ],
)
def test_reduce_overhead_replays_the_fused_kernel(build, converted, driver):
    model, tokens = build().to(CUDA, torch.bfloat16), tiny.tokens().to(CUDA)
    if converted:
        fp8_fx.quantize_(model)
    counters.clear()
    fast = torch.compile(model, backend="fp8_fx", mode="reduce-overhead")
    launches = replayed_step(driver, lambda: fast(tokens, use_cache=False))
    assert [launch.name for launch in launches] == ["fp8_linear"] * 2 * LAUNCHES_A_BLOCK
    assert not counters["inductor"]["cudagraph_skips"]
    report = fp8_fx.report(fast)
    assert {layer.kernel for layer in report.layers.values() if layer.scheme} == {"fused"}
    if converted:  # The graph reads the codes where they are.
        addresses = {word for launch in launches for word in launch.words}
        weights = [weight for weight in model.parameters() if hasattr(weight, "codes")]
        assert len(weights) == 14 and {w.codes.data_ptr() for w in weights} <= addresses


def test_new_weights_are_quantized_into_the_memory_that_a_graph_reads(driver, monkeypatch):
    model = mlp(256, 128).to(CUDA, torch.bfloat16)
    x = torch.randn(8, 256, dtype=torch.bfloat16, device=CUDA)
    fast = torch.compile(model, backend="fp8_fx", mode="reduce-overhead")
    before, packings = replayed_step(driver, lambda: fast(x)), count_packings(monkeypatch)
    model[0].reset_parameters()
    assert replayed_step(driver, lambda: fast(x)) == before != []
    assert len(packings) == 1


def test_generate_replays_its_decode_step(driver):
    model = fp8_fx.quantize_(tiny.llama().bfloat16()).to(CUDA)
    compiling = transformers.CompileConfig(backend="fp8_fx", mode="reduce-overhead")
    model.generation_config.update(cache_implementation="static", compile_config=compiling)
    prompt, steps = tiny.tokens().to(CUDA), 6
    for _ in range(2):
        driver.forget_launches()
        generate(model, prompt, steps)
    assert len(driver.launches()) == 14  # The prompt runs eagerly, a layer at a time.
    replayed, step = driver.names("replayed"), ["fp8_linear"] * 2 * LAUNCHES_A_BLOCK
    assert replayed in (step * (steps - 1), step * steps)  # It may overrun by one step here.


def test_a_model_that_is_spread_over_two_gpus_and_the_cpu(driver, tmp_path):
    config = tiny.llama().config
    config.num_hidden_layers = 3
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    ends = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0)
    blocks = {"model.layers.0": 0, "model.layers.1": 1, "model.layers.2": "cpu"}
    model = fp8_fx.from_pretrained(tmp_path, device_map=ends | blocks)
    for _ in range(2):
        driver.forget_launches()
        model(tiny.tokens().to(CUDA))
    assert [launch.device for launch in driver.launches()] == [0] * 7 + [1] * 7 + [0] * 7


@pytest.mark.parametrize("kind", ["model", "sequential", "blocks", "leaves", "streams"])
def test_an_offloaded_pipeline_launches_every_converted_layer(kind, driver, monkeypatch):
    from tests.integrations.test_diffusers import OFFLOADS, picture, pipeline

    made = fp8_fx.quantize_(
        pipeline(), {"*": None, "transformer_blocks.0.attn.to_[qkv]": "rowwise"}
    )
    monkeypatch.delattr(Quantized, "dequantize")
    OFFLOADS[kind](made)
    for _ in range(2):
        driver.forget_launches()
        picture(made)
    assert driver.names() == ["fp8_linear"] * 3 * 2  # A picture takes two steps.
    assert made.transformer.transformer_blocks[0].attn.to_q.weight.device.type != "cuda"
