"""vLLM's config parser, model classes, loaders and forward pass, without its engine.

The released wheel's kernels need a GPU. So attention and every quantized product have a stand-in
here, which takes the tensors as vLLM has loaded, fused and rescaled them, and multiplies in fp32.
"""

import functools
import importlib
import pkgutil
import re
import tempfile
from unittest import mock

import torch
import torch.nn.functional as F
from vllm import _custom_ops as ops
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import attention, fused_moe
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization import compressed_tensors, mxfp4
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _values(codes, scales, global_scale=None):
    """A matrix of [outputs, inputs]. The scales' shape says what shares one."""
    if codes.dtype == torch.uint8:
        codes = _E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    elif codes.dtype == torch.int32:
        codes = codes.contiguous().view(torch.uint8).float() - 128
    if scales.dtype == torch.uint8:
        scales = 2.0 ** (scales.float() - 127)
    scales = scales.float().reshape(len(scales) if scales.ndim else 1, -1)
    for dimension in (0, 1):
        scales = scales.repeat_interleave(
            codes.shape[dimension] // scales.shape[dimension], dimension
        )
    return codes.float() * scales * (1 if global_scale is None else global_scale)


class _LinearKernel:
    """vLLM's schemes make one for each layer, and call it when they have done their part."""

    def __init__(self, *_, **__):
        self.config = mock.Mock()

    def process_weights_after_loading(self, layer):
        pass

    def input_quant_key(self):
        return None

    def apply_weights(self, layer, x, bias=None, **_):
        codes = layer.weight if hasattr(layer, "weight") else layer.weight_packed
        codes = codes if codes.is_contiguous() else codes.T
        weight = _values(codes, layer.weight_scale, getattr(layer, "weight_global_scale", None))
        return F.linear(x, weight, bias)


def _expert(layer, name, index):
    codes = getattr(layer, f"{name}_weight")[index]
    if getattr(layer, f"{name}_weight_scale", None) is None:
        return codes
    global_scales = getattr(layer, f"{name}_weight_scale_2", None)
    scales = getattr(layer, f"{name}_weight_scale")[index]
    return _values(codes, scales, None if global_scales is None else global_scales[index])


def _run_experts(runner, hidden_states, router_logits, *_, **__):
    layer, x = runner.routed_experts, hidden_states
    if runner.gate is not None:
        router_logits = F.linear(x, runner.gate.weight)
    weights, chosen = router_logits.softmax(-1).topk(layer.top_k)
    if layer.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    y = torch.zeros_like(x)
    for index in chosen.unique().tolist():
        gate, up = F.linear(x, _expert(layer, "w13", index)).chunk(2, -1)
        share = (weights * (chosen == index)).sum(-1, keepdim=True)
        y += share * F.linear(F.silu(gate) * up, _expert(layer, "w2", index))
    return y


def _select_backend(*_, weight_key=None, activation_key=None, is_fp8=False, **__):
    if is_fp8 and not TritonExperts._supports_quant_scheme(weight_key, activation_key):
        raise NotImplementedError(f"vLLM's Triton experts take no {weight_key}, {activation_key}.")
    backend = importlib.import_module(f"{fused_moe.__name__}.oracle.int_wna16").WNA16MoEBackend
    return backend.MARLIN, mock.MagicMock()


def _same_layout(*_, **tensors):
    """In place of the functions that rearrange experts for a kernel."""
    if "w13_scale_2" in tensors:
        names = ("w{}", "w{}_scale", "w{}_scale_2", "a{}_scale")
        return [tensors[name.format(number)] for number in (13, 2) for name in names]
    stacks = [tensors["w13"], tensors["w2"]]
    if "w2_scale" in tensors:
        stacks += [tensors["w13_scale"], tensors["w2_scale"]]
    return stacks + [None] * 4 if "w13_qzeros" in tensors else stacks


def _attend(layer, query, key, value, *_, **__):
    heads = [x.reshape(len(x), -1, layer.head_size).transpose(0, 1) for x in (query, key, value)]
    is_causal = layer.attn_type == "decoder"
    y = F.scaled_dot_product_attention(
        *heads, is_causal=is_causal, scale=layer.impl.scale, enable_gqa=True
    )
    return y.transpose(0, 1).flatten(1)


# By the names under which vLLM's quantization modules import what chooses or prepares a kernel.
_STAND_INS = {
    r"init_\w+_linear_kernel": _LinearKernel,
    r"choose_mp_linear_kernel": lambda *_: _LinearKernel,
    r"select_fp8_moe_backend": functools.partial(_select_backend, is_fp8=True),
    r"select_\w+_moe_backend": _select_backend,
    r"convert_to_\w+_moe_kernel_format": _same_layout,
    r"make_\w+_moe_(kernel|quant_config)|check_moe_marlin_supports_config": mock.MagicMock(),
}


@functools.cache
def _install_stand_ins():
    found = pkgutil.walk_packages(compressed_tensors.__path__, f"{compressed_tensors.__name__}.")
    names = [each.name for each in found if re.search(r"_(w[48N]a\d+)(_|$)|wna16", each.name)]
    modules = [importlib.import_module(name) for name in names if "flydsl" not in name]
    for module in (*modules, mxfp4, unquantized_fused_moe_method):
        for name in list(vars(module)):
            for pattern, stand_in in _STAND_INS.items():
                if re.fullmatch(pattern, name):
                    setattr(module, name, stand_in)
                    break
    for method in (mxfp4.Mxfp4MoEMethod, unquantized_fused_moe_method.UnquantizedFusedMoEMethod):
        method.process_weights_after_loading = lambda *_: None  # All that it does is for a kernel.
    TritonExperts._supports_current_device = staticmethod(lambda: True)
    MoERunner.forward = _run_experts
    attention.Attention.forward = _attend
    CpuPlatform.check_and_update_config = lambda *_: None  # It would set up a worker.
    CpuPlatform.supports_fp8 = lambda *_: True
    for activation in ("gelu_new", "gelu_quick"):  # Their layers look them up, and never call them.
        torch.library.define(f"_C::{activation}", "(Tensor(a!) out, Tensor x) -> ()")
    ops.scaled_fp8_quant = lambda x, scale, **_: ((x / scale).to(torch.float8_e4m3fn), scale)
    registry._run_in_subprocess = lambda function: function()


def load(folder):
    _install_stand_ins()
    arguments = EngineArgs(
        model=str(folder),
        dtype="float32",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
        use_tqdm_on_load=False,
        compilation_config={"custom_ops": ["none"]},
    )
    config = arguments.create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            store = f"file://{tempfile.mkdtemp()}/store"
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.destroy_model_parallel()  # A mixture has more groups than a dense model.
        distributed.ensure_model_parallel_initialized(1, 1)
        return config, get_model(vllm_config=config)


@torch.no_grad()
def run(config, model, tokens):
    """The logits for one sequence, or an encoder's hidden states."""
    with set_current_vllm_config(config), set_forward_context(None, config):
        hidden = model(tokens, torch.arange(len(tokens)), None)
        return model.compute_logits(hidden) if hasattr(model, "compute_logits") else hidden


def input_scales(model):
    """The static ones that vLLM's dense layers would use."""
    found = []
    for layer in model.modules():
        for name in ("input_scale", "input_global_scale"):
            if getattr(layer, name, None) is not None:
                found.append(float(getattr(layer, name)))
    return found
