"""Single instructions, on operands that tell each from its near relatives."""

import math

import numpy as np
import pytest

from tests.ptx.executor_tests.snippets import result_of


def bits(value):
    return int(np.float32(value).view(np.uint32))


def f32(value):
    return f"0f{bits(value):08X}"


NAN, CANONICAL_NAN = f32(math.nan), 0x7FFFFFFF
HIGH_WORD = "mov.b64 {_, %r0}, %d0;"
HALF_WORD = "cvt.u32.u16 %r0, %h0;"
TRUTH = "selp.b32 %r0, 1, 0, %p0;"

INTEGERS = {
    "add.s32 %r0, 0x7FFFFFFF, 1;": 0x80000000,
    "sub.u32 %r0, 1, 2;": -1,
    "add.s16x2 %r0, 0x0001FFFF, 0x00020001;": 0x00030000,
    "mul.lo.s32 %r0, -3, 5;": -15,
    "mul.hi.s32 %r0, -3, 5;": -1,
    "mul.hi.u32 %r0, -3, 5;": 4,
    f"mul.wide.s32 %d0, -3, 5; {HIGH_WORD}": -1,
    f"mad.wide.u32 %d0, 0x80000000, 4, 0x100000000; {HIGH_WORD}": 3,
    "mad.lo.s32 %r0, 3, 5, -1;": 14,
    "div.s32 %r0, -7, 2;": -3,
    "rem.s32 %r0, -7, 2;": -1,
    "div.u32 %r0, -7, 2;": 0x7FFFFFFC,
    "min.s32 %r0, -1, 1;": -1,
    "min.u32 %r0, -1, 1;": 1,
    "max.relu.s32 %r0, -5, -2;": 0,
    "neg.s32 %r0, 4;": -4,
    "abs.s32 %r0, -4;": 4,
    f"setp.lt.s32 %p0, -1, 0; {TRUTH}": 1,
    f"setp.lt.u32 %p0, -1, 0; {TRUTH}": 0,
    f"setp.ne.b64 %p0, 0x100000000, 0; {TRUTH}": 1,
    "mov.b32 %r1, 0x180; cvt.s32.s8 %r0, %r1;": -128,
    f"mov.b32 %r1, -2; cvt.s64.s32 %d0, %r1; {HIGH_WORD}": -1,
    f"mov.b32 %r1, -2; cvt.u64.u32 %d0, %r1; {HIGH_WORD}": 0,
}
BITS = {
    "and.b32 %r0, 12, 10;": 8,
    "or.b32 %r0, 12, 10;": 14,
    "xor.b32 %r0, 12, 10;": 6,
    "not.b32 %r0, 0;": -1,
    f"mov.pred %p1, -1; not.pred %p0, %p1; {TRUTH}": 0,
    "lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 234;": 234,
    "shl.b32 %r0, 3, 31;": 0x80000000,
    "shl.b32 %r0, 3, 32;": 0,
    "shr.s32 %r0, -8, 1;": -4,
    "shr.s32 %r0, -8, 70;": -1,
    "shr.u32 %r0, -8, 28;": 15,
    f"shr.s16 %h0, -8, 1; {HALF_WORD}": 0xFFFC,
    "shf.l.wrap.b32 %r0, 0xA0000000, 1, 36;": 0x1A,
    "shf.r.clamp.b32 %r0, 5, 7, 36;": 7,
    "bfe.u32 %r0, 0xABCD, 4, 8;": 0xBC,
    "bfe.s32 %r0, 0xABCD, 4, 8;": 0xFFFFFFBC,
    "bfi.b32 %r0, 0x1EF, 0xABCD, 4, 8;": 0xAEFD,
    "popc.b32 %r0, 0xF0F1;": 9,
    "prmt.b32 %r0, 0x33221100, 0x77665544, 0x0527U;": 0x00552277,
    "prmt.b32 %r0, 0x7F80, 0, 0x9180;": 0x007FFF80,
    "mov.b16 %h0, 1; mov.b16 %h1, 2; mov.b32 %r0, {%h0, %h1};": 0x20001,
}
FLOATS = {
    f"add.f32 %r0, {f32(1)}, {f32(2**-24)};": bits(1),
    f"sub.rn.f32 %r0, {f32(1)}, {f32(3)};": bits(-2),
    f"mul.f32 %r0, {f32(2**-126)}, {f32(0.5)};": bits(2**-127),
    f"mul.ftz.f32 %r0, {f32(2**-126)}, {f32(-0.5)};": bits(-0.0),
    f"mul.f32 %r0, {f32(math.inf)}, {f32(0)};": CANONICAL_NAN,
    f"fma.rn.f32 %r0, {f32(1 + 2**-23)}, {f32(1 - 2**-23)}, {f32(-1)};": bits(-(2**-46)),
    f"div.rn.f32 %r0, {f32(1)}, {f32(3)};": bits(1 / 3),
    f"sqrt.rn.f32 %r0, {f32(2)};": bits(2**0.5),
    f"rsqrt.approx.f32 %r0, {f32(4)};": bits(0.5),
    f"rcp.rn.f32 %r0, {f32(4)};": bits(0.25),
    f"ex2.approx.f32 %r0, {f32(-3)};": bits(0.125),
    f"neg.f32 %r0, {f32(0)};": bits(-0.0),
    f"abs.f32 %r0, {f32(-2)};": bits(2),
    f"max.f32 %r0, {NAN}, {f32(-2)};": bits(-2),
    f"min.f32 %r0, {f32(2)}, {NAN};": bits(2),
    f"min.NaN.f32 %r0, {NAN}, {f32(-2)};": CANONICAL_NAN,
    f"min.f32 %r0, {f32(0)}, {f32(-0.0)};": bits(-0.0),
    f"max.f32 %r0, {f32(-0.0)}, {f32(0)};": bits(0),
    f"min.xorsign.abs.f32 %r0, {f32(-200)}, {f32(127)};": bits(-127),
    "mul.f16x2 %r0, 0x3C004000, 0x42004400;": 0x42004800,  # (2, 1) × (4, 3)
    "fma.rn.bf16x2 %r0, 0x3F804000, 0x40404080, 0x3F808000;": 0x40804100,  # and then + (-0, 1)
    f"mov.b64 %d1, {{{f32(1)}, {f32(3)}}}; add.f32x2 %d0, %d1, %d1; {HIGH_WORD}": bits(6),
    f"mov.b16 %h0, 0x3C00; add.rn.f32.f16 %r0, %h0, {f32(2**-20)};": bits(1 + 2**-20),
    f"setp.le.f32 %p0, {f32(1)}, {f32(1)}; {TRUTH}": 1,
    f"setp.ne.f32 %p0, {NAN}, {f32(1)}; {TRUTH}": 0,
    f"setp.neu.f32 %p0, {NAN}, {f32(1)}; {TRUTH}": 1,
    f"setp.nan.f32 %p0, {f32(1)}, {NAN}; {TRUTH}": 1,
    f"setp.num.f32 %p0, {f32(1)}, {NAN}; {TRUTH}": 0,
}
CONVERSIONS = {
    "cvt.rn.f32.s32 %r0, -16777219;": bits(-16777220),
    "mov.b16 %h0, 0xC040; cvt.f32.bf16 %r0, %h0;": bits(-3),
    f"cvt.rn.f16.f32 %h0, {f32(1 + 3 * 2**-12)}; {HALF_WORD}": 0x3C01,
    f"cvt.rz.f16.f32 %h0, {f32(1 + 3 * 2**-12)}; {HALF_WORD}": 0x3C00,
    f"cvt.rn.bf16x2.f32 %r0, {f32(1)}, {f32(2)};": 0x3F804000,
    f"cvt.rn.satfinite.e4m3x2.f32 %h0, {f32(1000)}, {f32(-1.0625)}; {HALF_WORD}": 0x7EB8,
    f"cvt.rn.satfinite.e4m3x2.f16x2 %h0, 0x7E003C00; {HALF_WORD}": 0x7F38,
    "mov.b16 %h0, 0x3801; cvt.rn.f16x2.e4m3x2 %r0, %h0;": 0x3C001800,
}
RESULTS = INTEGERS | BITS | FLOATS | CONVERSIONS


@pytest.mark.parametrize("body", RESULTS)
def test_result(body):
    assert set(result_of(body).tolist()) == {RESULTS[body] % 2**32}
