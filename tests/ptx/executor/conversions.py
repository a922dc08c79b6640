"""`cvt`, whose first type is the result's and whose second is the operand's."""

import numpy as np

from tests.ptx.executor.bits import packing
from tests.ptx.executor.decoding import Table, copying, elementwise, reach_of
from tests.ptx.executor.numbers import FLOATS, element_of, unpacked

TABLE = Table()
_INTEGER = r"[us](?:8|16|32|64)"


@TABLE.handles(rf"cvt\.(?P<to>{_INTEGER})\.(?P<type>{_INTEGER})")
def _between_integers(op, target, source):
    """Reading and writing a register already cut and extend its value as the types say."""
    return copying(op.target(target, op["to"]), op.source(source))


@TABLE.handles(r"cvt\.rn\.(?P<to>f32|f16|bf16)\.(?P<type>[us](?:8|16|32))")
def _from_integer(op, target, source):
    def convert(values):
        return FLOATS[op["to"]].encode(values.astype(np.float64))

    return elementwise(convert, op.target(target, op["to"]), op.source(source))


@TABLE.handles(r"cvt\.(?P<to>f32)\.(?P<type>f16|bf16)")
@TABLE.handles(r"cvt(?:\.rn)?\.(?P<to>f16|bf16)\.(?P<type>f16|bf16)")
@TABLE.handles(r"cvt\.(?:rn|(?P<toward_zero>rz))\.(?P<to>f16|bf16)\.(?P<type>f32)")
@TABLE.handles(r"cvt\.rn\.(?P<to>f16x2|bf16x2)\.(?P<type>e4m3x2)")
@TABLE.handles(r"cvt\.rn\.(?P<saturate>satfinite)\.(?P<to>e4m3x2)\.(?P<type>f16x2)")
def _between_floats(op, target, source):
    return _converting(op, target, op.source(source), op["type"])


@TABLE.handles(r"cvt\.(?:rn|(?P<toward_zero>rz))\.(?P<to>f16x2|bf16x2)\.(?P<type>f32)")
@TABLE.handles(r"cvt\.rn\.(?P<saturate>satfinite)\.(?P<to>e4m3x2)\.(?P<type>f32)")
def _to_pair(op, target, high, low):
    pair = op.target("_", "f32x2")
    pack = packing(pair, [op.source(low), op.source(high)])
    convert = _converting(op, target, pair, "f32x2")

    def execute(program):
        pack(program)
        convert(program)

    return execute


def _converting(op, target, source, source_type):
    target, format = op.target(target, op["to"]), FLOATS[element_of(op["to"])]
    toward_zero, saturate = op.modifiers.get("toward_zero"), op.modifiers.get("saturate")

    def convert(bits):
        return format.encode(unpacked(bits, source_type), toward_zero, saturate).view(target.dtype)

    return elementwise(convert, target, source, reach=reach_of(source_type))


@TABLE.handles(r"cvta\.(?:param|global|to\.global)\.(?P<type>u64)")
def _to_generic_address(op, target, source):
    """Parameters and global memory have addresses that differ anyway."""
    return copying(op.target(target), op.source(source))
