"""Problems that between them reach every variant of the kernels."""

from dataclasses import dataclass, field

import torch

from fp8_fx.problem import E4M3, Problem, bucket
from fp8_fx.schemes import Setting

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
WEIGHT_ONLY = Setting("weight_only")


@dataclass
class Case:
    name: str
    tokens: int
    depth: int
    widths: tuple
    dtype: torch.dtype = BF16
    options: dict = field(default_factory=dict)

    @property
    def problem(self):
        options = {"input_dtype": self.dtype, "biases": (self.dtype,) * len(self.widths)}
        return Problem(
            bucket(self.tokens), self.depth, self.widths, dtype=self.dtype, **options | self.options
        )

    def __str__(self):
        return self.name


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
    Case("e4m3-input-few", 3, 256, (64,), options={"input_dtype": E4M3}),
    Case("e4m3-input-many", 140, 144, (272,), F32, {"input_dtype": E4M3}),
    Case("weight-only-decode", 1, 2048, (70,), options={"setting": WEIGHT_ONLY}),
    Case("weight-only-odd", 5, 17, (15,), F32, {"setting": WEIGHT_ONLY}),
    Case("weight-only-siblings", 140, 128, (136, 24), F16, {"setting": WEIGHT_ONLY}),
    Case("weight-only-gated", 130, 80, (72, 72), options=GATE | {"setting": WEIGHT_ONLY}),
]
