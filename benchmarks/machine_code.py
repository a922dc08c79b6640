"""Compile the kernels for cards that need not be here, and read their machine code.

`python -m benchmarks.machine_code sm_90 'sm_80=weight-only.*'` prints, for each build, how many
instructions its main loop has, how many are for tensor cores (MMAs), and how many a thread runs for
each of its weights. Fewer is better, but this is no timing. Run it without TRITON_INTERPRET.
"""

import argparse
import contextlib
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.cases import BUILDS, GPUS, Case
from fp8_fx.kernels.devices import GPU
from fp8_fx.kernels.launch.norm import NormTensors, launch_norm
from fp8_fx.tuning.probe import Size, exact_operands
from fp8_fx.tuning.select import candidates

_MMA = re.compile(r"\b[A-Z]+MMA[\w.]*|v_mfma\w+")


def main_loop(lines: list[str], jumps: list[tuple[int, int]]) -> list[str]:
    """The shortest loop with an MMA. `jumps` are the lines that each branch leads from and to."""
    loops = [lines[target : source + 1] for source, target in jumps if target <= source]
    return min((loop for loop in loops if _MMA.search(" ".join(loop))), key=len, default=[])


def _nvidia(kernel: Any) -> tuple[list[str], list[tuple[int, int]], dict[str, Any]]:
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name]
        code = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", code)
    branches = ((at, re.search(r"\bBRA\b.*0x([0-9a-f]+)", x)) for at, x in enumerate(lines))
    jumps = [(at, int(found[1], 16) // 16) for at, found in branches if found]
    return lines, jumps, {"spilled": len(re.findall(r"\b(STL|LDL)\b", code))}


def _amd(kernel: Any) -> tuple[list[str], list[tuple[int, int]], dict[str, Any]]:
    code = kernel.asm["amdgcn"]
    lines = re.findall(r"^(\.LBB\w+:|\t[a-z].*)", code, re.MULTILINE)
    branches = ((at, re.search(r"s_c?branch\w* (\.LBB\w+)", x)) for at, x in enumerate(lines))
    jumps = [(at, lines.index(f"{found[1]}:")) for at, found in branches if found]
    return lines, jumps, {"spilled": int(re.findall(r"\.vgpr_spill_count:\s*(\d+)", code)[0])}


def facts(kernel: Any) -> dict[str, Any]:
    lines, jumps, found = _amd(kernel) if "amdgcn" in kernel.asm else _nvidia(kernel)
    loop, code = main_loop(lines, jumps), "\n".join(lines)
    return found | {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "mma": sorted(set(_MMA.findall(code))),
        "loop": len(loop),
        "loop_mmas": len(_MMA.findall(" ".join(loop))),
        "loop_opcodes": sorted(
            {re.sub(r"^@\S+ ", "", x.strip()).split()[0].split(".")[0] for x in loop}
        ),
        "barriers": len(re.findall(r"\bBAR\.SYNC|s_barrier", code)),
        "tma": "UTMALDG" in code,
        "prefetches": "CCTL.E.PF2" in code,
        # A wait that leaves one group of MMAs in flight.
        "asynchronous": bool(re.search(r"DEPBAR\.LE gsb0, 0x[1-9]", code)),
    }


@contextlib.contextmanager
def compiling_for(gpu: GPU) -> Iterator[None]:
    """Give Triton a driver that only names its target. Each card is a device of its own."""
    target = (
        GPUTarget("cuda", gpu.capability, 32) if gpu.capability else GPUTarget("hip", gpu.arch, 64)
    )
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: list(GPUS).index(gpu.arch),
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    yield


def build(case: Case, gpu: GPU, every: bool) -> dict[str, list[dict[str, Any]]]:
    """The facts of the kernels of a case's default candidate, or of `every` one."""
    size = Size(1, 2 * bool(case.problem.experts))  # Kernels take these counts at run time.
    operands = exact_operands(case.problem, size, torch.device("meta"))
    runners: Any = candidates(case.problem, gpu, "auto")
    names = [name for name in runners if re.search(case.candidate, name)]
    return {
        name: [facts(kernel) | _step(runners[name]) for kernel in runners[name].build(operands)]
        for name in (runners if every and not case.candidate else names[:1])
    }


def _step(runner: Any) -> dict[str, float]:
    """How many weights each thread has in one step of the main loop."""
    if not hasattr(runner, "tile"):
        return {}
    tile, matrices = runner.tile, 2 if runner.problem.gated else 1
    return {"weights_a_step": matrices * tile.BLOCK_N * tile.BLOCK_K / (32 * tile.num_warps)}


def cases_for(gpu: GPU, pattern: str) -> list[Case]:
    runs = [
        case
        for case in BUILDS
        if gpu.has_fp8 or case.problem.weight_only or case.problem.format.tensor_cores == "int8"
    ]
    named = [case for case in runs if re.fullmatch(pattern, case.name)]
    return [
        x
        for x in named
        if any(re.search(x.candidate, name) for name in candidates(x.problem, gpu, "auto"))
    ]


def _norm(width: int) -> dict[str, list[dict[str, Any]]]:
    tensors = NormTensors(*[torch.empty(1, width, dtype=torch.bfloat16)] * 6)
    return {"fused": [facts(launch_norm(tensors, 1e-6, only_compile=True))]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(GPUS), metavar="ARCH[=CASES]")
    parser.add_argument("--every", action="store_true", help="all candidates, not only the default")
    parser.add_argument("--json", action="store_true", help="print all facts as JSON")
    arguments, results = parser.parse_args(), {}
    for target in arguments.targets:
        arch, _, pattern = target.partition("=")
        with compiling_for(gpu := GPUS[arch]):
            cases = cases_for(gpu, pattern or ".*")
            results[arch] = {case.name: build(case, gpu, arguments.every) for case in cases}
            if re.fullmatch(pattern or ".*", "norm"):
                results[arch] |= {f"norm-{width}": _norm(width) for width in (4096, 16384)}
    if arguments.json:
        print(json.dumps(results))
        return
    headings = [
        "Card",
        "Case",
        "Candidate",
        "Loop",
        "MMAs",
        "For each weight",
        "Barriers",
        "Spills",
    ]
    print(f"| {' | '.join(headings)} |\n" + "| --- " * len(headings) + "|")
    for arch, builds in results.items():
        for case, runners in builds.items():
            for name, (*_, last) in runners.items():
                weights = last.get("weights_a_step")
                ratio = f"{last['loop'] / weights:.1f}" if weights else ""
                counts = [last["loop"], last["loop_mmas"], ratio, last["barriers"], last["spilled"]]
                print(f"| {' | '.join(map(str, [arch, case, name, *counts]))} |", flush=True)


if __name__ == "__main__":
    main()
