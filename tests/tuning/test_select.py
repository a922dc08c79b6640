"""Checking, tuning and remembering kernels. Timings are supplied, so no GPU is needed."""

import functools
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import triton

import fp8_fx
from benchmarks.cases import GPUS
from fp8_fx.backend import decisions
from fp8_fx.kernels import devices, reference
from fp8_fx.kernels.devices import H100
from fp8_fx.kernels.launch import cublas
from fp8_fx.kernels.launch.fused import Fused
from fp8_fx.kernels.launch.tiles import candidate_tiles
from fp8_fx.kernels.problem import Problem, bucket
from fp8_fx.ops import dispatch
from fp8_fx.reporting import gathering
from fp8_fx.tuning import select, store, tuner
from fp8_fx.tuning.probe import Size, exact_operands
from tests.helpers import assert_matches, compiled, mlp, schemes, simulate

CPU = torch.device("cpu")
PROBLEM = Problem(M=16, K=32, Ns=(16,))
RIGHT = functools.partial(reference.linear, PROBLEM)
NAMES = ["fused a", "fused b", "split a"]


def wrong(operands):
    return [y * 1.02 for y in RIGHT(operands)]


def unbuildable(operands):
    raise triton.OutOfResources(300_000, 232_448, "shared memory")


@pytest.fixture
def choose(monkeypatch):
    """Chooses among runners with given times, and keeps the names that were timed."""

    def call(times=(1, 1, 1), runners=(RIGHT,) * 3, kernel="auto", problem=PROBLEM):
        def timer(timed, operands):
            call.timed += timed
            return {name: times[NAMES.index(name)] for name in timed}

        call.timed = []
        monkeypatch.setattr(tuner, "time_runners", timer)
        return select.choose_on_gpu(
            problem, Size(16), CPU, kernel, dict(zip(NAMES, runners, strict=True))
        ).name

    return call


@pytest.mark.parametrize(
    "times, winner",
    [((100, 100, 98), "fused a"), ((100, 99, 97), "fused b"), ((100, 100, 96), "split a")],
)
def test_another_kernel_must_win_by_three_percent(choose, times, winner, capsys):
    assert choose(times) == winner
    assert "tuning 16 × 32 × 16" in capsys.readouterr().err


@pytest.mark.parametrize(
    "bad, message", [(wrong, "differ from the reference"), (unbuildable, "shared memory")]
)
@pytest.mark.parametrize("kernel", ["auto", "fused"])
def test_a_bad_kernel_is_dropped_with_a_warning_however_fast(choose, bad, message, kernel):
    with pytest.warns(UserWarning, match=f"not using fused.*{message}"):
        assert choose((1, 1, 100), (bad, bad, RIGHT), kernel) == "split a"
    with pytest.warns(UserWarning) as caught:
        assert choose(runners=(bad,) * 3, kernel=kernel) == "reference"
    assert "no kernel works" in str(caught[-1].message)


def test_a_kernel_that_writes_nothing_fails_after_a_good_one(choose):
    recycled = []

    def good(operands):
        recycled[:] = RIGHT(operands)
        return recycled

    with pytest.warns(UserWarning, match="not using fused b.*differ from the reference"):
        assert choose((2, 1, 3), (good, lambda operands: recycled, RIGHT)) == "fused a"


def out_of_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    "runners, winner",
    [
        ((out_of_memory,) * 3, "fused a"),
        ((RIGHT, out_of_memory, RIGHT), "fused a"),
        ((wrong, out_of_memory, RIGHT), "fused b"),
    ],
)
def test_running_out_of_memory_gives_the_default_kernel_and_stores_nothing(choose, runners, winner):
    with pytest.warns(UserWarning) as caught:
        assert choose((3, 2, 1), runners) == winner
    assert sum("ran out of memory" in str(each.message) for each in caught) == 1
    assert choose((3, 2, 1)) == "split a"


def test_running_out_of_memory_while_timing(monkeypatch):
    monkeypatch.setattr(tuner, "time_runners", out_of_memory)
    with pytest.warns(UserWarning, match="ran out of memory, and has not tuned fused a"):
        chosen = select.choose_on_gpu(PROBLEM, Size(16), CPU, "auto", dict.fromkeys(NAMES, RIGHT))
    assert chosen.name == "fused a"


@pytest.mark.thorough
def test_choices_are_stored_in_an_ascii_locale():
    script = (
        "from fp8_fx.tuning import store; name = 'fused 16\\xd764';"
        "store.save('key', name); assert store.load('key') == name"
    )
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    subprocess.run([sys.executable, "-c", script], env=ascii_only, check=True)


def test_choices_persist_by_problem_card_versions_and_source(choose, monkeypatch):
    assert choose((3, 2, 1)) == choose((1, 2, 3)) == "split a" and not choose.timed
    assert choose((1, 2, 3), problem=replace(PROBLEM, M=32)) == "fused a"
    for target, name, value in [
        (tuner, "gpu_of", lambda device: replace(H100, name="another")),
        (torch, "__version__", "9.9"),
        (store, "source_hash", lambda: "edited"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            assert choose((1, 2, 3)) == "fused a"


def test_a_stored_choice_is_still_checked(choose):
    choose((3, 2, 1))
    with pytest.warns(UserWarning, match="not using split"):
        assert choose((3, 2, 1), (RIGHT, RIGHT, wrong)) == "fused b"


def test_a_corrupt_or_unwritable_cache_only_costs_a_tuning(choose, tmp_path, monkeypatch):
    choose((3, 2, 1))
    (file,) = (tmp_path / "tunings").iterdir()
    file.write_bytes(b"\xff\x00split")
    assert choose((3, 1, 2)) == "fused b"
    # Not a folder, so not even root can write.
    monkeypatch.setattr(store, "cache_folder", lambda: file)
    assert choose((3, 2, 1)) == "split a"


def test_concurrent_writers_leave_a_whole_entry():
    entries = ["a" * 5000, "b" * 9000]

    def write_and_read(entry):
        store.save("key", entry)
        return store.load("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, entries * 50)) <= set(entries)


def test_the_cost_model_prunes_tiles_that_leave_the_card_idle():
    problem = Problem(M=128, K=4096, Ns=(4096,))
    good = candidate_tiles(problem, H100)[0]
    tiles = {"good": good, "idle": replace(good, BLOCK_M=128, BLOCK_N=256)}
    runners = {name: Fused(problem, H100, tile) for name, tile in tiles.items()} | {
        "scaled_mm": RIGHT
    }
    assert tuner.promising(problem, H100, list(runners), runners) == ["good", "scaled_mm"]


def test_a_token_count_that_cublas_refuses_goes_to_triton(monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(cublas, "scaled_mm", refuse)
    problem = replace(PROBLEM, input_dtype=torch.float8_e4m3fn)
    operands = exact_operands(problem, Size(3), CPU)
    with pytest.warns(UserWarning, match="cuBLAS refused"):
        (y,) = cublas.ScaledMM(problem, H100).backed_by(RIGHT)(operands)
    assert torch.equal(y, RIGHT(operands)[0])


@torch.no_grad()
def test_two_hundred_lengths_need_few_choices(monkeypatch):
    monkeypatch.setattr(dispatch, "choices", {})
    fast = compiled(mlp(32, 16), dynamic=True)
    for tokens in range(2, 202):
        fast(torch.zeros(tokens, 32))
    assert sorted(key[1] for key in dispatch.choices) == [2, 4, 8, 16, 32, 64, 128, 256]
    assert bucket(10**9) == bucket(5000)


@torch.no_grad()
def test_a_card_without_fp8_runs_weight_only_with_one_warning(monkeypatch):
    ampere = devices.GPU("A100", "sm_80", 108, 166_912, 2e12)
    devices._warn_once.cache_clear()
    monkeypatch.setattr(dispatch, "choices", {})
    for module in (select, decisions, gathering):
        monkeypatch.setattr(module, "gpu_of", lambda device: ampere)
    model, x = mlp(32, 16, 8), torch.randn(3, 32)
    fast = compiled(model, kernel="fused")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches(fast(x), expected := simulate(model, x, scheme="weight_only"))
        assert set(schemes(fast).values()) == {"weight_only"}
        assert_matches(fp8_fx.quantize_(model)(x), expected)
    assert sum("no FP8 tensor cores" in str(each.message) for each in caught) == 1


@torch.no_grad()
def test_a_t4_leaves_layers_alone_and_its_remedy_works(monkeypatch):
    monkeypatch.setattr(dispatch, "choices", {})
    for module in (select, decisions, gathering):
        monkeypatch.setattr(module, "gpu_of", lambda device: GPUS["sm_75"])
    model, x = mlp(32, 16), torch.randn(3, 32)
    fast, expected = (
        compiled(model, kernel="fused", runs_fp8=False),
        simulate(model, x, scheme="weight_only"),
    )
    assert torch.equal(fast(x), model(x))
    assert "quantize_" in fp8_fx.report(fast).layers["0"].remedy
    fp8_fx.quantize_(model, {"*": "weight_only"})
    assert_matches(fast(x), expected)
    assert fp8_fx.report(fast).layers["0"].kernel == "dequantized"
