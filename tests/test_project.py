"""The package as users get it, its examples and its benchmark."""

import shutil

import pytest
import torch

from benchmarks import contenders
from tests.helpers import ROOT, python
from tests.models import tiny


@pytest.mark.thorough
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
    site = str(tmp_path / "site")
    assert python("-c", script, cwd=tmp_path, PYTHONPATH=site).startswith(site)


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
    output = python(*launcher, *loopback, "examples/tensor_parallel.py", GLOO_SOCKET_IFNAME="lo")
    assert "Layers: 3 quantized to rowwise" in output and "rms_norm" in output
    assert 0 < float(output.rpartition(": ")[2]) < 0.05


@torch.no_grad()
def test_the_peer_with_merged_weights_computes_the_same_in_fewer_products():
    model, x = tiny.qwen2(), tiny.tokens()
    expected = model(x).logits
    torch.testing.assert_close(contenders.merge_siblings(model)(x).logits, expected)
    assert sum(isinstance(each, torch.nn.Linear) for each in model.modules()) == 2 * 4 + 1
