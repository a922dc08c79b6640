"""What the launchers would launch, compiled for real cards, and read back as machine code."""

import json

import pytest

from benchmarks.cases import BUILDS, GPUS
from benchmarks.machine_code import cases_for
from tests.helpers import python

FP8_INSTRUCTION = {
    "sm_89": "QMMA.16832.F32.E4M3.E4M3",
    "sm_90": "QGMMA.64x",
    "sm_100": "UTCQMMA",
    "sm_120": "QMMA.SF.16832.F32.E4M3.E4M3",
    "gfx942": "_fp8_fp8",
    "gfx950": ("_f8f6f4", "_fp8_fp8"),
}
FP4_INSTRUCTION = {"sm_100": "UTCOMMA.4X", "sm_120": "OMMA.SF.16864.F32.E2M1.E2M1.UE4M3"}
MX_INSTRUCTION = {
    "sm_100": ("UTCQMMA", "UTCOMMA"),
    "sm_120": ("QMMA.SF", "OMMA.SF"),
    "gfx950": "_f8f6f4",
}
INT8_INSTRUCTION = {
    **dict.fromkeys(("sm_80", "sm_86", "sm_89", "sm_120"), "IMMA"),
    **dict.fromkeys(("gfx942", "gfx950"), "_i8"),
    "sm_90": "IGMMA",
    "sm_100": "UTCIMMA",
}
INSTRUCTIONS = {
    "fp8": FP8_INSTRUCTION,
    "nvfp4": FP4_INSTRUCTION,
    "mx": MX_INSTRUCTION,
    "int8": INT8_INSTRUCTION,
}
PROBLEM_OF = {case.name: case.problem for case in BUILDS}
# A build takes seconds, so by default each card gets what is particular to it.
SAMPLES = {
    "smallest": {"sm_90": "decode-qkv|prefill-qkv"},
    "hopper": {
        "sm_90": "decode-(?!qkv).*|prefill-gated|split|weight-only-decode|norm|rms-decode"
        "|ada-prefill|(blockwise|nvfp4)-(decode|prefill)|mxfp8-decode"
        "|int8-(decode|square-bf16)|..fp4_weight_only-square.*|experts-rowwise-many|experts-blockwise-few"
    },
    "others": {
        "sm_80": "weight-only-(decode|prefill-bf16)|(nvfp4|int8)_weight_only-decode|int8-prefill"
        "|.*_weight_only-square.*",
        "sm_89": "prefill-(qkv|precise)|blockwise-decode",
        "sm_100": "prefill-qkv|nvfp4-(decode|prefill)",
        "sm_120": "decode-qkv|nvfp4-(decode|prefill)|mxfp4-few",
        "gfx942": "decode-qkv|prefill-qkv|experts-blockwise-few",
        "gfx950": "prefill-qkv|mxfp8-decode",
    },
}
# The most instructions in a main loop, and its MMAs.
LONGEST_LOOPS = {
    ("sm_80", "weight-only-decode"): (260, 16),
    ("sm_80", "weight-only-prefill-bf16"): (460, 64),
    ("sm_80", "int8_weight_only-decode"): (270, 16),
    ("sm_90", "nvfp4-prefill"): (270, 4),
    ("gfx942", "prefill-qkv"): (60, 8),
}
# The most instructions for each weight, in a loop for one token.
DECODING_COSTS = {
    ("sm_80", "nvfp4_weight_only"): 5.6,
    ("sm_80", "mxfp4_weight_only"): 5.6,
    ("sm_80", "mxfp8_weight_only"): 6.0,
    ("sm_90", "nvfp4_weight_only"): 5.0,
    ("sm_90", "mxfp4_weight_only"): 5.0,
}


def machine_code(patterns, *options):
    """From a process that has Triton's compiler in place of its interpreter."""
    arguments = [
        "-m",
        "benchmarks.machine_code",
        "--json",
        *options,
        *map("=".join, patterns.items()),
    ]
    return json.loads(python(*arguments, TRITON_INTERPRET="0"))


@pytest.mark.quick_cases(r"smallest")
@pytest.mark.parametrize(
    "patterns, options",
    [
        *(pytest.param(each, [], id=name) for name, each in SAMPLES.items()),
        *(
            pytest.param({arch: ".*"}, ["--every"], id=arch, marks=pytest.mark.slow)
            for arch in GPUS
            if arch != "sm_75"
        ),
    ],
)
def test_builds_use_tensor_cores_fit_and_do_not_spill(patterns, options):
    for arch, builds in machine_code(patterns, *options).items():
        for case, candidates in builds.items():
            for name, kernels in candidates.items():
                assert all(x["shared"] <= GPUS[arch].shared_memory for x in kernels), (
                    arch,
                    case,
                    name,
                )
                multiplies = name.startswith(("fused ", "split ")) and case in PROBLEM_OF
                assert not multiplies or kernels[-1]["mma"] or "ragged" in case, (arch, case, name)
            # A candidate that spills loses its timing. The default may have to run untimed.
            default = next(iter(candidates.values()))
            assert not any(each["spilled"] for each in default), (arch, case)
        cases = cases_for(GPUS[arch], patterns[arch])
        assert cases
        for case in cases:
            check_product(arch, case.name, next(iter(builds[case.name].values())))


@pytest.mark.thorough
def test_what_the_untimed_candidates_are_for():
    patterns = {"sm_90": "prefetching|lazy", "sm_100": "swizzled", "sm_75": "weight-only-decode"}
    builds = {
        case: next(iter(x.values()))[-1]
        for each in machine_code(patterns).values()
        for case, x in each.items()
    }
    assert builds["prefetching"]["prefetches"] and builds["lazy"]["asynchronous"]
    assert "UTCCP" in builds["swizzled"]["loop_opcodes"]
    assert builds["weight-only-decode"]["name"] == "fp8_dequantize"
    assert not any(each["spilled"] for each in builds.values())


def check_product(arch, case, kernels):
    names, problem = [kernel["name"] for kernel in kernels], PROBLEM_OF[case]
    assert names == ["fp8_quantize"] * (case in ("split", "swizzled")) + ["fp8_linear"]
    product = kernels[-1]
    if (arch, case) in LONGEST_LOOPS:
        assert 0 < product["loop"] <= LONGEST_LOOPS[arch, case][0], (arch, case)
        assert product["loop_mmas"] == LONGEST_LOOPS[arch, case][1], (arch, case)
    if "square" in case and (most := DECODING_COSTS.get((arch, problem.setting.scheme))):
        assert 0 < product["loop"] / product["weights_a_step"] <= most, (arch, case)
    if case.startswith("int8-square") and arch in ("sm_80", "sm_90"):
        assert product["barriers"] <= 12, (arch, case)  # The rotation stays in registers.
    if (arch, case) == ("sm_89", "prefill-precise"):  # Each step's sum moves to fp32.
        assert "FADD" in product["loop_opcodes"]
    if (arch, case) == ("sm_90", "blockwise-prefill"):  # Its scales are pipelined.
        assert "LDG" not in product["loop_opcodes"]
    fp32_product = "ragged" in case and problem.weight_only
    assert product["mma"] or fp32_product, (arch, case)
    wanted = INSTRUCTIONS[problem.format.tensor_cores].get(arch)
    if wanted and not problem.weight_only:
        matches = str.startswith if arch.startswith("sm_") else str.endswith
        assert all(matches(each, wanted) for each in product["mma"]), (arch, case)
    if arch in ("sm_90", "sm_100") and ("prefill" in case or "many" in case):
        assert product["tma"], (arch, case)
    # A step of a scheme with blocks must wait for its product, and Triton makes int8's wait.
    overlaps = not problem.weight_only and problem.format.tensor_cores == "fp8"
    overlaps = overlaps and not problem.format.block_size
    if arch == "sm_90" and overlaps and "ragged" not in case and case != "one-by-one":
        assert product["asynchronous"], case
