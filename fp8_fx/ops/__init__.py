"""The `torch.ops.fp8_fx` operators.

`linear` is what a rewritten graph shows. It checks its arguments, brings the gradient, and
decomposes into `launch`, the opaque op that Inductor's code calls. `quantize` decomposes into
ATen ops, so that Inductor can fuse it with whatever comes before. `add_rms_norm` is one kernel
for what follows an all-reduce.

A weight's codes must have been through `weights.packing.prepare`.
Graphs pass them as bytes, because `opcheck` cannot compare e4m3 tensors.
"""

from fp8_fx.ops.composite import linear, quantize
from fp8_fx.ops.dispatch import choices, describe, parse
from fp8_fx.ops.norm import add_rms_norm

__all__ = ["add_rms_norm", "choices", "describe", "linear", "parse", "quantize"]
