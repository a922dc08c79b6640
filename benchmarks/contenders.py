"""The ways to run a bf16 module that the benchmark compares."""

import copy
import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import fp8_fx
from fp8_fx import ops
from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels.devices import gpu_of

PEERS = ("torchao", "merged", "scaled_mm")
OTHER_SCHEMES = tuple(name for name in SCHEMES if name != "rowwise")
_TUNED = {"coordinate_descent_tuning": True}
# What torchao's `recommended_inductor_config_setter` sets for the whole process.
_RECOMMENDED = _TUNED | {
    "coordinate_descent_check_all_directions": True,
    "force_fuse_int_mm_with_mul": True,
}
# The names of linears that read the same input, in the order in which models call them.
_SIBLINGS = [
    *(("q", "k", "v"), ("q_proj", "k_proj", "v_proj"), ("to_q", "to_k", "to_v")),
    *(("add_q_proj", "add_k_proj", "add_v_proj"), ("gate", "up"), ("gate_proj", "up_proj")),
]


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


class _Share(nn.Module):
    """Stands for one of several merged linears. The first computes the outputs of all."""

    def __init__(self, waiting: list[Tensor], whole: nn.Linear | None, sizes: list[int]) -> None:
        super().__init__()
        self.waiting, self.whole, self.sizes = waiting, whole, sizes

    def forward(self, x: Tensor) -> Tensor:
        if self.whole is not None:
            self.waiting.extend(self.whole(x).split(self.sizes, -1))
        return self.waiting.pop(0)


def merge_siblings(model: nn.Module) -> nn.Module:
    """Give q, k and v one weight, and so gate and up, as serving engines do."""
    # A list of the linears themselves would keep their weights alive.
    parents = [module for module in model.modules() if not isinstance(module, nn.Linear)]
    for module, names in itertools.product(parents, _SIBLINGS):
        layers = [getattr(module, name, None) for name in names]
        if all(isinstance(each, nn.Linear) for each in layers):
            sizes, waiting = [each.out_features for each in layers], []
            whole = nn.Linear(layers[0].in_features, sum(sizes), layers[0].bias is not None, "meta")
            for name, _ in list(whole.named_parameters()):
                setattr(
                    whole, name, nn.Parameter(torch.cat([getattr(x, name).data for x in layers]))
                )
            for name in names:
                setattr(module, name, _Share(waiting, whole if name == names[0] else None, sizes))
            torch.cuda.empty_cache()  # The freed weights are too small to hold the next merged one.
    return model


def _torchao(module: nn.Module) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    # Left on, it would change Inductor's settings for every contender in the process.
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), set_inductor_config=False
    )
    # It gets the layers that we do: no head and no router.
    quantize_(
        module,
        config,
        lambda x, name: isinstance(x, nn.Linear) and not name.endswith(("lm_head", "mlp.gate")),
    )


def _ours(**options: Any) -> dict[str, Any]:
    return {"backend": "fp8_fx", "options": {"strict": True, **options}}


def _scheme(scheme: str) -> tuple[Callable[[nn.Module], Any], dict[str, Any]]:
    def convert(module: nn.Module) -> None:
        batches, weight = None, next(module.parameters())
        if Setting(scheme).has_tensor_scale:  # With a static scale, as checkpoints have one.
            batches = [torch.randn_like(weight[:16])]
        fp8_fx.quantize_(module, {"*": scheme}, batches)

    return convert, _ours(kernel="fused" if Setting(scheme).input_format else "auto")


# How to convert the weights, and the arguments of torch.compile.
CONTENDERS: dict[str, tuple[Callable[[nn.Module], Any], dict[str, Any]]] = {
    "bf16": (lambda module: None, {"options": _TUNED}),
    "torchao": (_torchao, {"options": _RECOMMENDED}),
    "merged": (lambda module: _torchao(merge_siblings(module)), {"options": _RECOMMENDED}),
    "scaled_mm": (_scaled_mm, {"options": _TUNED}),
    "fused": (fp8_fx.quantize_, _ours(kernel="fused")),
    "auto": (fp8_fx.quantize_, _ours()),
    "split": (fp8_fx.quantize_, _ours(kernel="split")),
    **{scheme: _scheme(scheme) for scheme in OTHER_SCHEMES},
}


def obstacle(name: str) -> str | None:
    """Why a contender cannot run on this machine."""
    if name in ("torchao", "merged") and importlib.util.find_spec("torchao") is None:
        return "torchao is not installed"
    if name in PEERS and not gpu_of(torch.device("cuda")).has_fp8:
        return "this card has no FP8 tensor cores"
    return None


def available(*names: str) -> list[str]:
    return [name for name in names if obstacle(name) is None]


def prepare(name: str, module: nn.Module) -> nn.Module:
    convert, arguments = CONTENDERS[name]
    if name != "bf16":
        module = copy.deepcopy(module)
        convert(module)
    return torch.compile(module, dynamic=False, fullgraph=True, **arguments)
