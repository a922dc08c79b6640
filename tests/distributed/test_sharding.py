"""Tensor parallelism and FSDP on two ranks, against the single-process FP8 oracle."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import AutoModelForCausalLM

import fp8_fx
from fp8_fx import ops
from fp8_fx.formats.schemes import SCHEMES
from fp8_fx.kernels import reference
from fp8_fx.kernels.problem import Problem
from fp8_fx.tuning import select, tuner
from fp8_fx.tuning.probe import Size
from tests.helpers import Layer, assert_matches, compiled, fp8_calls, fp8_linear, mlp, schemes
from tests.models import tiny


def block_forward(m, x):
    h = x + m.down(F.silu(m.gate(x)) * m.up(x))
    return m.norm(h), h


def block(mesh, width=256):
    """The whole model, and a sharded copy."""
    sizes = {"gate": (32, width), "up": (32, width), "down": (width, 32)}
    whole = Layer(
        block_forward, norm=nn.RMSNorm(32), **{n: nn.Linear(*s) for n, s in sizes.items()}
    )
    whole.norm.weight.data.normal_()
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    return whole, parallelize_module(copy.deepcopy(whole), mesh, plan)


def by_columns(x, layer, scheme="rowwise"):
    biases = (None, None) if layer.bias is None else layer.bias.chunk(2)
    shards = zip(layer.weight.chunk(2), biases, strict=True)
    return torch.cat([fp8_linear(x, weight, bias, scheme) for weight, bias in shards], -1)


def by_rows(x, layer, scheme="rowwise"):
    shards = zip(x.chunk(2, -1), layer.weight.chunk(2, 1), strict=True)
    y = sum(fp8_linear(part, weight, None, scheme) for part, weight in shards)
    return y if layer.bias is None else y + layer.bias.detach()


@torch.no_grad()
def expected(whole, x, scheme="rowwise", columns=by_columns, rows=by_rows):
    hidden = F.silu(columns(x, whole.gate, scheme)) * columns(x, whole.up, scheme)
    h = x + rows(hidden, whole.down, scheme)
    return whole.norm(h), h


def collectives(function, *arguments):
    with torch.profiler.profile() as profile:
        function(*arguments)
    return [event.name for event in profile.events() if event.name.startswith("gloo:")]


def norms(fast):
    graphs = [each.after.graph for each in fp8_fx.report(fast).graphs]
    return sum(node.target is ops.add_rms_norm for graph in graphs for node in graph.nodes)


def assert_all_match(got, wanted):
    for each, exact in zip(got, wanted, strict=True):
        assert_matches(each.detach(), exact)


@torch.no_grad()
def every_scheme(mesh):
    for index, scheme in enumerate(SCHEMES):
        (whole, model), x = block(mesh), torch.randn(2, 3, 32)
        fp8_fx.configure(model, {"*": scheme})
        if index % 2:
            assert_all_match(fp8_fx.quantize_(model)(x), expected(whole, x, scheme))
        torch.compiler.reset()
        fast = compiled(model, strict=True, fullgraph=True)
        assert_all_match(fast(x), expected(whole, x, scheme))
        assert set(schemes(fast).values()) == {scheme}
        assert (len(fp8_calls(fast)), norms(fast)) == (2, 1)
        if scheme == "blockwise":  # Shards of whole blocks have the scales of the whole matrix.

            def unsharded(x, layer, scheme):
                return fp8_linear(x, layer.weight, layer.bias, scheme)

            assert_all_match(fast(x), expected(whole, x, scheme, unsharded, unsharded))


@torch.no_grad()
def one_collective_and_reloads(mesh):
    for convert in (False, True):
        (_, model), (whole, other) = block(mesh), block(mesh)
        fast = compiled(fp8_fx.quantize_(model) if convert else model, kernel="fused", dynamic=True)
        fast(torch.randn(5, 32))
        model.load_state_dict(other.state_dict())
        x = torch.randn(3, 32)
        assert_all_match(fast(x), expected(whole, x))
        assert collectives(fast, x) == ["gloo:all_reduce"]
        down = fp8_fx.report(fast).layers["down"]
        assert (down.shape, down.fused) == ((32, 128), ("bias", "residual", "rms_norm"))


@torch.no_grad()
def only_a_norm_of_the_sum_is_fused(mesh):
    def norm(m, v):
        return m.scale * (v * torch.rsqrt(v.pow(2).mean(-1, keepdim=True) + 1e-6))

    tails = {
        lambda m, h, r: norm(m, h.float()): 1,
        lambda m, h, r: F.rms_norm(h * 1e-4, (16,)): 0,
        lambda m, h, r: norm(m, r.type_as(h)): 0,
        lambda m, h, r: h.sin() + norm(m, h): 0,
    }
    whole, x, r = nn.Linear(32, 16), torch.randn(3, 32), torch.randn(3, 16)
    for tail, fused in tails.items():
        torch.compiler.reset()
        parts = {"fc": copy.deepcopy(whole), "scale": torch.randn(16)}
        model = Layer(lambda m, x, r, tail=tail: tail(m, r + m.fc(x), r), **parts)
        fast = compiled(parallelize_module(model, mesh, {"fc": RowwiseParallel()}))
        y = fast(x.chunk(2, 1)[mesh.get_local_rank()], r)
        assert_matches(y, tail(model, r + by_rows(x, whole), r))
        assert norms(fast) == fused


@torch.no_grad()
def a_sum_that_scales_its_own_norm(mesh):
    def tail(h):
        return F.rms_norm(h, (16,), None, 0.01) * h

    whole, x, r = nn.Linear(32, 16), torch.randn(32), torch.randn(16)
    model = Layer(lambda m, x, r: tail(r + m.fc(x)), fc=copy.deepcopy(whole))
    fast = compiled(parallelize_module(model, mesh, {"fc": RowwiseParallel()}))
    assert_matches(fast(x.chunk(2)[mesh.get_local_rank()], r), tail(r + by_rows(x, whole)))


def the_bias_is_added_once(mesh):
    layer = nn.Linear(32, 16)
    layer.weight.data.zero_()
    layer.bias.data.fill_(1)
    fast = compiled(parallelize_module(layer, mesh, RowwiseParallel()), strict=True)
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            assert torch.equal(fast(torch.randn(3, 16)), torch.ones(3, 16))
    assert len(fp8_calls(fast)) == 2


def gradients(mesh):
    whole = mlp(32, 64, 32)
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(whole), mesh, plan)
    x, fast = torch.randn(3, 32, requires_grad=True), compiled(model)
    y = fast(x)
    assert_matches(y.detach(), by_rows(by_columns(x, whole[0]), whole[1]))
    got = torch.autograd.grad(y.sum(), [x, *model.parameters()])
    wanted = torch.autograd.grad(whole(x).sum(), [x, *whole.parameters()])
    for each, exact in zip(got, wanted, strict=True):
        each = each if each is got[0] else each.full_tensor()
        # Only the second weight's gradient sees a quantized value.
        assert (each - exact).norm() < (0.1 if exact is wanted[3] else 1e-5) * exact.norm()


@torch.no_grad()
def sequence_parallel_and_uneven_shards(mesh):
    whole = nn.Sequential(nn.LayerNorm(32), *mlp(32, 64, 32))
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "2": RowwiseParallel(output_layouts=Shard(1)),
    }
    fast = compiled(parallelize_module(copy.deepcopy(whole), mesh, plan), strict=True)
    x, rank = torch.randn(2, 4, 32), mesh.get_local_rank()
    wanted = by_rows(by_columns(whole[0](x), whole[1]), whole[2])
    assert_matches(fast(x.chunk(2, 1)[rank]), wanted.chunk(2, 1)[rank])

    odd = nn.Linear(32, 15)
    style = ColwiseParallel(use_local_output=False)
    fast = compiled(parallelize_module(copy.deepcopy(odd), mesh, style), strict=True)
    assert_matches(fast(x).full_tensor(), fp8_linear(x, odd.weight, odd.bias))


@torch.no_grad()
def a_plan_of_transformers(mesh, folder):
    whole, x = AutoModelForCausalLM.from_pretrained(folder), tiny.tokens()
    for name, layer in whole.model.named_modules():
        if isinstance(layer, nn.Linear):
            split = by_rows if name.endswith(("o_proj", "down_proj")) else by_columns
            layer.forward = functools.partial(split, layer=layer)
    for convert in (False, True):
        model = tiny.sharded_by_transformers(folder)
        fast = compiled(fp8_fx.quantize_(model) if convert else model, strict=True)
        assert_matches(fast(x).logits, whole(x).logits)
        assert list(schemes(fast).values()).count("rowwise") == 14
        assert (len(fp8_calls(fast)), norms(fast)) == (8, 4)
        assert collectives(fast, x) == collectives(model, x) != []


@torch.no_grad()
def sharded_experts(mesh, folder):
    whole, x = AutoModelForCausalLM.from_pretrained(folder), torch.randn(1, 5, 64)
    exact = whole.model.layers[0].mlp(x)
    model = tiny.sharded_by_transformers(folder, experts=True).model.layers[0].mlp
    fast = compiled(model, strict=True)
    y = fast(x)
    assert fp8_fx.report(fast).layers["experts.down_proj"].shape == (4, 64, 48)
    assert len(fp8_calls(fast)) == 2 and 0.01 < (y - exact).norm() / exact.norm() < 0.1
    assert_matches(fp8_fx.quantize_(model)(x), y)


def fsdp_is_left_alone(mesh):
    whole, x = mlp(32, 32, 16), torch.randn(3, 32)
    model = copy.deepcopy(whole)
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    fast = compiled(fp8_fx.quantize_(model), runs_fp8=False)
    with torch.no_grad():
        for _ in range(2):
            assert_matches(fast(x), whole(x))
            for parameter in (*model.parameters(), *whole.parameters()):
                parameter.neg_()
    layers = fp8_fx.report(fast).layers.values()
    assert [(each.scheme, "FSDP" in each.reason) for each in layers] == [(None, True)] * 2


def sharding_after_conversion_is_refused(mesh):
    routes = [
        lambda model: parallelize_module(model, mesh, {"0": ColwiseParallel()}),
        lambda model: parallelize_module(model, mesh, {"0": RowwiseParallel()}),
    ]
    for shard in routes:
        whole, x = mlp(32, 32), torch.randn(3, 32)
        model = fp8_fx.quantize_(copy.deepcopy(whole))
        with pytest.raises(RuntimeError, match="Shard the model first"):
            shard(model)
        assert_matches(model[0].forward(x), fp8_linear(x, whole[0].weight, whole[0].bias))


def ranks_choose_the_same_kernel(mesh):
    problem, rank = Problem(M=4, K=32, Ns=(16,)), mesh.get_local_rank()
    runners = dict.fromkeys(["fused a", "fused b"], functools.partial(reference.linear, problem))
    times = {"fused a": 1 + rank, "fused b": 2 - rank}
    with (
        mock.patch.object(tuner, "time_runners", lambda *_: times),
        mock.patch.object(tuner.store, "save"),
    ):
        ours = select.choose_on_gpu(problem, Size(4), torch.device("cpu"), "auto", runners).name
    names = [None, None]
    torch.distributed.all_gather_object(names, ours)
    assert names == [ours, ours]


@pytest.mark.quick_cases(r"(?!every_scheme).*")
@pytest.mark.parametrize(
    "check",
    [
        ranks_choose_the_same_kernel,
        every_scheme,
        only_a_norm_of_the_sum_is_fused,
        a_sum_that_scales_its_own_norm,
        the_bias_is_added_once,
        sequence_parallel_and_uneven_shards,
        fsdp_is_left_alone,
        sharding_after_conversion_is_refused,
    ],
)
def test_on_two_ranks(ranks, check):
    ranks.run(check)


@pytest.mark.quick_cases(r"one_collective.*")
@pytest.mark.parametrize("check", [one_collective_and_reloads, gradients])
def test_on_two_ranks_with_inductor(ranks, check):
    ranks.run(check, lowers=True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "check, model", [(a_plan_of_transformers, tiny.qwen2), (sharded_experts, tiny.mixtral)]
)
def test_plans_of_transformers(ranks, check, model, tmp_path):
    model().save_pretrained(tmp_path)
    ranks.run(check, tmp_path)
