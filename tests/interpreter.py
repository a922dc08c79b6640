"""Corrections that make Triton's CPU interpreter treat narrow floats as a GPU does.

As shipped, it mis-rounds casts whose mantissa carries, and multiplies bf16 bit patterns as
integers. A correct FP8 kernel then lands several percent off.
"""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic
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


def run_ptx(asm, registers):
    def permute(a, b, selector):
        """Each nibble picks a byte of `b:a`, or with its top bit that byte's sign."""
        result = np.uint32(0)
        for at in range(4):
            nibble = selector >> 4 * at & 15
            byte = np.where(nibble & 4, b, a) >> 8 * (nibble & 3) & 255
            result = result | np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * at
        return result

    def fma(dtype, *words):
        halves = (np.broadcast_to(x, words[0].shape).copy().view(np.int16) for x in words)
        a, b, c = (torch.from_numpy(each).view(dtype).double() for each in halves)
        return (a * b + c).to(dtype).view(torch.int16).numpy().view(np.uint32)

    def logic(a, b, c, table):
        """The three inputs' bits, with `a` highest, number a bit of the table."""
        rows = ((a >> i & 1) * 4 + (b >> i & 1) * 2 + (c >> i & 1) for i in range(32))
        return sum((table >> row & 1) << i for i, row in enumerate(rows))

    operations = {
        "mov.b32": lambda a: a,
        "prmt.b32": permute,
        "shl.b32": np.left_shift,
        "shr.u32": np.right_shift,
        "and.b32": np.bitwise_and,
        "lop3.b32": logic,
        "fma.rn.f16x2": functools.partial(fma, torch.float16),
        "fma.rn.bf16x2": functools.partial(fma, torch.bfloat16),
    }
    for statement in asm.strip("{ ;}").split(";")[1:]:
        name, target, *sources = statement.replace(",", " ").split()
        values = [np.uint32(x) if x.isdigit() else registers[x] for x in sources]
        registers[target] = operations[name](*values)
    return registers


def correct():
    builder = interpreter.InterpreterBuilder
    dot, patch_tensor = builder.create_dot, interpreter._patch_lang_tensor

    def widened(operand):
        if operand.dtype.scalar.is_int():
            return operand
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

    def inline_asm(asm, constraints, args, dtype, is_pure, pack, **_):
        """Runs the few PTX instructions of the packed decode. A prefetch does nothing."""
        asm, source = getattr(asm, "value", asm), args[0]
        if asm.startswith("prefetch"):
            return source
        # Each run of the assembly takes `pack` elements of every operand, in 32-bit registers.
        groups = [np.ascontiguousarray(x.handle.data).reshape(-1, pack) for x in args]
        operands = np.concatenate([group.view(np.uint32) for group in groups], 1).T
        results = constraints.count("=")
        registers = run_ptx(asm, {f"${results + at}": words for at, words in enumerate(operands)})
        words = np.stack([registers[f"${at}"] for at in range(results)], -1)
        bits = words.view(f"u{dtype.primitive_bitwidth // 8}")
        handle = interpreter.TensorHandle(bits.reshape(source.handle.data.shape), dtype)
        if dtype == tl.float16:
            handle.data = handle.data.view(np.float16)
        return tl.tensor(handle, tl.block_type(dtype, source.shape))

    def index_scalars(tensor, scope):  # NumPy 2.4 refuses int() of a one-element array.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.flat[0]))

    def with_constant_formats(self, a, a_scale, a_format, b, b_scale, b_format, *rest):
        """Triton 3.6 expects the constants that its compiler makes of strings."""
        a_format, b_format = tl.constexpr(a_format), tl.constexpr(b_format)
        return check_scaled(self, a, a_scale, a_format, b, b_scale, b_format, *rest)

    if triton.__version__.startswith("3.6"):
        check_scaled, TritonSemantic.dot_scaled = TritonSemantic.dot_scaled, with_constant_formats
    tl.float8e4b8.to_ir = lambda builder: tl.float8e4b8  # Triton 3.6 has no entry for fnuz.
    tl.inline_asm_elementwise = inline_asm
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
