"""Diffusion models as single files, in ComfyUI's three styles."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fp8_fx
from tests.checkpoint.helpers import E4M3, bits, codes, settings
from tests.helpers import assert_matches, fp8_linear, mlp, rotation
from tests.models import tiny

PREFIX = "model.diffusion_model."
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def swizzled(scales):
    """cuBLAS's layout, from the formula for one element's offset."""
    rows, blocks = scales.shape
    down, across = -(-rows // 128), -(-blocks // 4)
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    offset = (
        (row // 128 * across + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    )
    flat = torch.zeros(down * across * 512, dtype=torch.uint8)
    flat[offset] = scales.view(torch.uint8)
    return flat.view(down * 128, across * 4).view(scales.dtype)


def layer(format, outputs, inputs, **mark):
    """A layer's tensors, its mark, and the values that they stand for."""
    scale = torch.rand(()) / 100 + 0.001
    if format == "nvfp4":
        nibbles = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
        blocks = codes(outputs, inputs // 16).float().abs().to(E4M3)
        tensors = {"weight": nibbles[:, ::2] << 4 | nibbles[:, 1::2], "weight_scale_2": scale}
        tensors["weight_scale"] = swizzled(blocks)
        values = E2M1[nibbles.long()] * blocks.float().repeat_interleave(16, 1) * scale
    elif format == "mxfp8":
        blocks = torch.randint(110, 120, (outputs, inputs // 32), dtype=torch.uint8)
        tensors = {"weight": codes(outputs, inputs), "weight_scale": swizzled(blocks)}
        values = tensors["weight"].float() * (blocks - 127.0).exp2().repeat_interleave(32, 1)
    elif format == "int8_tensorwise":
        scale = torch.rand(outputs, 1) if mark else scale
        tensors = {"weight": torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)}
        tensors["weight_scale"], values = scale, tensors["weight"] * scale
        if mark.get("convrot"):
            values = (values.double().unflatten(1, (-1, 256)) @ rotation(256)).flatten(1).float()
    else:
        tensors = {"weight": codes(outputs, inputs), "weight_scale": scale}
        values = tensors["weight"].float() * scale
    return tensors, {"format": format, **mark}, values


def text(mark):
    return torch.tensor(list(json.dumps(mark).encode()), dtype=torch.uint8)


def file(folder, tensors, marks=None, prefix=PREFIX):
    metadata = marks and {"_quantization_metadata": json.dumps({"layers": marks})}
    tensors = {prefix + name: each.contiguous() for name, each in tensors.items()}
    save_file(tensors, folder / "shared.safetensors", metadata)
    return folder / "shared.safetensors"


def one_layer(folder, tensors, marks=None, model=None, **others):
    named = {f"0.{name}": each for name, each in tensors.items()}
    model = model or nn.Sequential(nn.Linear(256, 136, bias="bias" in tensors))
    return fp8_fx.load(model, file(folder, named | others, marks))[0]


@pytest.mark.parametrize("in_header", [False, True])
@pytest.mark.parametrize(
    ("format", "options", "scheme"),
    [
        ("float8_e4m3fn", {}, "rowwise"),
        ("float8_e4m3fn", {"full_precision_matrix_mult": True}, "weight_only"),
        ("mxfp8", {}, "mxfp8"),
        ("nvfp4", {}, "nvfp4"),
        ("nvfp4", {"full_precision_matrix_mult": True}, "nvfp4_weight_only"),
        ("int8_tensorwise", {}, "int8"),
        ("int8_tensorwise", {"convrot": True, "convrot_groupsize": 256}, "int8"),
    ],
)
def test_the_current_style(format, options, scheme, in_header, tmp_path):
    tensors, mark, values = layer(format, 136, 256, **options)
    tensors |= {"bias": torch.randn(136)} | ({} if in_header else {"comfy_quant": text(mark)})
    loaded = one_layer(tmp_path, tensors, {"0": mark} if in_header else None)
    assert loaded.weight.setting.scheme == scheme and torch.equal(loaded.bias, tensors["bias"])
    assert_matches(loaded.weight.dequantize(), values)


def test_codes_that_are_stored_as_bytes_and_a_static_input_scale(tmp_path):
    tensors, mark, values = layer("float8_e4m3fn", 136, 256)
    tensors |= {"weight": tensors["weight"].view(torch.uint8), "input_scale": torch.tensor(0.02)}
    weight = one_layer(tmp_path, tensors, {"0": mark}).weight
    assert weight.setting.scheme == "tensorwise" and weight.input_scale == 0.02
    assert torch.equal(weight.dequantize(), values)


@pytest.mark.parametrize(
    ("size", "input_scale", "scheme"),
    [(0, None, "rowwise"), (0, 1.0, "rowwise"), (0, 0.5, "tensorwise"), (2, 0.5, "weight_only")],
)
def test_scaled_fp8(size, input_scale, scheme, tmp_path):
    tensors = {"weight": codes(136, 256), "scale_weight": torch.tensor(2.0**-10)}
    tensors |= {"scale_input": torch.tensor(input_scale)} if input_scale else {}
    weight = one_layer(tmp_path, tensors, scaled_fp8=torch.zeros(size, dtype=E4M3)).weight
    assert weight.setting.scheme == scheme
    assert torch.equal(weight.dequantize(), tensors["weight"].float() / 1024)


def test_a_plain_cast(tmp_path):
    tensors = {"weight": codes(136, 256), "bias": codes(136)}
    loaded, x = one_layer(tmp_path, tensors), torch.randn(3, 256)
    assert loaded.weight.setting.scheme == "weight_only"
    assert_matches(loaded(x), x @ tensors["weight"].float().T + tensors["bias"].float())


def test_e5m2_is_read_as_values_with_a_warning(tmp_path):
    tensors = {
        "weight": torch.randn(136, 256).to(torch.float8_e5m2),
        "weight_scale": torch.tensor(0.5),
    }
    with pytest.warns(UserWarning, match="no scheme for e5m2"):
        loaded = one_layer(tmp_path, tensors, {"0": {"format": "float8_e5m2"}})
    x = torch.randn(3, 256)
    assert_matches(loaded(x), fp8_linear(x, tensors["weight"].float() / 2))


@pytest.mark.parametrize("extra", ["pre_quant_scale", "weight_scale_3", "scale_weight"])
@pytest.mark.parametrize("marked", [False, True])
def test_an_unknown_scale_is_an_error(extra, marked, tmp_path):
    tensors, mark, _ = layer("float8_e4m3fn", 136, 256)
    tensors = (tensors if marked else {"weight": tensors["weight"]}) | {extra: torch.ones(256)}
    with pytest.raises(ValueError, match=extra):
        one_layer(tmp_path, tensors, {"0": mark} if marked else None)


def test_an_unknown_format_and_a_missing_scale_are_errors(tmp_path):
    tensors, mark, _ = layer("nvfp4", 136, 256)
    with pytest.raises(ValueError, match="'format': 'svdquant'"):
        one_layer(tmp_path, tensors, {"0": {"format": "svdquant"}})
    del tensors["weight_scale_2"]
    with pytest.raises(ValueError, match=r"lacks .*weight_scale_2"):
        one_layer(tmp_path, tensors, {"0": mark})


def test_a_model_that_is_cast_to_e4m3_cannot_drop_a_scale(tmp_path):
    tensors = {"weight": codes(16, 32), "bias": codes(16), "scale_weight": torch.tensor(0.25)}
    with pytest.raises(ValueError, match="Build it in bfloat16"):
        one_layer(tmp_path, tensors, None, mlp(32, 16).to(E4M3), scaled_fp8=torch.zeros(0))


def original_flux():
    """A small Flux, and its tensors' shapes under the names of Black Forest Labs."""
    model, width = tiny.flux(), 64
    # diffusers splits the single block's fused layer at the real model's sizes.
    single = model.single_transformer_blocks[0]
    for name in ("to_q", "to_k", "to_v"):
        setattr(single.attn, name, nn.Linear(width, 3072))
    single.proj_mlp = nn.Linear(width, 4 * 3072)
    linears = {
        "img_in": (width, 4), "txt_in": (width, 32), "final_layer.linear": (4, width),
        "time_in.in_layer": (width, 256), "time_in.out_layer": (width, width),
        "vector_in.in_layer": (width, 32), "vector_in.out_layer": (width, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
        "single_blocks.0.modulation.lin": (3 * width, width),
        "single_blocks.0.linear1": (7 * 3072, width), "single_blocks.0.linear2": (width, 5 * width),
    }  # fmt: skip
    attentions = ["single_blocks.0"]
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        sizes = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1)}
        sizes |= {"mlp.0": (4, 1), "mlp.2": (1, 4)}
        linears |= {f"{stream}_{name}": (a * width, b * width) for name, (a, b) in sizes.items()}
        attentions.append(f"{stream}_attn")
    norms = [f"{each}.norm.{kind}_norm.scale" for each in attentions for kind in ("query", "key")]
    return model, linears, norms


@pytest.mark.parametrize("format", ["float8_e4m3fn", "nvfp4", "mxfp8"])
def test_a_flux_file_with_its_original_names(format, tmp_path):
    from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers

    model, linears, norms = original_flux()
    plain = {name: torch.randn(16) for name in norms}
    plain |= {f"{name}.bias": torch.randn(shape[0]) for name, shape in linears.items()}
    plain["img_in.weight"] = torch.randn(linears.pop("img_in"))
    tensors, marks = dict(plain), {}
    for name, shape in linears.items():
        stored, marks[name], plain[f"{name}.weight"] = layer(format, *shape)
        tensors |= {f"{name}.{leaf}": each for leaf, each in stored.items()}
    fp8_fx.load(model, file(tmp_path, tensors, marks))
    expected = convert_flux_transformer_checkpoint_to_diffusers(plain)
    assert len(settings(model)) == sum(isinstance(x, nn.Linear) for x in model.modules()) - 1
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter, expected[name]), name

    del tensors["txt_in.bias"]
    before = bits(model)
    with pytest.raises(ValueError, match=r"lacks 'txt_in\.bias'"):
        fp8_fx.load(model, file(tmp_path, tensors, marks))
    assert bits(model) == before


def test_a_file_that_also_holds_the_other_parts_of_a_pipeline(tmp_path):
    tensors = {f"{PREFIX}0.weight": codes(16, 32), "vae.decoder.weight": torch.ones(3)}
    model = nn.Sequential(nn.Linear(32, 16, bias=False))
    with pytest.warns(UserWarning, match="only the denoiser.*'vae'"):
        fp8_fx.load(model, file(tmp_path, tensors, prefix=""))
    assert torch.equal(model[0].weight.dequantize(), tensors[f"{PREFIX}0.weight"].float())
