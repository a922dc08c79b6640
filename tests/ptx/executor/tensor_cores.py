"""Matrix products: `mma` by one warp, and sm_90's asynchronous `wgmma` by a group of four.

A warp computes 16 rows of the result, and an operand's rows are always 32 bytes long. Matrices are
spread over the registers of a warp: each four lanes, a *quad*, share a row of every eight.
Sums are made in float64, and rounded once for each instruction.
"""

import numpy as np

from tests.ptx.executor.decoding import Table, do_nothing
from tests.ptx.executor.faults import Unsupported
from tests.ptx.executor.groups import committing, waiting
from tests.ptx.executor.numbers import E2M1_VALUES, E4M3_VALUES, E8M0_VALUES, F32, unpacked
from tests.ptx.executor.shared_memory import SEVERAL, swizzled
from tests.ptx.executor.threads import WARP

TABLE = Table()
_ROW_BYTES = 32
_GROUP = 4  # warps
_SCALES = {"ue8m0": E8M0_VALUES, "ue4m3": np.abs(E4M3_VALUES)}


def _values(rows, type_name):
    """The numbers in rows of bytes."""
    if type_name == "s8":
        return rows.view(np.int8).astype(np.float64)
    if type_name == "e2m1":
        return E2M1_VALUES[np.stack([rows & 15, rows >> 4], -1)].reshape(*rows.shape[:-1], -1)
    return unpacked(rows, type_name)


def _from_registers(threads, registers):
    """An operand as [warp, row, byte]. Four registers make 16 rows, and two make 8."""
    words = np.stack([threads.read(register) for register in registers])
    words = words.reshape(2, len(registers) // 2, -1, 8, 4)  # half of K, eight, warp, quad, lane
    rows = np.ascontiguousarray(words.transpose(2, 1, 3, 0, 4)).view(np.uint8)
    return rows.reshape(len(rows), -1, _ROW_BYTES)


def _accumulated(left, right, addends, type_name):
    """The bits of `left @ right.T + addends`, with a row for each register of the result."""
    product = left @ right.swapaxes(1, 2)
    # Each four registers hold 8 columns: two neighbours in a quad's row, and the two 8 rows below.
    product = product.reshape(len(product), 2, 8, -1, 4, 2)  # warp, eight, quad, block, lane, pair
    product = product.transpose(3, 1, 5, 0, 2, 4).reshape(addends.shape)
    if type_name == "f32":
        return F32.encode(product + F32.decode(addends))
    total = product + addends.view(np.int32)
    if np.abs(total).max() >= 2**31:
        raise Unsupported("an integer sum overflows")
    return total.astype(np.int32).view(np.uint32)


def _mma(op, targets, left, right, addends, scales=None):
    """`scales` has a function for each operand, from `Threads` to its block scales."""
    targets, addends = op.targets(targets, "b32"), op.sources(addends, "b32")
    operands = op.sources(left, "b32"), op.sources(right, "b32")

    def execute(program):
        threads = program.threads
        threads.require_whole_warps()
        values = [_values(_from_registers(threads, part), op["type"]) for part in operands]
        for operand, read_scales in zip(values, scales or (), strict=False):
            factors = read_scales(threads)
            operand *= factors.repeat(operand.shape[2] // factors.shape[2], 2)
        old = np.stack([threads.read(addend) for addend in addends])
        for target, bits in zip(targets, _accumulated(*values, old, op["sum"]), strict=True):
            threads.write(target, bits)

    return execute


_MMA = r"mma\.sync\.aligned\.m16n8k{}\.row\.col"
_TWICE = r"(?P<type>{})\.(?P=type)"


@TABLE.handles(_MMA.format(16) + rf"\.(?P<sum>f32)\.{_TWICE.format('f16|bf16')}\.f32")
@TABLE.handles(_MMA.format(32) + rf"\.(?P<sum>f32)\.{_TWICE.format('e4m3')}\.f32")
@TABLE.handles(_MMA.format(32) + rf"(?:\.satfinite)?\.(?P<sum>s32)\.{_TWICE.format('s8')}\.s32")
def _plain_mma(op, targets, left, right, addends):
    return _mma(op, targets, left, right, addends)


def _scale_reader(op, register, selectors, rows):
    """Block scales as [warp, row, block]. `selectors` name the first byte, and a quad's lanes."""
    register, blocks, lanes = op.source(register, "b32"), int(op["blocks"]), rows // 8
    byte, choice = selectors.strip("{}").split(",")
    byte = op.literal(byte, range(0, 4, blocks))
    lane = op.literal(choice, range(4 // lanes)) * lanes

    def read(threads):
        codes = threads.read(register).view(np.uint8).reshape(-1, 8, 4, 4)  # warp, quad, lane, byte
        codes = codes[:, :, lane : lane + lanes, byte : byte + blocks]
        return _SCALES[op["scale"]][codes.swapaxes(1, 2).reshape(-1, rows, blocks)]

    return read


def _scaled(K, kind, blocks, code, scale):
    return (
        rf"{_MMA.format(K)}\.kind::{kind}\.block_scale\.scale_vec::(?P<blocks>{blocks})X"
        rf"\.(?P<sum>f32)\.{_TWICE.format(code)}\.f32\.(?P<scale>{scale})"
    )


@TABLE.handles(_scaled(32, "mxf8f6f4", 1, "e4m3", "ue8m0"))
@TABLE.handles(_scaled(64, "mxf4nvf4", 2, "e2m1", "ue8m0"))
@TABLE.handles(_scaled(64, "mxf4nvf4", 4, "e2m1", "ue4m3"))
def _scaled_mma(op, targets, left, right, addends, left_scales, left_at, right_scales, right_at):
    read_left = _scale_reader(op, left_scales, left_at, rows=16)
    read_right = _scale_reader(op, right_scales, right_at, rows=8)
    return _mma(op, targets, left, right, addends, (read_left, read_right))


def _described_bytes(descriptor, rows):
    """The indices in shared memory of an operand, whose layout is packed into 64 bits."""
    start, half_stride, eight_stride = ((descriptor >> at & 0x3FFF) * 16 for at in (0, 16, 32))
    swizzle = (0, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Unsupported("a descriptor has a base offset")
    eight, row = np.divmod(np.arange(rows)[:, None], 8)
    byte = np.arange(_ROW_BYTES)
    if swizzle:
        return swizzled(start + eight * eight_stride + row * swizzle + byte, swizzle)
    return start + eight * eight_stride + row * 16 + byte // 16 * half_stride + byte % 16


def _from_shared_memory(program, descriptor, rows):
    """An operand as [group of warps, row, byte]. It stays in use until the product's wait."""
    by_group = program.threads.read(descriptor).reshape(-1, _GROUP * WARP)
    if (by_group != by_group[:, :1]).any():
        raise Unsupported("the threads of a wgmma differ in a descriptor")
    indices = np.concatenate([_described_bytes(bits, rows) for bits in by_group[:, 0].tolist()])
    program.products.begin(lambda: program.shared.give_back(indices, SEVERAL))
    return program.shared.borrow(indices, SEVERAL).reshape(-1, rows, _ROW_BYTES)


def _deliver_later(program, registers, rows):
    """Until the wait, only another `wgmma` may use these registers."""
    threads = program.threads
    results = dict(zip((register.key for register in registers), rows, strict=True))
    threads.in_flight.update(results)

    def finish():
        for key, bits in results.items():
            if threads.in_flight[key] is bits:  # Otherwise a later product has taken it over.
                threads.values[key] = threads.in_flight.pop(key)
                threads.marks.pop(key, None)

    program.products.begin(finish)


_WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)k"


@TABLE.handles(_WGMMA + rf"16\.(?P<sum>f32)\.{_TWICE.format('f16|bf16')}")
@TABLE.handles(_WGMMA + rf"32\.(?P<sum>f32)\.{_TWICE.format('e4m3')}")
@TABLE.handles(_WGMMA + rf"32(?:\.satfinite)?\.(?P<sum>s32)\.{_TWICE.format('s8')}(?:\.satfinite)?")
def _wgmma(op, totals, left, right, adds, *options):
    """`adds` says whether the old totals count. The left operand may be in registers."""
    for sign in options[:2]:
        op.literal(sign, allowed=[1])
    for is_transposed in options[2:]:
        op.literal(is_transposed, allowed=[0])
    in_registers = left.startswith("{")
    left = op.sources(left, "b32") if in_registers else op.source(left, "b64")
    right, adds = op.source(right, "b64"), op.source(adds, "pred")
    totals = op.targets(totals, "b32")

    def execute(program):
        threads = program.threads
        threads.require_everyone()
        if in_registers:
            lefts = _from_registers(threads, left)
        else:
            lefts = _from_shared_memory(program, left, 64).reshape(-1, 16, _ROW_BYTES)
        rights = _values(_from_shared_memory(program, right, int(op["columns"])), op["type"])
        old = np.zeros((len(totals), threads.count), np.uint32)
        if threads.read_uniform(adds):
            for row, total in zip(old, totals, strict=True):
                running = total.key in threads.in_flight
                row[:] = threads.in_flight[total.key] if running else threads.read(total)
        new = _accumulated(_values(lefts, op["type"]), rights.repeat(_GROUP, 0), old, op["sum"])
        _deliver_later(program, totals, new)

    return execute


@TABLE.handles(r"wgmma\.fence\.sync\.aligned")
def _fence(op):
    """It orders ordinary uses of registers before a `wgmma`. Here they are in order anyway."""
    return do_nothing


@TABLE.handles(r"wgmma\.commit_group\.sync\.aligned")
def _commit(op):
    return committing("products")


@TABLE.handles(r"wgmma\.wait_group\.sync\.aligned")
def _wait(op, most_left):
    return waiting("products", op.literal(most_left))
