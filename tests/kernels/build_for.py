"""Compile what the launchers would launch on a card that is not here, and print the facts.

Run as `python -m tests.kernels.build_for sm_90`, without TRITON_INTERPRET.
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

from fp8_fx.cards import H100, Card
from fp8_fx.choice.select import candidates
from fp8_fx.kernels import linear
from fp8_fx.problem import E4M3, Operands
from fp8_fx.schemes import Setting
from tests.kernels.cases import BF16, F16, F32, GATE, WEIGHT_ONLY, Case

CARDS = {
    card.arch: card
    for card in [
        Card("A100", "sm_80", 108, 166_912, 2e12),
        Card("A10", "sm_86", 72, 101_376, 0.6e12),
        Card("L40S", "sm_89", 142, 101_376, 0.86e12),
        H100,
        Card("B200", "sm_100", 148, 232_448, 8e12),
        Card("RTX 5090", "sm_120", 170, 101_376, 1.8e12),
        Card("MI300X", "gfx942", 304, 65_536, 5.3e12),
        Card("MI355X", "gfx950", 256, 163_840, 8e12),
    ]
}
BARE_RESIDUAL = {"residual": BF16, "biases": (None,)}
ROWWISE_CASES = [
    Case("one-by-one", 1, 1, (1,), F32),
    Case("decode-qkv", 1, 4096, (4096, 1024, 1024), options={"biases": (BF16, None, F32)}),
    Case("decode-split-k", 1, 14336, (4096,), options={"residual": BF16}),
    Case("few-gated", 16, 4096, (14336, 14336), options=GATE),
    Case("middling-f16", 64, 4096, (4096,), F16),
    Case("prefill-qkv", 4096, 4096, (4096, 1024, 1024)),
    Case("prefill-gated", 4096, 4096, (14336, 14336), options=GATE),
    Case("prefill-residual", 4096, 14336, (4096,), options=BARE_RESIDUAL),
    Case("prefill-gelu-f32", 4096, 768, (3072,), F32, {"activation": "gelu"}),
    Case("prefill-precise", 4096, 4096, (4096,), options={"setting": Setting(fast_accum=False)}),
    Case("ragged-width", 512, 768, (50257,)),
    Case("ragged-depth", 512, 1001, (4096,)),
]
# A build takes seconds, so other cards get one case for each kind of main loop and store.
ON_EVERY_CARD = {
    *("decode-qkv", "decode-split-k", "few-gated"),
    *("prefill-qkv", "prefill-gated", "ragged-width"),
}
WEIGHT_ONLY_CASES = [
    Case("weight-only-decode", 1, 4096, (4096,), options={"setting": WEIGHT_ONLY}),
    Case("weight-only-prefill", 4096, 4096, (4096, 4096), F16, GATE | {"setting": WEIGHT_ONLY}),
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
        "mma": sorted(set(re.findall(r"\b\w*MMA[\w.]*", code))),
        "spilled": len(re.findall(r"\b(STL|LDL)\b", code)),
        "registers": int(re.search(r"REG:(\d+)", code)[1]),
        "tma": "UTMALDG" in code,
        # A wait that leaves one group of MMAs in flight.
        "asynchronous": bool(re.search(r"DEPBAR\.LE gsb0, 0x[1-9]", code)),
    }


def build(case, card, kernel, built):
    problem = case.problem
    operands = Operands(
        torch.empty(case.tokens, case.depth, dtype=problem.input_dtype),
        [torch.empty(width, case.depth, dtype=E4M3) for width in case.widths],
        [torch.empty(width, 1) for width in case.widths],
        [d and torch.empty(n, dtype=d) for n, d in zip(case.widths, problem.biases, strict=True)],
        torch.empty(case.tokens, 1) if problem.input_dtype == E4M3 else None,
        problem.residual and torch.empty(case.tokens, case.widths[0], dtype=problem.residual),
    )
    next(iter(candidates(problem, card, kernel).values()))(operands)
    return [facts(built.pop(0)) for _ in range(len(built))]


def main(arch):
    card, built = CARDS[arch], []
    target = (
        GPUTarget("cuda", card.capability, 32) if card.capability else GPUTarget("hip", arch, 64)
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    for kernel in (linear.fp8_linear, linear.fp8_quantize):
        kernel.run = lambda *args, real=kernel.run, **options: built.append(
            real(*args, **options | {"warmup": True})
        )
    rowwise = [case for case in ROWWISE_CASES if arch == "sm_90" or case.name in ON_EVERY_CARD]
    cases = WEIGHT_ONLY_CASES + rowwise * card.has_fp8
    results = {case.name: build(case, card, "fused", built) for case in cases}
    if card.has_fp8:
        results["split"] = build(Case("", 256, 4096, (4096,)), card, "split", built)
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
