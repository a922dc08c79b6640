"""Corrections that make Triton's CPU interpreter treat narrow floats as a GPU does.

As shipped, it mis-rounds casts whose mantissa carries, and multiplies bf16 bit patterns as
integers. A correct FP8 kernel then lands several percent off.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

FORMATS = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e4b8: torch.float8_e4m3fnuz,
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def recode(data, source, target, rounding=None):
    """Raw bits of one format to raw bits of another: nearest even, and saturating for FP8."""
    source, target = FORMATS[source], FORMATS[target]
    raw = np.frombuffer(np.asarray(data).tobytes(), np.uint8).copy()
    values = torch.from_numpy(raw).view(source).float()
    if target.itemsize == 1:
        limit = torch.finfo(target).max
        values = values.clamp(-limit, limit)
    encoded = values.to(target).view(torch.uint8).numpy()
    return encoded.view(f"u{target.itemsize}").reshape(np.shape(data))


def correct():
    builder = interpreter.InterpreterBuilder
    dot, patch_tensor = builder.create_dot, interpreter._patch_lang_tensor

    def widened(operand):
        values = recode(operand.data, operand.dtype.scalar, tl.float32).view(np.float32)
        return interpreter.TensorHandle(values, tl.float32)

    def dot_scaled(self, a, a_scale, _a_format, b, b_scale, _b_format, _fast, _a, _b, total):
        """Triton 3.6 has none, and later versions take only e8m0 scales."""

        def decoded(codes, scales):
            if scales.dtype.scalar == tl.uint8:
                exponents = scales.data.astype(np.int32)
                sizes = np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127)).repeat(32, -1)
            else:
                sizes = widened(scales).data.repeat(16, -1)
            if codes.shape == sizes.shape:
                return recode(codes, tl.float8e4nv, tl.float32).view(np.float32) * sizes
            nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
            return E2M1[nibbles & 7] * np.where(nibbles & 8, -1, 1) * sizes

        product = decoded(a.data, a_scale) @ decoded(b.data.T, b_scale).T
        return interpreter.TensorHandle(total.data + product.astype(np.float32), tl.float32)

    def index_scalars(tensor, scope):  # NumPy 2.4 refuses int() of a one-element array.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.flat[0]))

    tl.float8e4b8.to_ir = lambda builder: tl.float8e4b8  # Triton 3.6 has no entry for fnuz.
    builder.create_dot_scaled = dot_scaled
    interpreter._convert_float = recode
    interpreter._patch_lang_tensor = index_scalars
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)


def reorder_programs(monkeypatch, seed):
    """Run each launch's programs in a seeded random order."""
    builder = interpreter.InterpreterBuilder
    select = builder.set_grid_idx

    def shuffled(self, x, y, z):
        select(self, int(np.random.default_rng(seed).permutation(self.grid_dim[0])[x]), y, z)

    monkeypatch.setattr(builder, "set_grid_idx", shuffled)
