"""transformers' own calls, on a converted model."""

import copy
import gc
import pickle
import re
import warnings
import weakref

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fp8_fx
from fp8_fx.compat.dynamo import backend_of
from fp8_fx.weights.tensor import FP8Weight
from tests.checkpoint.helpers import SAMPLES, bits, logits, settings
from tests.helpers import assert_matches, compiled, schemes, simulate
from tests.models import tiny


def with_config(folder, recipe=None, **options):
    config = fp8_fx.FP8FxConfig(recipe)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options)


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.fixture
def source(tmp_path):
    tiny.qwen2().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("build", "recipe"),
    [
        (tiny.qwen2, {"*.mlp": "nvfp4", "*.1.self_attn": None}),
        (tiny.gpt2, None),
        (tiny.mixtral, {"*": "blockwise"}),
        (tiny.llama4, None),
    ],
)
def test_the_config_quantizes_each_weight_as_it_loads(build, recipe, tmp_path, monkeypatch):
    model = build()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("fp8_fx.integrations.arrivals.quantize_in_place", lambda _: None)
    loaded = with_config(tmp_path, recipe)
    assert settings(loaded) and bits(loaded) == bits(fp8_fx.quantize_(model, recipe))
    assert torch.equal(logits(loaded), logits(model))
    assert not any(loaded.get_parameter(name).requires_grad for name in settings(loaded))


def test_the_config_refuses_a_bad_recipe_and_a_quantized_checkpoint():
    with pytest.raises(ValueError, match="rowwize"):
        fp8_fx.FP8FxConfig({"*": "rowwize"})
    with pytest.raises(ValueError, match=r"Use fp8_fx\.from_pretrained"):
        with_config(SAMPLES / "modelopt_fp8")


@pytest.mark.parametrize("load", [with_config, fp8_fx.from_pretrained])
def test_save_pretrained_writes_what_save_writes(load, source, tmp_path):
    model = load(source)
    model.save_pretrained(tmp_path / "theirs")
    fp8_fx.save(model, tmp_path / "ours")
    assert contents(tmp_path / "theirs").keys() == contents(tmp_path / "ours").keys()
    assert (
        contents(tmp_path / "theirs")["config.json"] == contents(tmp_path / "ours")["config.json"]
    )
    assert bits(fp8_fx.from_pretrained(tmp_path / "theirs")) == bits(model)
    with pytest.raises(ValueError, match="leave out state_dict"):
        model.save_pretrained(tmp_path, state_dict=tiny.qwen2().state_dict())


def test_generate_with_a_static_cache_compiles_with_our_backend(source):
    model, prompt = with_config(source), tiny.tokens()[:1]
    options = {"max_new_tokens": 3, "do_sample": False}
    expected = model.generate(prompt, **options)
    config = transformers.CompileConfig(backend="fp8_fx", mode="default")
    config._compile_all_devices = True  # transformers compiles only on a GPU otherwise.
    got = model.generate(prompt, cache_implementation="static", compile_config=config, **options)
    assert torch.equal(got, expected)
    assert schemes(model)["model.layers.0.mlp.up_proj"] == "rowwise"


def test_a_compile_config_keeps_its_backend_and_none_means_ours():
    model = fp8_fx.quantize_(tiny.llama())
    assert backend_of(model.get_compiled_call(None)).__module__.startswith("fp8_fx.")
    with pytest.warns(UserWarning, match="nothing is fused"):
        step = model.get_compiled_call(transformers.CompileConfig(backend="inductor"))
    assert backend_of(step) is None


@pytest.mark.parametrize(
    "option", [{"safe_serialization": False}, {"save_original_format": False}, {"unknown": 1}]
)
def test_a_save_option_that_cannot_be_followed_is_named(option, tmp_path):
    model = fp8_fx.quantize_(tiny.llama())
    with pytest.warns(UserWarning, match=f"cannot follow the option '{next(iter(option))}'"):
        model.save_pretrained(tmp_path, **option)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fp8_fx")
        model.save_pretrained(tmp_path, safe_serialization=True, state_dict=None, token="a token")
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(model)


def test_arguments_reach_the_model(source):
    model = fp8_fx.from_pretrained(
        source.parent, subfolder="source", attn_implementation="eager", torch_dtype="bfloat16",
        device_map="cpu", use_cache=False, low_cpu_mem_usage=True,
    )  # fmt: skip
    assert model.config._attn_implementation == "eager" and not model.config.use_cache
    assert model.dtype == torch.bfloat16 and len(settings(model)) == 14
    with pytest.raises(TypeError, match="'revison'"):
        fp8_fx.from_pretrained(source, revison="main")


def test_a_revision_is_pinned(tmp_path):
    repository, models = tmp_path / "models--team--model", {}
    for commit in ("a" * 40, "b" * 40):
        models[commit[0]] = tiny.llama()
        models[commit[0]].save_pretrained(repository / "snapshots" / commit / "inner")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("b" * 40)
    (repository / "refs" / "v1").write_text("a" * 40)
    options = {"cache_dir": tmp_path, "local_files_only": True, "subfolder": "inner"}
    for revision, name in ((None, "b"), ("v1", "a")):
        loaded = fp8_fx.from_pretrained("team/model", revision=revision, **options)
        assert bits(loaded) == bits(fp8_fx.quantize_(models[name]))


def test_a_token_goes_to_the_hub_and_not_into_the_model(source, monkeypatch, tmp_path):
    asked = {}
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, **options: asked.update(options) or source
    )
    fp8_fx.save(fp8_fx.from_pretrained("team/model", token="secret"), tmp_path / "out")
    assert asked["token"] == "secret"
    assert not any(b"secret" in each for each in contents(tmp_path / "out").values())


def test_an_automatic_device_map_goes_by_the_quantized_size(source):
    expected = fp8_fx.from_pretrained(source)
    size = expected.get_memory_footprint()
    assert AutoModelForCausalLM.from_pretrained(source).get_memory_footprint() > 2 * size
    model = fp8_fx.from_pretrained(source, device_map="auto", max_memory={"cpu": size * 3 // 2})
    assert bits(model) == bits(expected)
    with pytest.raises(ValueError, match=r"to disk.*max_memory"):
        fp8_fx.from_pretrained(source, device_map="auto", max_memory={"cpu": size // 2})


def test_a_device_map_must_be_whole_and_in_memory(source):
    with pytest.raises(ValueError, match=r"no device for 'lm_head\.weight'"):
        fp8_fx.from_pretrained(source, device_map={"model": "cpu"})
    for load in (fp8_fx.from_pretrained, with_config):
        with pytest.raises(ValueError, match="to disk"):
            load(source, device_map={"model": "disk", "lm_head": "cpu"})


@pytest.mark.gpu
@pytest.mark.parametrize("load", [with_config, fp8_fx.from_pretrained])
def test_a_model_that_is_spread_over_a_gpu_and_the_cpu(load, source):
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    model = load(source, device_map=dict.fromkeys(parts, 0) | {"model.layers.1": "cpu"})
    whole, x = load(source, device_map=0), tiny.tokens().cuda()
    assert_matches(logits(model, x), logits(whole, x))


def test_a_converted_model_prints_as_converted_and_knows_its_size():
    model = tiny.mixtral().bfloat16()
    before = model.get_memory_footprint()
    fp8_fx.quantize_(model)
    weights = [model.get_parameter(name) for name in settings(model)]
    saved = sum(each.numel() - 4 * each.numel() // each.shape[-1] for each in weights)
    assert model.get_memory_footprint() == before - saved
    assert "weight=FP8Weight(rowwise)" in repr(model.model.layers[0].self_attn.q_proj)
    assert "down_proj=FP8Weight(rowwise)" in repr(model.model.layers[0].mlp.experts)
    assert "FP8" not in repr(model.lm_head)


def test_copies_have_their_own_methods_and_del_frees_a_model():
    model = fp8_fx.quantize_(tiny.llama())
    copies, size = (
        [copy.deepcopy(model), pickle.loads(pickle.dumps(model))],
        model.get_memory_footprint(),
    )
    weight = weakref.ref(model.model.layers[0].mlp.up_proj)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert [each.get_memory_footprint() for each in copies] == [size, size]


def test_a_model_needs_no_variable_to_be_saved(source, tmp_path):
    fp8_fx.from_pretrained(source).save_pretrained(tmp_path / "out")
    model = fp8_fx.from_pretrained(tmp_path / "out")
    assert len(settings(model)) == 14 and bits(model) == bits(fp8_fx.from_pretrained(source))
    size = pickle.loads(pickle.dumps(model)).get_memory_footprint()
    assert size == model.get_memory_footprint() < tiny.qwen2().get_memory_footprint()


def test_a_subclass_can_call_the_method_that_it_overrides():
    class Doubled(transformers.LlamaForCausalLM):
        def get_compiled_call(self, compile_config):
            return super().get_compiled_call(compile_config), compile_config.backend

    config = fp8_fx.quantize_(tiny.llama()).config
    assert fp8_fx.quantize_(Doubled(config)).get_compiled_call(None)[1] == "fp8_fx"


def test_experts_that_are_saved_one_by_one_are_not_skipped_in_silence(tmp_path):
    recipe = {"*": None, "*.experts": "rowwise"}
    saved, model = (fp8_fx.quantize_(tiny.mixtral(), recipe) for _ in range(2))
    fp8_fx.save(saved, tmp_path)
    assert bits(model) != bits(saved)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert bits(model) == bits(saved)


@pytest.mark.quick_cases(r"llama4")
@pytest.mark.parametrize("build", [tiny.llama4, tiny.dbrx, tiny.jetmoe])
@torch.no_grad()
def test_experts_of_their_own_kind_are_converted(build):
    original, x = build(), tiny.tokens()
    model = fp8_fx.quantize_(copy.deepcopy(original), {"*": "weight_only"})
    left = [x for x, y in model.named_parameters() if y.ndim > 1 and x not in settings(model)]
    assert all(re.search("embed|wte|lm_head|router", name) for name in left), left
    exact = logits(original, x)
    for name, weight in model.named_parameters():
        if isinstance(weight, FP8Weight):
            original.get_parameter(name).copy_(weight.dequantize())
    expected = logits(original, x)
    assert (expected - exact).abs().max() > 1e-3
    for run in (model, compiled(model)):
        torch.testing.assert_close(run(x).logits, expected)


@torch.no_grad()
def test_a_loaded_model_matches_the_fp8_reference(source):
    original, x = AutoModelForCausalLM.from_pretrained(source), tiny.tokens()
    expected = simulate(original, x, spared=tiny.heads(original)).logits
    assert_matches(compiled(with_config(source))(x).logits, expected)


@pytest.mark.parametrize("scheme", ["rowwise", "blockwise_weight_only"])
@pytest.mark.parametrize("how", ["load", "quantize_"])
def test_a_model_that_compressed_tensors_has_decompressed(how, scheme, tmp_path):
    fp8_fx.save(saved := fp8_fx.quantize_(tiny.llama(), scheme), tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    model.hf_quantizer.compressor.decompress_model(model)
    if how == "load":
        fp8_fx.load(model, tmp_path)
    else:
        values = {name: model.get_parameter(name) for name in settings(saved)}
        fp8_fx.dequantize_(saved).load_state_dict(values, strict=False)
        for each in (model, saved):
            fp8_fx.quantize_(each, "int8")
    assert bits(model) == bits(saved) and torch.equal(logits(model), logits(saved))
