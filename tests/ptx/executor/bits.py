"""Instructions that move, pick and shift bits."""

import numpy as np

from tests.ptx.executor.decoding import Table, copying, elementwise
from tests.ptx.executor.numbers import width_of
from tests.ptx.executor.parsing import split_list

TABLE = Table()
_WORD = r"[bus](?:16|32|64)|f32"
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _joined(low, high):
    return high.astype(np.uint64) << 32 | low


@TABLE.handles(rf"mov\.(?P<type>pred|{_WORD})")
def _move(op, target, source):
    """A vector on either side stands for the parts of a word, the lowest first."""
    count = max(len(split_list(target)), len(split_list(source)))
    if count == 1:
        return copying(*op.targets(target), *op.sources(source))
    part = f"b{width_of(op['type']) // count}"
    if source.startswith("{"):
        return packing(op.target(target), op.sources(source, part))
    return _unpacking(op.targets(target, part), op.source(source))


def packing(word, parts):
    def join(*values):
        return np.stack(values, 1).view(word.dtype).ravel()

    return elementwise(join, word, *parts, moved=len(parts))


def _unpacking(parts, word):
    def columns(words):
        return words.view(parts[0].dtype).reshape(-1, len(parts)).T.copy()

    def execute(program):
        threads = program.threads
        values, marks = columns(threads.peek(word)), columns(threads.marks_of(word))
        for index, part in enumerate(parts):
            threads.write(part, values[index], marks[index])

    return execute


@TABLE.handles(rf"selp\.(?P<type>{_WORD})")
def _select(op, target, if_true, if_false, condition):
    def select(firsts, seconds, conditions):
        return np.where(conditions, firsts, seconds)

    sources = op.source(if_true), op.source(if_false), op.source(condition, "pred")
    return elementwise(select, op.target(target), *sources, moved=2)


@TABLE.handles(r"(?P<name>and|or|xor)\.(?P<type>pred|b16|b32|b64)")
def _logic(op, target, left, right):
    sources = op.source(left), op.source(right)
    reach = "ones" if op["name"] == "and" else "bit"
    return elementwise(_LOGIC[op["name"]], op.target(target), *sources, reach=reach)


@TABLE.handles(r"not\.(?P<type>pred|b16|b32|b64)")
def _not(op, target, source):
    return elementwise(np.invert, op.target(target), op.source(source), reach="bit")


@TABLE.handles(r"lop3\.(?P<type>b32)")
def _any_logic(op, target, first, second, third, truth_table):
    """Three input bits, the first highest, number the bit of the table that is the result."""
    true_rows = [row for row in range(8) if op.literal(truth_table) >> row & 1]

    def look_up(*inputs):
        result = np.zeros_like(inputs[0])
        for row in true_rows:
            terms = [x if row & bit else ~x for x, bit in zip(inputs, (4, 2, 1), strict=True)]
            result |= terms[0] & terms[1] & terms[2]
        return result

    sources = map(op.source, (first, second, third))
    return elementwise(look_up, op.target(target), *sources, reach="bit")


@TABLE.handles(r"(?P<name>shl)\.(?P<type>b(?:16|32|64))")
@TABLE.handles(r"(?P<name>shr)\.(?P<type>[bus](?:16|32|64))")
def _shift(op, target, source, amount):
    """As in PTX, NumPy's shift by the whole width leaves only zeros, or copies of the sign."""
    function = np.left_shift if op["name"] == "shl" else np.right_shift
    width = width_of(op["type"])

    def shift(values, amounts):
        return function(values, np.minimum(amounts, width).astype(values.dtype))

    sources = op.source(source), op.source(amount, "u32")
    return elementwise(shift, op.target(target), *sources, moved=1)


@TABLE.handles(r"shf\.(?P<direction>l|r)\.(?P<mode>wrap|clamp)\.(?P<type>b32)")
def _funnel_shift(op, target, low, high, amount):
    """Shift two words as one, and keep the word towards which they move."""

    def shift(lows, highs, amounts):
        amounts = amounts % 32 if op["mode"] == "wrap" else np.minimum(amounts, 32)
        both = _joined(lows, highs)
        return both << amounts >> 32 if op["direction"] == "l" else both >> amounts

    return elementwise(shift, op.target(target), *map(op.source, (low, high, amount)), moved=2)


@TABLE.handles(r"bfe\.(?P<type>[us](?:32|64))")
def _extract_field(op, target, source, start, length):
    width = width_of(op["type"])
    start = op.literal(start, range(width))
    length = op.literal(length, range(1, width - start + 1))

    def extract(values):  # On its way back down, a signed field extends its sign.
        return values << (width - start - length) >> (width - length)

    return elementwise(extract, op.target(target), op.source(source), moved=1)


@TABLE.handles(r"bfi\.(?P<type>b32|b64)")
def _insert_field(op, target, field, base, start, length):
    width = width_of(op["type"])
    start = op.literal(start, range(width))
    mask = ((1 << op.literal(length, range(width - start + 1))) - 1) << start

    def insert(fields, bases):
        return bases ^ ((bases ^ fields << start) & mask)

    return elementwise(insert, op.target(target), op.source(field), op.source(base), moved=2)


@TABLE.handles(r"prmt\.(?P<type>b32)")
def _permute_bytes(op, target, low, high, selector):
    """Each nibble picks one of eight bytes. Its top bit asks for that byte's sign instead."""

    def permute(lows, highs, selectors):
        nibbles = selectors[:, None] >> np.array([0, 4, 8, 12], np.uint32)
        picked = (_joined(lows, highs)[:, None] >> (nibbles & 7) * 8).astype(np.int8)
        return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32).ravel()

    return elementwise(permute, op.target(target), *map(op.source, (low, high, selector)), moved=2)


@TABLE.handles(r"popc\.(?P<type>b32|b64)")
def _count_ones(op, target, source):
    def count(values):
        return np.unpackbits(values.view(np.uint8)).reshape(len(values), -1).sum(1)

    return elementwise(count, op.target(target, "u32"), op.source(source))
