"""What the launchers would launch, compiled for real cards, and read back as machine code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.build_for import CARDS

FP8_INSTRUCTION = {
    "sm_89": "QMMA.16832.F32.E4M3.E4M3",
    "sm_90": "QGMMA.64x",
    "sm_100": "UTCQMMA",
    "sm_120": "QMMA.16832.F32.E4M3.E4M3",
    "gfx942": "_fp8_fp8",
    "gfx950": ("_f8f6f4", "_fp8_fp8"),
}


@pytest.mark.parametrize("arch", CARDS)
def test_builds_use_tensor_cores_fit_and_do_not_spill(arch):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.build_for", arch]
    builds = json.loads(
        subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    )
    assert len(builds) > (6 if arch in FP8_INSTRUCTION else 1)
    for case, kernels in builds.items():
        names = [kernel["name"] for kernel in kernels]
        assert names == ["fp8_quantize"] * (case == "split") + ["fp8_linear"]
        for kernel in kernels:
            assert kernel["spilled"] == 0, case
            assert kernel["shared"] <= CARDS[arch].shared_memory, case
        product = kernels[-1]
        assert product["mma"], case
        if not case.startswith("weight-only"):
            matches = str.startswith if arch.startswith("sm_") else str.endswith
            assert all(matches(each, FP8_INSTRUCTION[arch]) for each in product["mma"]), case
        if arch in ("sm_90", "sm_100") and case.startswith("prefill"):
            assert product["tma"], case
        if arch == "sm_90" and case.startswith(("prefill", "decode", "few", "middling", "split")):
            assert product["asynchronous"], case
