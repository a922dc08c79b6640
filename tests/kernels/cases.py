"""Problems that between them reach every variant of the kernels."""

from dataclasses import dataclass, field

import torch

from fp8_fx.formats.schemes import Setting
from fp8_fx.kernels.problem import Problem, bucket
from fp8_fx.tuning.probe import Size

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
WEIGHT_ONLY = Setting("weight_only")


@dataclass
class Case:
    name: str
    tokens: int
    K: int
    Ns: tuple
    dtype: torch.dtype = BF16
    options: dict = field(default_factory=dict)

    @property
    def problem(self):
        options = {"input_dtype": self.dtype, "biases": (self.dtype,) * len(self.Ns)}
        options |= self.options
        tokens = self.tokens
        if options.get("experts"):
            tokens = -(-tokens // options["experts"]) if options.get("grouped") else 1
        return Problem(M=bucket(tokens), K=self.K, Ns=self.Ns, dtype=self.dtype, **options)

    @property
    def size(self):
        return Size(self.tokens, min(self.options.get("experts", 0), 8))

    def __str__(self):
        return self.name


def using(scheme, ue8m0=False, **options):
    return {"setting": Setting(scheme, ue8m0=ue8m0), **options}


GROUPED = {"experts": 4, "grouped": True}
GATE = {"activation": "silu", "gated": True}
CASES = [
    Case("decode", 1, 512, (128,)),
    Case("decode-f16", 1, 272, (70,), F16),
    Case("decode-one-by-one", 1, 1, (1,), F32),
    Case("decode-odd", 1, 17, (15,), F32),
    Case("decode-siblings", 1, 256, (128, 48, 80), options={"biases": (BF16, None, F32)}),
    Case("decode-gated", 1, 256, (96, 96), options=GATE),
    Case("decode-split-k", 1, 4352, (80,), options={"residual": BF16}),
    Case("few-split-k-siblings", 5, 4096, (16, 70), F32),
    Case("few-no-bias", 16, 320, (100,), options={"biases": (None,)}),
    Case("few-relu", 31, 96, (64,), F16, {"activation": "relu"}),
    Case("few-long-odd-rows", 3, 2051, (8,), F32),
    Case("few-tma", 50, 528, (300,)),
    Case("many", 130, 272, (520,)),
    Case("many-odd", 67, 33, (131,), F32),
    Case("many-f16-gelu", 200, 128, (264,), F16, {"activation": "gelu"}),
    Case("many-f32-gelu-tanh", 129, 64, (260,), F32, {"activation": "gelu_tanh"}),
    Case("many-siblings", 140, 128, (272, 64, 33), options={"biases": (None, BF16, BF16)}),
    Case("many-siblings-aligned", 300, 128, (272, 64, 48)),
    Case("many-gated-residual", 257, 128, (272, 272), options=GATE | {"residual": F32}),
    Case("many-precise", 129, 384, (272,), options={"setting": Setting(fast_accum=False)}),
    Case("many-bounded", 65, 64, (64,), options={"setting": Setting(scale_ub=0.5)}),
    Case("e4m3-input-few", 3, 256, (64,), options={"input_dtype": torch.float8_e4m3fn}),
    Case("e4m3-input-many", 140, 144, (272,), F32, {"input_dtype": torch.float8_e4m3fn}),
    Case("weight-only-decode", 1, 2048, (70,), options={"setting": WEIGHT_ONLY}),
    Case("weight-only-odd", 5, 17, (15,), F32, {"setting": WEIGHT_ONLY}),
    Case("weight-only-siblings", 140, 128, (136, 24), F16, {"setting": WEIGHT_ONLY}),
    Case("weight-only-gated", 130, 80, (72, 72), options=GATE | {"setting": WEIGHT_ONLY}),
    Case("tensorwise-decode", 1, 272, (70,), options=using("tensorwise")),
    Case("tensorwise-many-odd", 67, 33, (131,), F32, using("tensorwise")),
    Case("blockwise-decode-split-k", 1, 2100, (24,), options=using("blockwise")),
    Case("blockwise-few-odd", 5, 131, (192, 3), F32, using("blockwise")),
    Case("blockwise-many-gated", 70, 144, (144, 144), options=using("blockwise", True, **GATE)),
    Case("blockwise-by-row", 70, 256, (136,), F16, using("blockwise", scales_by_row=True)),
    Case(
        "blockwise-e4m3-input",
        3,
        144,
        (130,),
        options=using("blockwise", input_dtype=torch.float8_e4m3fn),
    ),
    Case("blockwise-weight-only", 70, 144, (200,), options=using("blockwise_weight_only")),
    Case("nvfp4-decode", 1, 2064, (24,), options=using("nvfp4")),
    Case("nvfp4-few-siblings", 5, 48, (70, 16), F32, using("nvfp4")),
    Case("nvfp4-many-gated", 70, 160, (136, 136), options=using("nvfp4", **GATE)),
    Case("nvfp4-pair", 3, 256, (64,), F16, using("nvfp4", input_dtype=torch.uint8)),
    Case("nvfp4-weight-only", 70, 96, (136,), options=using("nvfp4_weight_only")),
    Case("mxfp8-decode", 1, 2080, (24,), options=using("mxfp8")),
    Case("mxfp8-few-siblings", 5, 96, (70, 16), F32, using("mxfp8")),
    Case("mxfp8-many-gated", 70, 160, (136, 136), F16, using("mxfp8", **GATE)),
    Case("mxfp8-weight-only", 70, 96, (136,), options=using("mxfp8_weight_only")),
    Case("experts-few", 11, 144, (70,), options=GROUPED),
    Case("experts-many", 300, 128, (144,), options=GROUPED | {"biases": (None,)}),
    Case("experts-many-blockwise", 260, 144, (32,), options=using("blockwise", **GROUPED)),
    Case("experts-odd-gated", 9, 33, (5, 5), F32, GROUPED | GATE),
    Case("experts-unsorted", 3, 144, (130,), options=using("blockwise", experts=4)),
    Case("experts-nvfp4", 9, 64, (70,), options=using("nvfp4", **GROUPED)),
]
