"""Matrix products. Layouts are spelled out an element at a time, unlike the executor's."""

import numpy as np
import pytest
import torch

from tests.ptx.executor.faults import MissingWait, Race
from tests.ptx.executor_tests.snippets import loads, run, stores

E2M1_CODES = {0: 0, 1: 2, 2: 4, 3: 5, -1: 10, -2: 12, -3: 13}
DTYPES = {"f16": torch.half, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "s8": torch.int8}
TOTALS, LEFT, RIGHT = "{%r0, %r1, %r2, %r3}", "{%r4, %r5, %r6, %r7}", "{%r8, %r9}"


def whole_numbers(*shape):
    return torch.randint(-3, 4, shape).numpy()


def as_words(matrix, type_name):
    """Each row's 32 bytes, as eight words."""
    if type_name == "e2m1":
        codes = np.vectorize(E2M1_CODES.get)(matrix)
        return (codes[:, ::2] + 16 * codes[:, 1::2]).astype(np.uint8).view(np.uint32)
    return torch.from_numpy(matrix).to(DTYPES[type_name]).view(torch.uint32).numpy()


def left_fragments(words):
    fragments = np.zeros((2 * len(words), 4), np.uint32)
    for thread, register in np.ndindex(fragments.shape):
        warp, lane = divmod(thread, 32)
        row = 16 * warp + lane // 4 + 8 * (register % 2)
        fragments[thread, register] = words[row, lane % 4 + 4 * (register // 2)]
    return fragments


def right_fragments(words):
    return np.array([words[lane // 4, [lane % 4, lane % 4 + 4]] for lane in range(32)]).copy()


def total_fragments(matrix):
    fragments = np.zeros((2 * len(matrix), matrix.shape[1] // 2), matrix.dtype)
    for thread, register in np.ndindex(fragments.shape):
        warp, lane = divmod(thread, 32)
        row = 16 * warp + lane // 4 + 8 * (register // 2 % 2)
        column = 8 * (register // 4) + 2 * (lane % 4) + register % 2
        fragments[thread, register] = matrix[row, column]
    return fragments


def mma(instruction, type_name, left, right, addend, scales=None):
    arrays = {
        "total": total_fragments(addend),
        "left": left_fragments(as_words(left, type_name)),
        "right": right_fragments(as_words(right, type_name)),
        "scales": np.zeros((32, 8), np.uint8) if scales is None else scales,
    }
    body = loads("total", 0, 4) + loads("left", 4, 4) + loads("right", 8, 2)
    run(body + loads("scales", 10, 2) + instruction + stores("total", 0, 4), arrays)
    return arrays["total"]


@pytest.mark.parametrize(
    "K, sums, type_name",
    [(16, "f32", "f16"), (16, "f32", "bf16"), (32, "f32", "e4m3"), (32, "s32", "s8")],
)
def test_mma(K, sums, type_name):
    left, right = whole_numbers(16, K), whole_numbers(8, K)
    addend = whole_numbers(16, 8).astype(np.float32 if sums == "f32" else np.int32)
    opcode = f"mma.sync.aligned.m16n8k{K}.row.col.{sums}.{type_name}.{type_name}.{sums}"
    got = mma(f"{opcode} {TOTALS}, {LEFT}, {RIGHT}, {TOTALS};", type_name, left, right, addend)
    np.testing.assert_array_equal(got, total_fragments(left @ right.T + addend))


@pytest.mark.parametrize(
    "kind, type_name, scale_type, blocks, byte",
    [
        ("mxf8f6f4", "e4m3", "ue8m0", 1, 3),
        ("mxf4nvf4", "e2m1", "ue8m0", 2, 2),
        ("mxf4nvf4", "e2m1", "ue4m3", 4, 0),
    ],
)
@pytest.mark.parametrize("left_lanes, right_lane", [(0, 0), (1, 3)])
def test_block_scaled_mma(kind, type_name, scale_type, blocks, byte, left_lanes, right_lane):
    K = 64 if type_name == "e2m1" else 32
    left, right = whole_numbers(16, K), whole_numbers(8, K)
    left_powers, right_powers = whole_numbers(16, blocks), whole_numbers(8, blocks)
    one, octave = (127, 1) if scale_type == "ue8m0" else (0x38, 8)
    scales = np.full((32, 2, 4), 0xFF, np.uint8)  # NaN wherever it must not look
    for row, powers in enumerate(left_powers):
        lane = 4 * (row % 8) + 2 * left_lanes + row // 8
        scales[lane, 0, byte : byte + blocks] = one + octave * powers
    for column, powers in enumerate(right_powers):
        scales[4 * column + right_lane, 1, byte : byte + blocks] = one + octave * powers
    instruction = (
        f"mma.sync.aligned.m16n8k{K}.row.col.kind::{kind}.block_scale.scale_vec::{blocks}X"
        f".f32.{type_name}.{type_name}.f32.{scale_type} {TOTALS}, {LEFT}, {RIGHT}, {TOTALS},"
        f" %r10, {{{byte}, {left_lanes}}}, %r11, {{{byte}, {right_lane}}};"
    )
    got = mma(instruction, type_name, left, right, np.zeros((16, 8), np.float32), scales)
    left = left * 2.0 ** left_powers.repeat(K // blocks, 1)
    right = right * 2.0 ** right_powers.repeat(K // blocks, 1)
    np.testing.assert_array_equal(got, total_fragments(left @ right.T))


_PRODUCT = "wgmma.mma_async.sync.aligned.m64n16k32.f32.e4m3.e4m3 {%r0,%r1,%r2,%r3,%r4,%r5,%r6,%r7}"
_COMMIT = "wgmma.commit_group.sync.aligned;"
_WAIT = "wgmma.wait_group.sync.aligned"
# The same product twice: with the left operand in shared memory, and then in registers.
WGMMA = f"""
    shl.b32 %r9, %tid, 7;
    mov.b32 %r8, 0;
    fill: cvt.u64.u32 %d2, %r8; add.s64 %d2, %my_image, %d2; add.s32 %r14, %r9, %r8;
    ld.global.v4.b32 {{%r10, %r11, %r12, %r13}}, [%d2];
    st.shared.v4.b32 [%r14], {{%r10, %r11, %r12, %r13}};
    add.s32 %r8, %r8, 16; setp.lt.s32 %p0, %r8, 128; @%p0 bra fill;
    fence.proxy.async.shared::cta; bar.sync 0; // filled
    ld.global.v2.b64 {{%d0, %d1}}, [%descriptors]; {loads("left", 10, 4)}
    wgmma.fence.sync.aligned;
    {_PRODUCT}, %d0, %d1, 0, 1, 1; {_COMMIT}
    {_PRODUCT}, {{%r10, %r11, %r12, %r13}}, %d1, 1, 1, 1; {_COMMIT}
    {_WAIT} 0; {stores("total", 0, 8)} bar.sync 0; // finished
    st.shared.b32 [%mine], 0;
"""


def place_in_shared_memory(image, start, words, swizzle):
    """Returns the descriptor. Eights of rows lie 1,024 bytes apart, whatever they need."""
    for row, half in np.ndindex(len(words), 2):
        eight = start + row // 8 * 1024
        if swizzle:
            piece = half ^ (row % 8 * swizzle // 128)
            at = eight + row % 8 * swizzle + 16 * piece
        else:
            at = eight + 256 * half + row % 8 * 16
        image[at // 4 : at // 4 + 4] = words[row, 4 * half : 4 * half + 4]
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    return start // 16 | 256 // 16 << 16 | 1024 // 16 << 32 | mode << 62


def wgmma(body, swizzle=128):
    """What `body` computes, and the product of its operands."""
    left, right = whole_numbers(64, 32), whole_numbers(16, 32)
    image = np.full(4096, 0xFFFFFFFF, np.uint32)
    descriptors = [
        place_in_shared_memory(image, start, as_words(operand, "e4m3"), swizzle)
        for start, operand in [(0, left), (8192, right)]
    ]
    arrays = {
        "image": image.reshape(128, -1),
        "descriptors": np.array(descriptors, np.uint64),
        "left": left_fragments(as_words(left, "e4m3")),
        "total": np.zeros((128, 8), np.float32),
    }
    run(body, arrays, threads=128)
    return arrays["total"], total_fragments(left @ right.T)


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_wgmma(swizzle):
    got, product = wgmma(WGMMA, swizzle)
    np.testing.assert_array_equal(got, 2 * product)


def test_an_accumulator_that_is_used_before_its_commit_is_waited_for_as_the_assembler_does():
    got, product = wgmma(WGMMA.replace(_COMMIT, ""))
    np.testing.assert_array_equal(got, 2 * product)


@pytest.mark.parametrize(
    "old, new, fault, message",
    [
        (f"{_WAIT} 0;", f"{_WAIT} 1;", MissingWait, "accumulator"),
        (f"{_WAIT} 0;", f"mov.b32 %r0, 0; {_WAIT} 0;", MissingWait, "accumulator"),
        (f"{_WAIT} 0;", f"st.shared.b32 [%mine], 0; {_WAIT} 0;", MissingWait, "still reading"),
        ("fence.proxy.async.shared::cta;", "", Race, "no proxy fence"),
        ("bar.sync 0; // filled", "", Race, "a read of another warp's store"),
        ("bar.sync 0; // finished", "", Race, "what another warp reads"),
    ],
)
def test_faults_of_wgmma(old, new, fault, message):
    assert old in WGMMA
    with pytest.raises(fault, match=message):
        wgmma(WGMMA.replace(old, new))
