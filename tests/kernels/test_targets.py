"""What the launchers would launch, compiled for real cards, and read back as machine code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.build_for import CASES, GPUS, cases_for

FP8_INSTRUCTION = {
    "sm_89": "QMMA.16832.F32.E4M3.E4M3",
    "sm_90": "QGMMA.64x",
    "sm_100": "UTCQMMA",
    "sm_120": "QMMA.16832.F32.E4M3.E4M3",
    "gfx942": "_fp8_fp8",
    "gfx950": ("_f8f6f4", "_fp8_fp8"),
}
FP4_INSTRUCTION = {"sm_100": "UTCOMMA.4X", "sm_120": "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3"}
MX_INSTRUCTION = {
    "sm_100": ("UTCQMMA", "UTCOMMA"),
    "sm_120": ("QMMA.SF", "OMMA.SF"),
    "gfx950": "_f8f6f4",
}
INSTRUCTIONS = {"fp8": FP8_INSTRUCTION, "nvfp4": FP4_INSTRUCTION, "mx": MX_INSTRUCTION}
PROBLEM_OF = {case.name: case.problem for case in CASES}
# A build takes seconds, so by default each card gets what is particular to it.
SAMPLES = {
    "hopper": {
        "sm_90": "decode-.*|prefill-(qkv|gated)|split|weight-only-decode|norm"
        "|(tensorwise|blockwise|nvfp4)-(decode|prefill)|experts-rowwise-many|experts-blockwise-few"
    },
    "others": {
        "sm_80": "weight-only-prefill|nvfp4_weight_only-decode",
        "sm_89": "prefill-qkv|blockwise-decode",
        "sm_100": "prefill-qkv|nvfp4-(decode|prefill)",
        "sm_120": "decode-qkv|nvfp4-(decode|prefill)",
        "gfx942": "decode-qkv|experts-blockwise-few",
        "gfx950": "prefill-qkv",
    },
}


@pytest.mark.parametrize(
    "patterns",
    [
        *(pytest.param(each, id=name) for name, each in SAMPLES.items()),
        *(pytest.param({arch: ".*"}, id=arch, marks=pytest.mark.slow) for arch in GPUS),
    ],
)
def test_builds_use_tensor_cores_fit_and_do_not_spill(patterns):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.build_for", *map("=".join, patterns.items())]
    results = json.loads(
        subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    )
    for arch, pattern in patterns.items():
        builds = results[arch]
        for case, kernels in builds.items():
            for kernel in kernels:
                assert kernel["spilled"] == 0, (arch, case)
                assert kernel["shared"] <= GPUS[arch].shared_memory, (arch, case)
        cases = cases_for(GPUS[arch], pattern)
        assert cases
        for case in cases:
            check_product(arch, case.name, builds[case.name])


def check_product(arch, case, kernels):
    names, problem = [kernel["name"] for kernel in kernels], PROBLEM_OF[case]
    assert names == ["fp8_quantize"] * (case == "split") + ["fp8_linear"]
    product = kernels[-1]
    fp32_product = "ragged" in case and problem.weight_only
    assert product["mma"] or fp32_product, (arch, case)
    wanted = INSTRUCTIONS[problem.format.tensor_cores].get(arch)
    if wanted and not problem.weight_only:
        matches = str.startswith if arch.startswith("sm_") else str.endswith
        assert all(matches(each, wanted) for each in product["mma"]), (arch, case)
    if arch in ("sm_90", "sm_100") and ("prefill" in case or "many" in case):
        assert product["tma"], (arch, case)
    # A step of a scheme with blocks must wait for its product, to scale it.
    overlaps = not problem.weight_only and not problem.format.block_size
    if arch == "sm_90" and overlaps and "ragged" not in case and case != "one-by-one":
        assert product["asynchronous"], case
