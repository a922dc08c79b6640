"""What `save` writes, as we and others read it."""

import dataclasses
import json
import sys

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import fp8_fx
from fp8_fx.formats.schemes import SCHEMES, Setting
from tests.checkpoint.helpers import (
    K_PROJ,
    SAMPLES,
    bits,
    copied,
    lift_bar,
    logits,
    schemes_in,
    write,
)
from tests.helpers import distance, mlp
from tests.models import tiny

SETTINGS = [
    *map(Setting, SCHEMES),
    Setting("rowwise", scale_ub=1200.0, fast_accum=False),
    Setting("blockwise", ue8m0=True),
    Setting("int8", rotate=False),
    Setting("blockwise_weight_only", ue8m0=True),
]


def every_setting():
    """Each dynamic, and then the two schemes that can be static."""
    entries = [*map(dataclasses.asdict, SETTINGS), "tensorwise", "nvfp4", None]
    model = mlp(*[160] * (len(entries) + 1))
    fp8_fx.quantize_(model, {str(index): each for index, each in enumerate(entries)})
    for layer in model[-3:-1]:
        layer.weight.set_input_scale(torch.rand(1))
    return model


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_every_setting_round_trips_bit_for_bit(name, tmp_path):
    model = every_setting()
    fp8_fx.save(model, tmp_path / name)
    assert bits(fp8_fx.load(mlp(*[160] * (len(model) + 1)), tmp_path / name)) == bits(model)


def test_global_scales_survive_being_stored_inverted(tmp_path):
    model = fp8_fx.quantize_(mlp(*[16] * 33), {"*": "nvfp4"})
    assert any(not torch.equal(1 / (1 / each.weight.scale), each.weight.scale) for each in model)
    fp8_fx.save(model, tmp_path)
    assert bits(fp8_fx.load(mlp(*[16] * 33), tmp_path)) == bits(model)


@pytest.mark.parametrize("scheme", ["tensorwise", "nvfp4"])
def test_rows_with_different_scales_round_trip(scheme, tmp_path):
    model = fp8_fx.quantize_(nn.Linear(32, 16), {"*": scheme})
    model.weight.scale[8:] *= 3
    fp8_fx.save(model, tmp_path)
    assert bits(fp8_fx.load(nn.Linear(32, 16), tmp_path)) == bits(model)


def test_attention_projections_and_shared_layers_round_trip(tmp_path):
    def build():
        shared = nn.Linear(32, 32)
        return nn.Sequential(shared, nn.TransformerEncoderLayer(32, 2, 16), shared)

    model = fp8_fx.quantize_(build())
    fp8_fx.save(torch.compile(model, backend="fp8_fx"), tmp_path)
    assert bits(fp8_fx.load(build(), tmp_path)) == bits(model)


def test_the_first_format_version_still_loads():
    model = fp8_fx.load(mlp(*[16] * 8), SAMPLES / "format_1.safetensors")
    assert [layer.weight.setting for layer in model] == [
        Setting("rowwise", 1200.0, False), Setting("tensorwise"), Setting("blockwise", ue8m0=True),
        Setting("nvfp4"), Setting("weight_only"), Setting("blockwise_weight_only"),
        Setting("nvfp4_weight_only"),
    ]  # fmt: skip
    original = torch.arange(256.0).view(16, 16).sin()
    for layer in model:
        room = 0.17 if "nvfp4" in layer.weight.setting.scheme else 0.04
        assert (layer.weight.dequantize() - original).abs().max() < room
        assert torch.equal(layer.bias, torch.arange(16.0))
    assert [float(model[index].weight.input_scale) for index in (1, 3)] == [0.375, 0.375]


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fp8_fx.checkpoint.save.compressed_tensors.FORMAT_VERSION", 3)
        fp8_fx.save(fp8_fx.quantize_(tiny.llama(), "int8_weight_only"), tmp_path)
    with pytest.raises(ValueError, match=r"'format_version' 3.*Upgrade"):
        fp8_fx.load(tiny.llama(), tmp_path)


def test_saving_over_a_checkpoint_replaces_it_and_keeps_other_files(tmp_path):
    folder = copied("ct_fp8_dynamic", tmp_path / "copy")
    (folder / "model.safetensors").rename(folder / "old.safetensors")
    index = {"weight_map": {"any": "old.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "tokenizer.json").write_text("kept")
    model = fp8_fx.from_pretrained(folder)
    model.generation_config.max_new_tokens = 7
    fp8_fx.save(model, folder)
    assert {file.name for file in folder.iterdir()} == {
        "config.json", "generation_config.json", "model.safetensors", "expected.safetensors",
        "tokenizer.json",
    }  # fmt: skip
    assert len({file.stat().st_mode for file in folder.glob("[cmt]*")}) == 1
    again = fp8_fx.from_pretrained(folder)
    assert bits(again) == bits(model) and again.generation_config.max_new_tokens == 7


def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    def fill_the_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise OSError("No space left on device")

    fp8_fx.save(fp8_fx.quantize_(mlp(16, 16)), tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        fp8_fx.save(every_setting(), tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_crash_before_the_config_is_replaced_still_loads_the_new_weights(tmp_path):
    fp8_fx.save(fp8_fx.quantize_(mlp(16, 16)), tmp_path)
    old = (tmp_path / "config.json").read_bytes()
    model = fp8_fx.quantize_(mlp(16, 16), {"*": "nvfp4"})
    fp8_fx.save(model, tmp_path)
    (tmp_path / "config.json").write_bytes(old)
    assert bits(fp8_fx.load(mlp(16, 16), tmp_path)) == bits(model)


def test_a_model_without_quantized_weights_is_saved_with_a_warning(tmp_path):
    model = fp8_fx.from_pretrained(SAMPLES / "modelopt_fp8", {"*": None})
    with pytest.warns(UserWarning, match="quantize_ first"):
        fp8_fx.save(model, tmp_path)
    assert bits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)) == bits(model)
    with pytest.raises(ValueError, match="meta device"):
        fp8_fx.save(model.to("meta"), tmp_path)


def calibrated(build, recipe=None):
    return fp8_fx.quantize_(build(), recipe, calibration=[tiny.tokens()])


def test_biases_from_calibration_turn_on_the_configs_switches(tmp_path):
    model = calibrated(tiny.llama, {"*.mlp": None})
    fp8_fx.save(model, tmp_path)
    again = fp8_fx.from_pretrained(tmp_path)
    assert (again.config.attention_bias, again.config.mlp_bias) == (True, False)
    assert bits(again) == bits(model) and not model.config.attention_bias


def test_biases_that_no_switch_covers_are_named_and_restored(tmp_path):
    model = calibrated(tiny.llama, {"*.q_proj": None})
    with pytest.warns(UserWarning, match=f"drop these biases.*'{K_PROJ}.bias'"):
        fp8_fx.save(model, tmp_path)
    again = fp8_fx.from_pretrained(tmp_path)
    assert bits(again) == bits(model) and again.config.mlp_bias


@pytest.mark.parametrize("restored", [False, True])
def test_loading_the_original_clears_a_bias_from_calibration(restored, tmp_path):
    model, x = nn.Linear(32, 16, bias=False), torch.randn(64, 32) + 1
    write(tmp_path, model.state_dict())
    fp8_fx.quantize_(model, calibration=[x])
    if restored:
        fp8_fx.save(model, tmp_path / "saved")
        model = fp8_fx.load(nn.Linear(32, 16, bias=False), tmp_path / "saved")
    assert model.bias.any()
    assert not fp8_fx.load(model, tmp_path).bias.any()


def read_by_transformers(folder):
    pytest.importorskip("compressed_tensors")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def test_transformers_reads_a_mixed_recipe(tmp_path):
    names = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    layers = [f"model.layers.{index}.*.{name}" for index in range(2) for name in names]
    recipe = {"*": None} | dict(zip(layers, SCHEMES, strict=False))
    recipe[layers[list(SCHEMES).index("int8")]] = {"scheme": "int8", "rotate": False}
    model = fp8_fx.from_pretrained(SAMPLES / "base_bf16", {"*": None}, dtype=torch.float32)
    fp8_fx.quantize_(model, recipe)
    for weight in model.parameters():
        if getattr(weight, "setting", Setting()).has_tensor_scale:
            weight.set_input_scale(torch.tensor(0.01))
    with pytest.warns(UserWarning, match="give these siblings one scheme"):
        fp8_fx.save(model, tmp_path)
    lift_bar(tmp_path)  # It is there for vLLM, which fuses them.
    theirs = read_by_transformers(tmp_path)
    theirs.hf_quantizer.compressor.decompress_model(theirs)
    nn.Module.float(theirs)  # It decompresses NVFP4 to bf16.
    assert schemes_in(model) == set(SCHEMES)
    for name, ours in model.named_modules():
        if isinstance(ours, nn.Linear):
            x, bias = torch.randn(1, 4, ours.in_features), 0 if ours.bias is None else ours.bias
            other, scheme = (
                theirs.get_submodule(name),
                getattr(ours.weight, "setting", Setting()).scheme,
            )
            room = 4e-3 if "nvfp4" in scheme else 1e-5
            if scheme in ("int8", "mxfp8", "mxfp4"):  # It takes their input scales by other rules.
                assert distance(other.weight, ours.weight + 0) < room, name
            else:
                assert distance(other(x) - bias, ours(x) - bias) < room, name


def test_dynamic_nvfp4_is_weight_only_to_other_readers(tmp_path):
    with pytest.warns(UserWarning, match="run these weight-only"):
        fp8_fx.save(fp8_fx.quantize_(tiny.llama(), {"*": "nvfp4"}), tmp_path)
    assert schemes_in(fp8_fx.from_pretrained(tmp_path)) == {"nvfp4"}


def test_transformers_reads_stacked_experts(tmp_path):
    model = fp8_fx.quantize_(tiny.mixtral(), {"*": "weight_only"})
    fp8_fx.save(model, tmp_path)
    theirs = read_by_transformers(tmp_path)
    for name, stack in theirs.named_parameters():
        if stack.ndim == 3 and torch.equal(stack, stack.bfloat16()):  # 5.17 rounds them so.
            values = model.get_parameter(name).dequantize()
            assert torch.equal(stack, values.bfloat16())
            stack.data = values
    assert distance(logits(theirs), logits(model)) < 1e-5


def test_a_model_of_ones_own_needs_no_transformers(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
        monkeypatch.setitem(sys.modules, name, None)
    model = fp8_fx.quantize_(mlp(16, 16))
    fp8_fx.save(model, tmp_path)
    assert bits(fp8_fx.load(mlp(16, 16), tmp_path)) == bits(model)
    with pytest.raises(ImportError, match="pip install"):
        fp8_fx.from_pretrained(tmp_path)


@pytest.mark.accuracy
@pytest.mark.pretrained
@pytest.mark.parametrize("scheme", ["weight_only", "rowwise"])
def test_transformers_agrees_on_smollm2(scheme, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "The quick brown fox jumps over the lazy dog, and then it runs into the forest."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = fp8_fx.from_pretrained(name, {"*": scheme}, dtype=torch.float32)
    fp8_fx.save(model, tmp_path)
    theirs = read_by_transformers(tmp_path)
    whole = distance(logits(theirs, tokens), logits(model, tokens))
    # One flipped rounding of an activation grows through the layers, so each is compared alone.
    errors = []
    for layer, ours in model.named_modules():
        if isinstance(ours, nn.Linear):
            twin = theirs.get_submodule(layer)
            ours.register_forward_hook(lambda _, x, y, f=twin: errors.append(distance(f(*x), y)))
    logits(model, tokens)
    errors = torch.tensor(errors)
    print(f"{scheme}: logits {whole:.2g}, layers {errors.median():.2g} to {errors.max():.2g}")
    assert len(errors) == 211 and errors.median() < 1e-5
    assert whole < 1e-4 if scheme == "weight_only" else errors.max() < 0.01
