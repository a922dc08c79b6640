"""diffusers' models and pipelines, and their ways to offload."""

import copy
import json
import shutil
import warnings

import accelerate
import diffusers
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects

import fp8_fx
from fp8_fx.formats.format import Quantized
from tests.checkpoint.helpers import bits, schemes_in, settings
from tests.helpers import DEVICE, assert_matches, simulate
from tests.models import tiny


def pipeline():
    vae = diffusers.AutoencoderKL(
        block_out_channels=(32,), latent_channels=1, shift_factor=0.0, layers_per_block=1
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    made = diffusers.FluxPipeline(scheduler, vae.eval(), None, None, None, None, tiny.flux())
    made.set_progress_bar_config(disable=True)
    return made


def picture(made):
    random = torch.Generator().manual_seed(0)
    return made(
        prompt_embeds=torch.randn(1, 3, 32, generator=random).to(DEVICE),
        pooled_prompt_embeds=torch.randn(1, 32, generator=random).to(DEVICE),
        height=4, width=4, num_inference_steps=2, generator=random, output_type="pt",
    ).images.cpu()  # fmt: skip


def test_a_model_round_trips_with_its_config(tmp_path):
    model, inputs = tiny.flux(), tiny.flux_inputs()
    expected = simulate(model, spared=tiny.flux_ends(model), **inputs).sample
    model.save_pretrained(tmp_path / "source" / "transformer", max_shard_size="300KB")
    loaded = fp8_fx.from_pretrained(tmp_path / "source", subfolder="transformer")
    assert bits(loaded) == bits(fp8_fx.quantize_(model))
    fp8_fx.save(loaded, tmp_path / "saved")
    again = fp8_fx.from_pretrained(tmp_path / "saved")
    assert type(again) is type(model) and bits(again) == bits(model)
    assert list(again.config.axes_dims_rope) == [4, 4, 8]
    with torch.no_grad():
        assert_matches(again(**inputs).sample, expected)
    with pytest.raises((OSError, ValueError)):  # It must not read codes as values.
        type(model).from_pretrained(tmp_path / "saved")


def test_a_save_into_a_diffusers_folder_leaves_it_readable(tmp_path):
    model = tiny.flux()
    model.save_pretrained(tmp_path)
    before = bits(model)
    with pytest.warns(UserWarning, match="diffusers goes on loading"):
        fp8_fx.save(fp8_fx.quantize_(model), tmp_path)
    assert bits(type(model).from_pretrained(tmp_path)) == before
    assert bits(fp8_fx.from_pretrained(tmp_path)) == bits(model)
    with pytest.raises(ValueError, match="Save to a new folder"):
        fp8_fx.save(fp8_fx.quantize_(tiny.llama()), tmp_path)


def test_a_pipeline_has_its_denoiser_converted_and_saved(tmp_path):
    made = pipeline()
    expected = fp8_fx.quantize_(copy.deepcopy(made.transformer), {"*": "int8"})
    assert fp8_fx.quantize_(made, {"*": "int8"}) is made
    assert bits(made.transformer) == bits(expected) and not settings(made.vae)
    assert fp8_fx.report(made).layers["transformer_blocks.0.attn.to_q"].scheme == "int8"
    made.save_pretrained(tmp_path)
    denoiser = fp8_fx.from_pretrained(tmp_path, subfolder="transformer")
    absent = dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    again = diffusers.FluxPipeline.from_pretrained(tmp_path, transformer=denoiser, **absent)
    assert torch.equal(picture(again.to(DEVICE)), picture(made.to(DEVICE)))
    assert torch.equal(picture(fp8_fx.from_pretrained(tmp_path, device=DEVICE)), picture(made))
    with pytest.raises(TypeError, match="neither a module nor a pipeline"):
        fp8_fx.quantize_("a name")


def group(made, **options):
    made.vae.to(DEVICE)
    made.transformer.enable_group_offload(DEVICE, **options)


def sequential(made):
    if DEVICE.type == "cuda":
        made.enable_sequential_cpu_offload()
    else:  # That method asks for "cpu:0", on which accelerate fails for any model.
        for each in (made.transformer, made.vae):
            accelerate.cpu_offload(each, DEVICE)


OFFLOADS = {
    "model": lambda made: made.enable_model_cpu_offload(device=DEVICE),
    "sequential": sequential,
    "blocks": lambda made: group(made, offload_type="block_level", num_blocks_per_group=1),
    "leaves": lambda made: group(made, offload_type="leaf_level"),
    "streams": lambda made: group(made, offload_type="leaf_level", use_stream=True),
}


@pytest.mark.parametrize("scheme", ["rowwise", "nvfp4"])
@pytest.mark.parametrize(
    "kind", [*list(OFFLOADS)[:-1], pytest.param("streams", marks=pytest.mark.gpu)]
)
def test_offloading_changes_no_number_and_dequantizes_no_weight(kind, scheme, monkeypatch):
    made = fp8_fx.quantize_(pipeline(), {"*_blocks": scheme})
    expected, converted = picture(copy.deepcopy(made).to(DEVICE)), settings(made.transformer)
    monkeypatch.delattr(Quantized, "dequantize")
    OFFLOADS[kind](made)
    for _ in range(2):
        assert torch.equal(picture(made), expected)
    assert settings(made.transformer) == converted
    assert schemes_in(made.transformer) == {scheme}


def test_a_move_keeps_a_weight_as_codes_and_scales():
    weight = fp8_fx.quantize_(torch.nn.Linear(64, 32)).weight
    for device in (DEVICE, "meta"):
        moved = weight.to(device).quantized
        assert moved.codes.device == torch.device(device) and moved.nbytes == 64 * 32 + 4 * 32


@pytest.mark.parametrize(
    "offload",
    [
        lambda model, folder: accelerate.disk_offload(model, folder, execution_device=DEVICE),
        lambda model, folder: model.enable_group_offload(
            DEVICE, offload_type="leaf_level", offload_to_disk_path=str(folder)
        ),
    ],
)
def test_offloading_to_disk_is_refused_with_a_remedy(offload, tmp_path):
    model = fp8_fx.quantize_(tiny.flux())
    # Newer versions of diffusers refuse by themselves.
    remedies = "to the CPU, not to disk|Use memory offloading instead"
    with pytest.raises((RuntimeError, ValueError), match=remedies):
        offload(model, tmp_path)


@pytest.mark.parametrize("scheme", ["rowwise", "blockwise", "nvfp4_weight_only"])
@torch.no_grad()
def test_fused_projections_keep_their_codes(scheme):
    model, inputs = fp8_fx.quantize_(tiny.flux(), {"*_blocks": scheme}), tiny.flux_inputs()
    expected = model(**inputs).sample
    model.fuse_qkv_projections()
    attention = model.transformer_blocks[0].attn
    parts = [each.weight.dequantize() for each in (attention.to_q, attention.to_k, attention.to_v)]
    assert attention.to_qkv.weight.setting.scheme == scheme
    assert torch.equal(attention.to_qkv.weight.dequantize(), torch.cat(parts))
    assert_matches(model(**inputs).sample, expected)


def test_fusing_layers_of_different_schemes_warns():
    model = fp8_fx.quantize_(tiny.flux(), {"*.to_q": "int8"})
    with pytest.warns(UserWarning, match="'to_qkv' unquantized"):
        model.fuse_qkv_projections()


def test_a_class_that_diffusers_lacks(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "FluxPipeline"}))
    with pytest.raises(ValueError, match="no model 'FluxPipeline'"):
        fp8_fx.from_pretrained(tmp_path, dummy=True)


def test_layerwise_casting_leaves_converted_weights_as_they_are():
    original, inputs = tiny.flux(), tiny.flux_inputs()
    model = fp8_fx.quantize_(copy.deepcopy(original))
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    for name, parameter in model.named_parameters():
        if name not in settings(model):  # Biases are cast.
            original.get_parameter(name).data = parameter.float()
    expected = simulate(original, spared=tiny.flux_ends(original), **inputs).sample
    for _ in range(2):
        assert_matches(model(**inputs).sample.detach(), expected)


def test_the_config_in_a_models_own_loader(tmp_path):
    (model := tiny.flux()).save_pretrained(tmp_path)
    config = fp8_fx.FP8FxConfig({"*": "int8", "proj_out": "rowwise"})
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config)
    assert bits(loaded) == bits(fp8_fx.quantize_(model, config.recipe))
    loaded.save_pretrained(tmp_path / "out")
    assert bits(fp8_fx.from_pretrained(tmp_path / "out")) == bits(model)
    loaded.dequantize().save_pretrained(tmp_path / "plain")
    assert bits(type(model).from_pretrained(tmp_path / "plain")) == bits(fp8_fx.dequantize_(model))


@pytest.mark.parametrize("by_name", [False, True])
def test_the_config_in_a_pipelines_own_loader(by_name, tmp_path):
    (made := pipeline()).save_pretrained(tmp_path)
    options = {"quant_mapping": {"transformer": fp8_fx.FP8FxConfig("int8")}}
    if by_name:
        options = {
            "quant_backend": "fp8_fx", "quant_kwargs": {"recipe": "int8"},
            "components_to_quantize": "transformer",
        }  # fmt: skip
    config = diffusers.PipelineQuantizationConfig(**options)
    absent = dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    loaded = diffusers.FluxPipeline.from_pretrained(tmp_path, quantization_config=config, **absent)
    assert bits(loaded.transformer) == bits(fp8_fx.quantize_(made, "int8").transformer)
    assert bits(fp8_fx.from_pretrained(tmp_path, "int8").transformer) == bits(made.transformer)


@pytest.mark.parametrize("method", [None, "gptq"])
def test_calibration_sees_every_denoising_step(method, monkeypatch):
    monkeypatch.setattr("fp8_fx.accuracy.hessians._BYTES_IN_A_PASS", 200_000)
    made, steps = fp8_fx.configure(pipeline(), "nvfp4"), []
    denoiser = copy.deepcopy(made.transformer)
    call = {
        "prompt_embeds": torch.randn(2, 16, 32), "pooled_prompt_embeds": torch.randn(2, 32),
        "height": 8, "width": 8, "num_inference_steps": 3, "generator": torch.Generator(),
    }  # fmt: skip
    with made.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: steps.append(kwargs), with_kwargs=True
    ):
        made(**copy.deepcopy(call))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fp8_fx keeps plain rounding")
        fp8_fx.quantize_(made, calibration=[call], method=method)
        fp8_fx.quantize_(denoiser, calibration=steps, method=method)
    assert len(steps) == 3 and bits(made.transformer) == bits(denoiser)
    assert denoiser.transformer_blocks[0].attn.to_q.weight.input_scale is not None


def test_a_pipeline_on_the_hub_is_fetched_without_its_other_files(tmp_path, monkeypatch):
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    (made := pipeline()).save_pretrained(remote)
    for unwanted in ("whole.safetensors", "vae/diffusion_pytorch_model.bin"):
        (remote / unwanted).touch()

    def download(name, allow_patterns):
        files = [x.relative_to(remote).as_posix() for x in remote.rglob("*") if x.is_file()]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(remote / file, cache / file)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    loaded = fp8_fx.from_pretrained("team/pipeline", device=DEVICE)
    assert torch.equal(picture(loaded), picture(fp8_fx.quantize_(made).to(DEVICE)))
    assert not (cache / "whole.safetensors").exists() and not any(cache.rglob("*.bin"))
