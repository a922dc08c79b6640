"""The ways to run a bf16 module that the benchmark compares. All use Inductor's defaults."""

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import fp8_fx
from fp8_fx import ops
from fp8_fx.formats.schemes import Setting

PEERS = ("torchao", "scaled_mm")
OTHER_SCHEMES = ("weight_only", "tensorwise", "blockwise", "nvfp4")


class ScaledMMLinear(nn.Module):
    """What a user would write by hand: Inductor quantizes, and the library multiplies."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        codes, scale = ops.quantize(linear.weight.detach())
        self.codes, self.scale, self.bias = nn.Buffer(codes), nn.Buffer(scale.T), linear.bias
        self.one = nn.Buffer(scale.new_ones(()))

    def forward(self, x: Tensor) -> Tensor:
        codes, scale = ops.quantize(x.reshape(-1, x.shape[-1]))
        multiply = functools.partial(torch._scaled_mm, codes, self.codes.T, use_fast_accum=True)
        if len(codes) > 256 or x.shape[-1] <= 8192:
            y = multiply(scale, self.scale, self.bias, out_dtype=x.dtype)
        else:  # cuBLAS refuses row scales for few tokens and a long K, so Inductor applies them.
            y = multiply(self.one, self.one, out_dtype=torch.float32) * scale * self.scale
            y = (y if self.bias is None else y + self.bias).to(x.dtype)
        return y.view(*x.shape[:-1], -1)


def _scaled_mm(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, ScaledMMLinear(child))
        else:
            _scaled_mm(child)


def _torchao(module: nn.Module) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    # Left on, it would change Inductor's settings for every contender in the process.
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), set_inductor_config=False
    )
    quantize_(module, config)


def _ours(**options: Any) -> dict[str, Any]:
    return {"backend": "fp8_fx", "options": {"strict": True, **options}}


def _scheme(scheme: str) -> tuple[Callable[[nn.Module], Any], dict[str, Any]]:
    def convert(module: nn.Module) -> None:
        batches, weight = None, next(module.parameters())
        if Setting(scheme).has_tensor_scale:  # With a static scale, as checkpoints have one.
            batches = [torch.randn_like(weight[:16])]
        fp8_fx.quantize_(module, {"*": scheme}, batches)

    return convert, _ours(kernel="fused")


# How to convert the weights, and the arguments of torch.compile.
CONTENDERS: dict[str, tuple[Callable[[nn.Module], Any], dict[str, Any]]] = {
    "bf16": (lambda module: None, {}),
    "torchao": (_torchao, {}),
    "scaled_mm": (_scaled_mm, {}),
    "fused": (fp8_fx.quantize_, _ours(kernel="fused")),
    "auto": (fp8_fx.quantize_, _ours()),
    "split": (fp8_fx.quantize_, _ours(kernel="split")),
    **{scheme: _scheme(scheme) for scheme in OTHER_SCHEMES},
}


def available(device: torch.device) -> list[str]:
    missing = [] if importlib.util.find_spec("torchao") else ["torchao"]
    return [
        name for name in CONTENDERS if name not in (missing if device.type == "cuda" else PEERS)
    ]


def prepare(name: str, module: nn.Module) -> nn.Module:
    convert, arguments = CONTENDERS[name]
    if name != "bf16":
        module = copy.deepcopy(module)
        convert(module)
    return torch.compile(module, dynamic=False, fullgraph=True, **arguments)
