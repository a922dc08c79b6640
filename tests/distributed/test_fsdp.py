"""A converted model under `fully_shard`, against the same model in one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import fp8_fx
from fp8_fx.compat.sharding import local
from fp8_fx.formats.schemes import SCHEMES
from tests.helpers import Layer, launch_count, mlp, python, schemes
from tests.models import tiny


def shard(model, parts, mesh, **options):
    for part in (*parts, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def bytes_of_codes(model):
    """By the storages, so that a view of the whole would not pass for a part."""
    weights = [local(weight) for weight in model.parameters() if hasattr(local(weight), "codes")]
    tensors = [tensor for weight in weights for tensor in weight.quantized.tensors.values()]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


@torch.no_grad()
def every_scheme_and_uneven_rows(mesh):
    x = torch.randn(3, 256)
    for scheme in SCHEMES:
        heads = nn.ModuleList(nn.Linear(256, rows) for rows in (512, 301, 255, 2, 1))
        whole = Layer(lambda m, x: torch.cat([head(x) for head in m.heads], 1), heads=heads)
        fp8_fx.quantize_(whole, scheme, [x] if scheme == "nvfp4" else None)
        model = shard(copied := copy.deepcopy(whole), copied.heads, mesh)
        assert bytes_of_codes(model) < 0.52 * bytes_of_codes(whole)
        for _ in range(2):
            before = launch_count()
            assert torch.equal(model(x), whole(x)), scheme
            assert launch_count() == before + 10, (scheme, launch_count() - before)
        assert {layer.scheme for layer in fp8_fx.report(model).layers.values()} == {scheme}
        assert bytes_of_codes(model) < 0.52 * bytes_of_codes(whole)


@torch.no_grad()
def experts_and_policies(mesh):
    whole, tokens = fp8_fx.quantize_(tiny.mixtral(), "nvfp4"), tiny.tokens()
    whole.model.layers[0].mlp.experts.down_proj.set_input_scale(torch.rand(4) / 100)
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)}
    model = shard(copied := copy.deepcopy(whole), copied.model.layers, mesh, **options)
    assert torch.equal(model(tokens).logits, whole(tokens).logits)
    whole, x = fp8_fx.quantize_(mlp(32, 33, 8)), torch.randn(3, 32)
    model = shard(copy.deepcopy(whole), [], mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert torch.equal(model(x), whole.bfloat16()(x.bfloat16()))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 45), nn.Linear(45, 32)
        self.requires_grad_(False)
        self.lora_A, self.lora_B = nn.Linear(32, 4, bias=False), nn.Linear(4, 45, bias=False)

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)

    def block(self, x):
        return x + self.down(F.gelu(self.up(x) + self.lora_B(self.lora_A(x))))


def lora_training(mesh, compiles):
    recipe = {"1": "int8_weight_only", "2.up": None}
    whole = fp8_fx.quantize_(nn.Sequential(Adapted(), Adapted(), Adapted()), recipe)
    model = shard(copied := copy.deepcopy(whole), copied, mesh)
    fast = torch.compile(model, backend="fp8_fx") if compiles else model
    batches = torch.randn(2, 2, 6, 32)  # by step and rank
    for each, inputs in ((fast, batches[:, mesh.get_local_rank()]), (whole, batches)):
        optimizer = torch.optim.SGD([p for p in each.parameters() if p.requires_grad], 0.1)
        for x in inputs:
            each(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        if ours.requires_grad:
            torch.testing.assert_close(ours.full_tensor(), theirs, rtol=1e-5, atol=1e-6)
    with torch.no_grad():
        torch.testing.assert_close(fast(batches[0, 0]), whole(batches[0, 0]))
    if compiles:
        found = schemes(fast)
        assert [found[f"{index}.up"] for index in range(3)] == ["rowwise", "int8_weight_only", None]


def what_cannot_be_sharded_is_named(mesh):
    with pytest.raises(ValueError, match=r"'transformer.h.0.attn.c_attn.weight'.*\[inputs, out"):
        fully_shard(fp8_fx.quantize_(tiny.gpt2(), "rowwise").transformer.h[0], mesh=mesh)
    with pytest.raises(ValueError, match=r"FP8Weight\(rowwise.*only along the first"):
        fully_shard(
            fp8_fx.quantize_(nn.Linear(32, 32, False)),
            mesh=mesh,
            shard_placement_fn=lambda _: Shard(1),
        )


@pytest.mark.parametrize(
    "check", [every_scheme_and_uneven_rows, experts_and_policies, what_cannot_be_sharded_is_named]
)
@pytest.mark.quick_cases("(?!every).*")
def test_on_two_ranks(ranks, check):
    ranks.run(check)


@pytest.mark.quick_cases("eager|rewritten")
@pytest.mark.parametrize("how", ["eager", "rewritten", "lowered"])
def test_lora_training(ranks, how):
    ranks.run(lora_training, how != "eager", lowers=how == "lowered")


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_example():
    printed = python("-m", "torch.distributed.run", "--nproc-per-node=2", "examples/lora_fsdp.py")
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] and "210 quantized" in printed
