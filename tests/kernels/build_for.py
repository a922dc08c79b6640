"""Compile what the launchers would launch on a card that is not here, and print the facts.

Run as `python -m tests.kernels.build_for sm_90 'sm_100=nvfp4.*'`, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels import linear, norm
from fp8_fx.kernels.devices import GPU, H100
from fp8_fx.kernels.problem import Operands
from fp8_fx.tuning.select import candidates
from fp8_fx.weights.packing import allocate
from tests.kernels.cases import BF16, F16, F32, GATE, Case, using

GPUS = {
    gpu.arch: gpu
    for gpu in [
        GPU("A100", "sm_80", 108, 166_912, 2e12),
        GPU("A10", "sm_86", 72, 101_376, 0.6e12),
        GPU("L40S", "sm_89", 142, 101_376, 0.86e12),
        H100,
        GPU("B200", "sm_100", 148, 232_448, 8e12),
        GPU("RTX 5090", "sm_120", 170, 101_376, 1.8e12),
        GPU("MI300X", "gfx942", 304, 65_536, 5.3e12),
        GPU("MI355X", "gfx950", 256, 163_840, 8e12),
    ]
}
BARE_RESIDUAL = {"residual": BF16, "biases": (None,)}
QKV, GATE_UP, MIXED = (4096, 1024, 1024), (14336, 14336), (BF16, None, F32)
EXPERTS = {"experts": 128, "grouped": True}
CASES = [
    Case("one-by-one", 1, 1, (1,), F32),
    Case("decode-qkv", 1, 4096, QKV, options={"biases": MIXED}),
    Case("decode-split-k", 1, 14336, (4096,), options={"residual": BF16}),
    Case("few-gated", 16, 4096, GATE_UP, options=GATE),
    Case("middling-f16", 64, 4096, (4096,), F16),
    Case("prefill-qkv", 4096, 4096, QKV),
    Case("prefill-gated", 4096, 4096, GATE_UP, options=GATE),
    Case("prefill-residual", 4096, 14336, (4096,), options=BARE_RESIDUAL),
    Case("prefill-gelu-f32", 4096, 768, (3072,), F32, {"activation": "gelu"}),
    Case("prefill-precise", 4096, 4096, (4096,), options={"setting": Setting(fast_accum=False)}),
    Case("ragged-width", 512, 768, (50257,)),
    Case("ragged-depth", 512, 1001, (4096,)),
    Case("split", 256, 4096, (4096,)),
    Case("weight-only-decode", 1, 4096, (4096,), options=using("weight_only")),
    Case("weight-only-prefill", 4096, 4096, (4096, 4096), F16, using("weight_only", **GATE)),
    *(
        case
        for scheme in sorted(SCHEMES.keys() - {"rowwise", "weight_only"})
        for case in [
            Case(f"{scheme}-decode", 1, 4096, QKV, options=using(scheme, biases=MIXED)),
            Case(f"{scheme}-few", 16, 14336, (4096,), options=using(scheme, residual=BF16)),
            Case(f"{scheme}-middling", 64, 4096, GATE_UP, options=using(scheme, **GATE)),
            Case(f"{scheme}-prefill", 4096, 4096, QKV, options=using(scheme)),
            Case(
                f"{scheme}-ragged",
                200,
                3 * Setting(scheme).weight_format.block_size
                if Setting(scheme).weight_format.is_microscaled
                else 1001,
                (999,),
                F32,
                using(scheme),
            ),
            Case(f"{scheme}-gated", 4096, 4096, GATE_UP, options=using(scheme, **GATE)),
        ]
    ),
    Case("experts-many-no-bias", 32768, 2048, (1536,), options=EXPERTS | {"biases": (None,)}),
    *(
        case
        for scheme in ("rowwise", "blockwise")
        for case in [
            Case(
                f"experts-{scheme}-unsorted", 8, 2048, (1536,), options=using(scheme, experts=128)
            ),
            Case(f"experts-{scheme}-few", 512, 2048, (1536,), options=using(scheme, **EXPERTS)),
            Case(f"experts-{scheme}-many", 32768, 2048, (1536,), options=using(scheme, **EXPERTS)),
        ]
    ),
]


def facts(kernel):
    found = {"name": kernel.name, "shared": kernel.metadata.shared}
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        spilled = int(re.search(r"\.vgpr_spill_count:\s*(\d+)", code)[1])
        return found | {"mma": sorted(set(re.findall(r"v_mfma\w+", code))), "spilled": spilled}
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", cubin.name]
        code = subprocess.check_output(command, text=True)
    return found | {
        "mma": sorted(set(re.findall(r"\b[A-Z]+MMA[\w.]*", code))),
        "spilled": len(re.findall(r"\b(STL|LDL)\b", code)),
        "registers": int(re.search(r"REG:(\d+)", code)[1]),
        "tma": "UTMALDG" in code,
        # A wait that leaves one group of MMAs in flight.
        "asynchronous": bool(re.search(r"DEPBAR\.LE gsb0, 0x[1-9]", code)),
    }


def build(case, gpu, built):
    """Counts of tokens and experts are passed at run time, so small ones build the same kernel."""
    problem = case.problem

    def empty(dtype, *shape):
        return dtype and torch.empty(shape, dtype=dtype)

    stack, static = (2,) * bool(problem.experts), problem.setting.has_tensor_scale
    operands = Operands(
        empty(problem.input_dtype, 1, case.K),
        (),
        (),
        [empty(dtype, *stack, n) for n, dtype in zip(case.Ns, problem.biases, strict=True)],
        torch.empty(1) if static else None,
        empty(problem.residual, 1, case.Ns[0]),
        ends=empty(torch.int32, 2) if problem.grouped else None,
        owners=empty(torch.int32, 1) if stack else None,
    ).with_weights(
        [allocate((*stack, n, case.K), problem.setting.weight_format, "cpu") for n in case.Ns]
    )
    kernel = "split" if case.name == "split" else "fused"
    next(iter(candidates(problem, gpu, kernel).values()))(operands)
    return [facts(built.pop(0)) for _ in range(len(built))]


def cases_for(gpu, pattern):
    runs = [case for case in CASES if gpu.has_fp8 or case.problem.weight_only]
    return [case for case in runs if re.fullmatch(pattern, case.name)]


def main(requests):
    built, results = [], {}
    for kernel in (linear.fp8_linear, linear.fp8_quantize, norm.fp8_add_rms_norm):
        kernel.run = lambda *args, real=kernel.run, **options: built.append(
            real(*args, **options | {"warmup": True})
        )
    for device, request in enumerate(requests):
        arch, _, pattern = request.partition("=")
        gpu = GPUS[arch]
        target = ("cuda", gpu.capability, 32) if gpu.capability else ("hip", arch, 64)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda target=target: GPUTarget(*target),
                get_current_device=lambda device=device: device,
                get_current_stream=lambda device: 0,
            )
        )
        cases = cases_for(gpu, pattern or ".*")
        results[arch] = {case.name: build(case, gpu, built) for case in cases}
        if re.fullmatch(pattern or ".*", "norm"):
            for width in (4096, 16384):
                norm.launch([torch.empty(1, width, dtype=BF16)] * 6, 1e-6)
                results[arch][f"norm-{width}"] = [facts(built.pop())]
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:])
