"""Loading into models that are sharded over two ranks."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import fp8_fx
from fp8_fx.compat.sharding import local
from fp8_fx.formats.schemes import SCHEMES
from tests.checkpoint.helpers import BLOCKS, E4M3, logits, write
from tests.helpers import assert_matches, compiled, fp8_calls, mlp, rounded
from tests.models import tiny


class LargestCopy(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.size = max(self.size, result.numel())
        return result


def sharded(mesh, *sizes):
    return parallelize_module(mlp(*sizes), mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


def saved(mesh, folder, sizes, scheme):
    """The whole model, and this rank's own copy of its checkpoint."""
    whole, path = fp8_fx.quantize_(mlp(*sizes), {"*": scheme}), folder / str(mesh.get_rank())
    if scheme in ("tensorwise", "nvfp4"):
        for layer in whole:
            layer.weight.set_input_scale(torch.tensor(0.01))
    fp8_fx.save(whole, path)
    return whole, path


def assert_holds_its_slices(model, whole):
    for name, parameter in model.named_parameters():
        expected = whole.get_parameter(name).detach() + 0
        if hasattr(parameter, "placements"):
            layout = parameter.device_mesh, parameter.placements
            expected = local(distribute_tensor(expected, *layout, src_data_rank=None))
        assert torch.equal(local(parameter), expected), name


@torch.no_grad()
def each_rank_reads_its_slice(mesh, folder):
    for scheme in SCHEMES:
        sizes = (32, 512 if scheme == "int8" else 256, 32)  # A shard holds whole groups.
        whole, path = saved(mesh, folder, sizes, scheme)
        with torch.device("meta"):
            model = mlp(*sizes)
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fp8_fx.load(model, path)
        assert_holds_its_slices(model, whole)
        assert [local(layer.weight).setting.scheme for layer in model] == [scheme] * 2
        if scheme not in ("rowwise", "int8"):  # Their input scales are those of half a row.
            x = torch.randn(3, 32)
            assert_matches(model(x), whole(x))
        codes = local(model[1].weight).codes
        with LargestCopy() as largest:
            fp8_fx.load(model, path)
        assert 0 < largest.size <= 32 * sizes[1] // 2 and local(model[1].weight).codes is codes
    whole, path = saved(mesh, folder, (256, 32), "int8")  # Its shards have smaller groups.
    model = fp8_fx.load(parallelize_module(mlp(256, 32), mesh, {"0": RowwiseParallel()}), path)
    half = (whole[0].weight + 0).chunk(2, 1)[mesh.get_local_rank()]
    assert_matches(local(model[0].weight) + 0, rounded(half, "int8").float())


@torch.no_grad()
def a_row_parallel_bias_is_added_once(mesh, folder):
    tensors = {"weight": torch.zeros(16, 256).to(E4M3), "bias": torch.ones(16)}
    path = write(
        folder / str(mesh.get_rank()), tensors | {"weight_scale": torch.ones(1, 2)}, BLOCKS
    )
    fast = compiled(
        fp8_fx.load(parallelize_module(nn.Linear(256, 16), mesh, RowwiseParallel()), path)
    )
    assert torch.equal(fast(torch.randn(3, 128)), torch.ones(3, 16)) and fp8_calls(fast)


def a_cut_block_is_exact_or_refused(mesh, folder):
    whole, path = saved(mesh, folder, (32, 192, 32), "blockwise")
    model = sharded(mesh, 32, 192, 32)
    before = [local(each).clone() for each in model.parameters()]
    with pytest.raises(ValueError, match=r"'1\.weight' cuts a block"):  # Only on rank 1.
        fp8_fx.load(model, path)
    assert all(map(torch.equal, map(local, model.parameters()), before))
    assert_holds_its_slices(fp8_fx.load(fp8_fx.configure(model, {"1": None}), path), whole)
    assert local(model[0].weight).setting.scheme == "blockwise"
    with pytest.raises(ValueError, match="is sharded"):
        fp8_fx.save(model, path)


def an_unquantized_checkpoint_is_quantized_by_shard(mesh, folder):
    torch.manual_seed(1)
    path = write(folder / str(mesh.get_rank()), mlp(32, 64, 32).state_dict())
    torch.manual_seed(1)
    expected = fp8_fx.quantize_(sharded(mesh, 32, 64, 32))
    model = fp8_fx.load(sharded(mesh, 32, 64, 32), path)
    for got, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        assert type(local(got)) is type(local(wanted)) and torch.equal(local(got), local(wanted))


def fsdp_gets_dequantized_weights(mesh, folder):
    whole, path = saved(mesh, folder, (32, 48, 16), "weight_only")
    model, x = fully_shard(mlp(32, 48, 16), mesh=mesh), torch.randn(3, 32)
    with torch.no_grad():
        model(x)
        with pytest.warns(UserWarning, match="dequantizes"):
            fp8_fx.load(model, path)
        assert_matches(model(x), whole(x))


def transformers_plans_and_experts(mesh, folder):
    path, whole = folder / f"mixtral{mesh.get_rank()}", tiny.mixtral()
    write(path, whole.state_dict(), **whole.config.to_dict())
    model = tiny.sharded_by_transformers(path, experts=True)
    with pytest.warns(UserWarning, match="tells transformers to refuse"):
        fp8_fx.save(fp8_fx.quantize_(whole, {"*": "nvfp4_weight_only"}), path)
    assert_holds_its_slices(fp8_fx.load(model, path), whole)
    assert_matches(logits(model), logits(whole))

    model = tiny.mixtral()
    experts = model.model.layers[0].mlp.experts
    experts.down_proj = nn.Parameter(distribute_tensor(experts.down_proj, mesh, [Shard(0)]))
    assert_holds_its_slices(fp8_fx.load(model, path), whole)
    assert local(experts.down_proj).codes.shape[0] == 2


def without_warnings(mesh, check, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fp8_fx")
        check(mesh, folder)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "check",
    [
        each_rank_reads_its_slice,
        a_row_parallel_bias_is_added_once,
        a_cut_block_is_exact_or_refused,
        an_unquantized_checkpoint_is_quantized_by_shard,
        fsdp_gets_dequantized_weights,
        transformers_plans_and_experts,
    ],
)
def test_on_two_ranks(ranks, check, tmp_path):
    ranks.run(without_warnings, check, tmp_path)
