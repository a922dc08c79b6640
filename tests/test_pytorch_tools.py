"""Our work shows in PyTorch's own tools: the structured trace, the logs and the profiler."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fp8_fx
from tests.helpers import assert_matches, compiled, python, simulate

SCRIPT = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU())
with torch.no_grad():
    torch.compile(model, backend="fp8_fx")(torch.ones(2, 32))
"""


@pytest.mark.thorough
def test_tlparse_has_the_graph_before_and_after_each_pass(tmp_path):
    python("-c", SCRIPT, TORCH_TRACE=str(tmp_path / "trace"))
    (log,) = (tmp_path / "trace").iterdir()
    tlparse = Path(sys.executable).with_name("tlparse")
    subprocess.run([tlparse, log, "--no-browser", "-o", tmp_path / "page"], check=True)

    def graph(name):
        (file,) = (tmp_path / "page").rglob(f"fp8_fx_{name}_[0-9]*")
        return file.read_text()

    assert "_nn.linear(" in graph("before_passes")
    assert "fp8_fx.linear" in graph("after_linears") and "_nn.gelu(" in graph("after_linears")
    assert "activation = 'gelu'" in graph("after_activation")
    assert "_nn." not in graph("after_passes")


@torch.no_grad()
def test_the_log_has_the_graph_after_each_pass(caplog):
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU())
    with caplog.at_level(logging.DEBUG, "fp8_fx.passes"):
        compiled(model)(torch.ones(2, 32))
    graphs = dict(record.args for record in caplog.records if record.name == "fp8_fx.passes")
    assert "fp8_fx.linear" not in graphs["before_passes"]
    assert "'gelu'" not in graphs["after_linears"] and "'gelu'" in graphs["after_activation"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_profiler_names_the_op_in_an_eager_call(mode):
    layer, x = nn.Linear(32, 8), torch.randn(2, 32)
    expected = simulate(layer, x)
    fp8_fx.quantize_(layer)
    with mode():
        layer(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert_matches(layer(x), expected)
    assert [event.name for event in profile.events()].count("fp8_fx::launch") == 1
