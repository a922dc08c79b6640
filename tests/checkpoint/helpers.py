import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from fp8_fx.weights.tensor import FP8Weight

SAMPLES = Path(__file__).parent / "samples"
E4M3 = torch.float8_e4m3fn
K_PROJ = "model.layers.0.self_attn.k_proj"
PER_TENSOR = {"quant_method": "modelopt", "quant_algo": "FP8"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def write(folder, tensors, quantization=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: each.detach().clone().contiguous() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    config |= {"quantization_config": quantization} if quantization else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edited(sample, folder, edit):
    """A copy of a sample, after `edit(tensors, config)`."""
    tensors = load_file(SAMPLES / sample / "model.safetensors")
    config = json.loads((SAMPLES / sample / "config.json").read_text())
    edit(tensors, config)
    return write(folder, tensors, **config)


def copied(sample, folder):
    return shutil.copytree(SAMPLES / sample, folder)


def codes(*shape):
    return (torch.randn(shape) * 100).clamp(-448, 448).to(E4M3)


def spread(block_scales, shape, height=128, width=128):
    """The scale of each element."""
    rows, columns = torch.arange(shape[0]) // height, torch.arange(shape[1]) // width
    return block_scales.float()[rows][:, columns]


def settings(model):
    named = model.named_parameters()
    return {name: each.setting for name, each in named if isinstance(each, FP8Weight)}


def schemes_in(model):
    return {setting.scheme for setting in settings(model).values()}


def bits(model):
    """All that a model holds, in a form that compares exactly."""

    def raw(tensor):
        data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return tensor.dtype, tensor.shape, hash(data)

    return {
        name: (each.setting, each.dtype, each.shape, each.quantized.map(raw))
        if isinstance(each, FP8Weight)
        else raw(each)
        for name, each in model.state_dict().items()
    }


@torch.no_grad()
def logits(model, tokens=None):
    return model(torch.arange(1, 13).view(2, 6) if tokens is None else tokens).logits


def lift_bar(folder):
    """Remove the marks that make other readers refuse a checkpoint."""
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"].pop("transform_config", None)
    config["quantization_config"]["config_groups"].pop("bar", None)
    config["quantization_config"]["quantization_status"] = "compressed"
    (folder / "config.json").write_text(json.dumps(config))
