"""Problems and cards for which the kernels are compiled and read."""

from dataclasses import dataclass, field
from typing import Any

import torch

from fp8_fx.formats.schemes import SCHEMES, Setting
from fp8_fx.kernels.devices import GPU, H100
from fp8_fx.kernels.problem import Norm, Problem, bucket
from fp8_fx.tuning.probe import Size

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
WEIGHT_ONLY = Setting("weight_only")


@dataclass
class Case:
    name: str
    tokens: int
    K: int
    Ns: tuple[int, ...]
    dtype: torch.dtype = BF16
    options: dict[str, Any] = field(default_factory=dict)  # further fields of its problem
    candidate: str = ""  # a pattern for the name of the candidate to build

    @property
    def problem(self) -> Problem:
        options: dict[str, Any] = {
            "input_dtype": self.dtype,
            "biases": (self.dtype,) * len(self.Ns),
        }
        options |= self.options
        tokens = self.tokens
        if options.get("experts"):
            tokens = -(-tokens // options["experts"]) if options.get("grouped") else 1
        return Problem(M=bucket(tokens), K=self.K, Ns=self.Ns, dtype=self.dtype, **options)

    @property
    def size(self) -> Size:
        return Size(self.tokens, min(self.options.get("experts", 0), 8))

    def __str__(self) -> str:
        return self.name


def using(scheme: str, ue8m0: bool = False, **options: Any) -> dict[str, Any]:
    return {"setting": Setting(scheme, ue8m0=ue8m0), **options}


GROUPED = {"experts": 4, "grouped": True}
GATE = {"activation": "silu", "gated": True}
RMS = Norm(centered=False, eps=1e-6, weight=BF16)
ADA = Norm(centered=True, eps=1e-6, offset=1.0, weight=BF16, bias=BF16, batched=True)
GPUS = {
    gpu.arch: gpu
    for gpu in [
        GPU("T4", "sm_75", 40, 65_536, 0.32e12),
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
BUILDS = [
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
    Case("split", 256, 4096, (4096,), candidate="^split"),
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
    *(
        Case(f"{scheme}-square-{name}", 1, 4096, (4096,), dtype, using(scheme))
        for scheme in ("nvfp4_weight_only", "mxfp4_weight_only", "mxfp8_weight_only", "int8")
        for name, dtype in (("bf16", BF16), ("f16", F16))
    ),
    Case("weight-only-prefill-bf16", 4096, 4096, (4096,), options=using("weight_only")),
    Case("weight-only-middling", 256, 4096, (4096,), options=using("weight_only")),
    Case("prefetching", 1, 4096, QKV, candidate="prefetch"),
    Case("lazy", 4096, 4096, QKV, candidate="lazy"),
    Case("swizzled", 4096, 4096, QKV, options=using("nvfp4"), candidate="swizzled"),
    Case("rms-decode", 1, 4096, QKV, options={"norm": RMS}),
    Case("rms-few", 16, 4096, GATE_UP, options=GATE | {"norm": RMS}),
    Case("rms-prefill", 4096, 8192, QKV, options={"norm": RMS}),
    Case("ada-prefill", 4096, 3072, (3072,) * 3, options={"norm": ADA}),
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
