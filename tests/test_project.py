"""The package as users get it, and the commands that the README gives."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import contenders, table
from fp8_fx import cli
from fp8_fx.formats.schemes import SCHEMES
from tests.models import tiny

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    return subprocess.check_output(
        [sys.executable, *map(str, arguments)], text=True, **{"cwd": ROOT} | options
    )


def test_a_wheel_holds_every_module_and_the_entry_point(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "fp8_fx", source / "fp8_fx")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source)

    def modules(folder):
        files = [*(folder / "fp8_fx").rglob("*.py"), *(folder / "fp8_fx").rglob("templates/*")]
        files += [*(folder / "fp8_fx").rglob("*.cpp"), *(folder / "fp8_fx").rglob("py.typed")]
        return {file.relative_to(folder) for file in files}

    assert modules(tmp_path / "site") == modules(ROOT)
    script = "import torch; print(torch._dynamo.lookup_backend('fp8_fx').__code__.co_filename)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert python("-c", script, cwd=tmp_path, env=environment).startswith(str(tmp_path / "site"))


def test_the_small_demo():
    output = python("examples/demo.py", "--small")
    assert "Layers: 8 in FP8, 1 left alone" in output
    assert 0 < float(output.rpartition("original: ")[2].split()[0]) < 0.01


@pytest.mark.slow
def test_the_torchrun_example():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2]
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = python(*launcher, *loopback, "examples/tensor_parallel.py", env=environment)
    assert "Layers: 3 in FP8" in output and "rms_norm" in output
    assert 0 < float(output.rpartition(": ")[2]) < 0.05


def test_the_gpu_check_survives_a_dry_run(tmp_path):
    results = tmp_path / "results.json"
    command = ["make", "gpu-check-dry", f"PYTHON={sys.executable}", f"ARGS=--out {results}"]
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    loaded = json.loads(results.read_text())
    for row in loaded["rows"]:
        assert row["share_of_limit"].keys() == row["microseconds"].keys() >= {"bf16", "auto"}
        whole_model = row.get("model", "").endswith(("generate", "1024²"))
        assert whole_model or 0 < row["relative_error"]["fused"] < 0.1
    assert len(loaded["rows"]) == 9
    table.draw(loaded, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size > 1000


@torch.no_grad()
def test_the_peer_with_merged_weights_computes_the_same_in_fewer_products():
    model, x = tiny.qwen2(), tiny.tokens()
    expected = model(x).logits
    torch.testing.assert_close(contenders.merge_siblings(model)(x).logits, expected)
    assert sum(isinstance(each, torch.nn.Linear) for each in model.modules()) == 2 * 4 + 1


@pytest.fixture
def small_check(monkeypatch):
    monkeypatch.setattr(cli.check, "_SIZES", dict.fromkeys(("cpu", "cuda"), (128, 2, (1, 20))))


def test_the_check_command(small_check, tmp_path, capsys):
    cli.main(["check", "--json", str(tmp_path / "check.json")])
    rows = json.loads((tmp_path / "check.json").read_text())["rows"]
    assert [row["scheme"] for row in rows[::2]] == list(SCHEMES)
    assert all(row["right"] and row["kernel"] != "reference" and row["speedup"] > 0 for row in rows)
    assert capsys.readouterr().out.count(" yes ") == 2 * len(SCHEMES)


def test_the_check_command_fails_for_a_wrong_kernel_or_path(small_check, monkeypatch, tmp_path):
    real = cli.check.reference.linear
    monkeypatch.setattr(
        cli.check, "reference", SimpleNamespace(linear=lambda *a: [real(*a)[0] * 1.02])
    )
    with pytest.raises(SystemExit, match=r"differ from the reference: .*rowwise"):
        cli.main(["check"])
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check", "--json", str(tmp_path / "absent" / "check.json")])
