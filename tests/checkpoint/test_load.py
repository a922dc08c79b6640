"""`load` on plain modules, with checkpoints that are written out here."""

import copy
import re

import pytest
import torch
from torch import nn

import fp8_fx
from fp8_fx.checkpoint.load import loading
from fp8_fx.formats.schemes import Setting
from tests.checkpoint.helpers import BLOCKS, E4M3, PER_TENSOR, bits, codes, spread, write
from tests.helpers import Layer, assert_matches, compiled, dynamo_graphs, fp8_calls, mlp

ONE = torch.ones(())
FP8 = {"num_bits": 8, "type": "float"}


def holder(**parts):
    return Layer(lambda self, x: next(self.children())(x), **parts)


def compressed_tensors(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **more}


def assert_holds(model, values):
    """The only layer has these values, and they go through the FP8 op."""
    (layer,) = model.children()
    assert torch.equal(layer.weight.dequantize(), values)
    fast, x = compiled(model), torch.eye(values.shape[1])
    torch.testing.assert_close(fast(x), values.T, rtol=1e-6, atol=0)
    assert fp8_calls(fast)


@pytest.mark.parametrize("scales", [[0.5, 2.0, 3.0], [0.5]])
@pytest.mark.parametrize("keys", [4, 1])
def test_fused_qkv_has_three_scales_or_one(scales, keys, tmp_path):
    heights = torch.tensor([32, 8 * keys, 8 * keys])
    model = holder(qkv_proj=nn.Linear(32, int(heights.sum()), bias=False))
    if keys == 1:
        model.num_attention_heads, model.num_key_value_heads = 4, 1
    weight, scale = codes(int(heights.sum()), 32), torch.tensor(scales)
    tensors = {"weight": weight, "weight_scale": scale, "input_scale": ONE}
    fp8_fx.load(
        model, write(tmp_path, {f"qkv_proj.{k}": v for k, v in tensors.items()}, PER_TENSOR)
    )
    assert_holds(model, weight.float() * scale.expand(3).repeat_interleave(heights)[:, None])


def test_three_scales_for_slices_of_unknown_height_are_refused(tmp_path):
    tensors = {"qkv.weight": codes(48, 32), "qkv.weight_scale": torch.ones(3)}
    with pytest.raises(ValueError, match=r"qkv\.weight_scale"):
        fp8_fx.load(holder(qkv=nn.Linear(32, 48, False)), write(tmp_path, tensors, PER_TENSOR))


def test_separate_q_k_and_v_are_joined_with_their_own_scales(tmp_path):
    tensors, values = {}, []
    for name, height, scale in (("q", 32, 0.5), ("k", 8, 2.0), ("v", 8, 3.0)):
        tensors[f"{name}_proj.weight"] = codes(height, 32)
        tensors[f"{name}_proj.weight_scale_inv"] = torch.full((1, 1), scale)
        values.append(tensors[f"{name}_proj.weight"].float() * scale)
    model = holder(qkv_proj=nn.Linear(32, 48, bias=False))
    assert_holds(fp8_fx.load(model, write(tmp_path, tensors, BLOCKS)), torch.cat(values))


@pytest.mark.parametrize(
    "shape, block, dtype, rows",
    [
        ((192, 128), [128, 128], torch.float32, 2),
        ((192, 200), [128, 128], torch.bfloat16, 2),
        ((192, 200), [128, 128], torch.float8_e8m0fnu, 2),
        ((192, 200), [128, 128], torch.uint8, 2),
        ((192, 200), [64, 128], torch.float32, 192),
        ((300, 300), [256, 256], torch.float32, 3),
    ],
)
def test_blocks_have_the_configs_size(shape, block, dtype, rows, tmp_path):
    counts = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    exponents, weight = -torch.arange(counts[0] * counts[1]).view(counts), codes(*shape)
    block_scales = (exponents + 127 if dtype == torch.uint8 else 2.0**exponents).to(dtype)
    tensors = {"a.weight": weight, "a.weight_scale_inv": block_scales}
    model = holder(a=nn.Linear(*shape[::-1], bias=False))
    fp8_fx.load(model, write(tmp_path, tensors, BLOCKS | {"weight_block_size": block}))
    assert_holds(model, weight.float() * spread(2.0**exponents, shape, *block))
    assert len(model.a.weight.block_scales) == rows


@pytest.mark.parametrize(
    "config, scale, setting",
    [
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 9}, (16, 1), Setting(scale_ub=9.0)),
        ({"quant_method": "fp8"}, (), Setting("tensorwise")),
        (BLOCKS | {"scale_fmt": "ue8m0"}, (1, 1), Setting("blockwise", ue8m0=True)),
        (compressed_tensors(FP8), (1,), Setting("weight_only")),
        (compressed_tensors(FP8, FP8 | {"dynamic": True}), (1,), Setting("tensorwise")),
    ],
)
def test_other_configs(config, scale, setting, tmp_path):
    tensors = {"a.weight": codes(16, 32), "a.weight_scale": torch.rand(scale)}
    model = fp8_fx.load(holder(a=nn.Linear(32, 16, False)), write(tmp_path, tensors, config))
    assert model.a.weight.setting == setting
    assert_holds(model, tensors["a.weight"].float() * tensors["a.weight_scale"])


def two_layers():
    layer = {"weight_scale": ONE, "input_scale": ONE, "bias": torch.randn(16)}
    tensors = {f"{index}.{name}": each for index in "01" for name, each in layer.items()}
    return tensors | {"0.weight": codes(16, 32), "1.weight": codes(16, 16)}


def assert_refused(folder, named, error=ValueError):
    for model in (mlp(32, 16, 16), fp8_fx.quantize_(mlp(32, 16, 16))):
        before = bits(model)
        with pytest.raises(error, match=re.escape(named)):
            fp8_fx.load(model, folder)
        assert bits(model) == before


@pytest.mark.parametrize(
    "name, value",
    [
        ("1.weight_scale", None),
        ("1.weight_scale", ONE * torch.nan),
        ("1.weight_scale", ONE * torch.inf),
        ("1.weight_scale", -ONE),
        ("1.weight_scale", torch.ones(2)),
        ("1.weight_scale", torch.ones((), dtype=torch.int32)),
        ("1.input_scale", None),
        ("1.input_scale", ONE * 0),
        ("1.weight", None),
        ("1.weight", torch.ones(16, 32).to(E4M3)),
        ("1.weight", torch.ones(16, 16).to(torch.float8_e5m2)),
        ("1.weight", torch.ones(16, 16, dtype=torch.int8)),
        ("1.weight", torch.ones(16, 16, dtype=torch.int32)),
        ("1.weight", torch.ones(16, 16)),  # Upcast codes, beside their scale.
        ("1.bias", None),
        ("1.bias", torch.ones(1)),
        ("1.pre_quant_scale", torch.ones(16)),
        ("1.weight_zero_point", ONE),
    ],
)
def test_a_bad_tensor_is_named_and_changes_nothing(name, value, tmp_path):
    tensors = {
        key: each for key, each in (two_layers() | {name: value}).items() if each is not None
    }
    assert_refused(write(tmp_path, tensors, PER_TENSOR), repr(name))


@pytest.mark.parametrize(
    "config, named",
    [
        (None, "'0.weight'"),
        ({"quant_method": "gptq"}, "'quant_method': 'gptq'"),
        (PER_TENSOR | {"quant_algo": "W4A8_AWQ"}, "'quant_algo': 'W4A8_AWQ'"),
        (PER_TENSOR | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "'0.weight_scale'"),
        (BLOCKS | {"weight_block_size": [1, 64]}, "'weight_block_size'"),
        (BLOCKS | {"fmt": "e5m2"}, "'fmt'"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": -1}, "'activation_scale_ub'"),
        (compressed_tensors(FP8 | {"type": "posit"}), "'type'"),
        (compressed_tensors(FP8 | {"symmetric": False}), "'symmetric'"),
        (
            compressed_tensors(
                FP8, transform_config={"config_groups": {"a": {"apply": [{"location": "output"}]}}}
            ),
            "'transform_config'",
        ),
        (compressed_tensors(FP8, fp8_fx={"format_version": 3}), "Upgrade fp8_fx"),
    ],
)
def test_a_bad_config_is_named_and_changes_nothing(config, named, tmp_path):
    assert_refused(write(tmp_path, two_layers(), config), named)


@pytest.mark.parametrize(
    "name, keep", [("model.safetensors", -1), ("model.safetensors", 20), ("config.json", -1)]
)
def test_a_truncated_file_is_named_and_changes_nothing(name, keep, tmp_path):
    file = write(tmp_path, two_layers(), PER_TENSOR) / name
    file.write_bytes(file.read_bytes()[:keep])
    assert_refused(tmp_path, name)


def test_pickles_are_not_read(tmp_path):
    torch.save(mlp(32, 16, 16).state_dict(), tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "no safetensors file", FileNotFoundError)
    assert_refused(tmp_path / "pytorch_model.bin", "no safetensors file")


def test_a_model_on_meta_follows_its_configured_recipe(tmp_path):
    def build():
        layers = [nn.Linear(32, 24), nn.BatchNorm1d(24), nn.Linear(24, 16), nn.Linear(16, 8)]
        return fp8_fx.configure(nn.Sequential(*layers), {"*": "nvfp4", "3": None})

    source = build()
    source(torch.randn(4, 32))
    with torch.device("meta"):
        model = build()
    with pytest.warns(UserWarning, match="multiple of 16 inputs"):
        fp8_fx.load(model, write(tmp_path, source.state_dict()) / "model.safetensors")
        fp8_fx.quantize_(source)
    assert bits(model) == bits(source)


def test_a_buffer_that_nothing_would_fill_is_refused(tmp_path):
    model = mlp(32, 16)
    model.register_buffer("table", torch.empty(4, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="'table' is on the meta device"):
        fp8_fx.load(model, write(tmp_path, model.state_dict()))


@pytest.mark.parametrize("recipe", [{"*": "blockwise"}, {"*": None}])
def test_a_compiled_model_follows_a_reload_in_place(recipe, tmp_path):
    model, other = fp8_fx.quantize_(mlp(32, 16), recipe), mlp(32, 16)
    fast, x = compiled(model, recipe={"*": "blockwise"}), torch.randn(3, 32)
    fast(x)
    weight, graphs = model[0].weight, dynamo_graphs()
    with torch.inference_mode():
        fp8_fx.load(fast, write(tmp_path, other.state_dict()))
    assert_matches(fast(x), fp8_fx.quantize_(other, {"*": "blockwise"})(x))
    assert model[0].weight is weight and dynamo_graphs() == graphs and fp8_calls(fast)


def test_a_save_during_a_load_does_not_mix_two_checkpoints(tmp_path, monkeypatch):
    def save_then_run(*arguments):
        fp8_fx.save(fp8_fx.quantize_(mlp(32, 16)), tmp_path)
        run(*arguments)

    first, run = fp8_fx.quantize_(mlp(32, 16)), loading.run
    fp8_fx.save(first, tmp_path)
    monkeypatch.setattr(loading, "run", save_then_run)
    assert bits(fp8_fx.load(mlp(32, 16), tmp_path)) == bits(first)


def test_post_load_weights_sees_the_loaded_weights_each_time(tmp_path):
    class Derived(nn.Linear):
        def post_load_weights(self):
            seen.append(self.weight.dequantize())

    seen, model = [], nn.Sequential(Derived(32, 16), nn.Linear(16, 16))
    tensors = two_layers()
    first = bits(fp8_fx.load(model, write(tmp_path, tensors, PER_TENSOR)))
    assert bits(fp8_fx.load(copy.deepcopy(model), tmp_path)) == first
    assert [torch.equal(each, tensors["0.weight"].float()) for each in seen] == [True, True]


def test_a_quantized_embedding_is_dequantized_with_a_warning(tmp_path):
    tensors = {"weight": codes(8, 32), "weight_scale": ONE / 4}
    with pytest.warns(UserWarning, match="dequantizes .*'weight'"):
        model = fp8_fx.load(nn.Embedding(8, 32), write(tmp_path, tensors, {"quant_method": "fp8"}))
    assert torch.equal(model.weight, tensors["weight"].float() / 4)
