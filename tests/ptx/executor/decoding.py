"""How an instruction becomes a function of a program, once for all the times that it runs."""

import functools
import inspect
import re

import numpy as np

from tests.ptx.executor.faults import Unsupported
from tests.ptx.executor.numbers import DTYPES, width_of
from tests.ptx.executor.parsing import Register, split_list
from tests.ptx.executor.threads import Address, Operand, spoiled

SPECIAL_REGISTERS = ("%tid.x", "%laneid", "%ctaid.x", "%nctaid.x")
SHARED = r"shared(?:::cta)?"  # Two spellings of a program's own shared memory.
_INTEGER = re.compile(r"(-?(?:0|[1-9]\d*|0x[0-9a-fA-F]+))U?")
_FLOAT_BITS = re.compile(r"0[fF]([0-9a-fA-F]{8})")


class Table:
    """Handlers by pattern. A pattern must match a whole opcode, so no modifier goes unseen.

    A handler gets a `Decoder` and the text of each operand, and returns a function of a program.
    """

    def __init__(self, *tables):
        self.rows = [row for table in tables for row in table.rows]
        self.find = functools.cache(self._find)

    def handles(self, pattern):
        def register(handler):
            self.rows.append((re.compile(pattern), handler))
            return handler

        return register

    def _find(self, opcode, operand_count):
        """The handler, and the named groups of its pattern."""
        for pattern, handler in self.rows:
            if match := pattern.fullmatch(opcode):
                try:
                    inspect.signature(handler).bind("decoder", *range(operand_count))
                except TypeError:
                    raise Unsupported("unknown number of operands") from None
                return handler, match.groupdict()
        raise Unsupported("unknown instruction or modifier")


class Decoder:
    """One instruction's modifiers, as `op["type"]`, and the means to decode its operands."""

    def __init__(self, kernel, instruction, modifiers):
        self.kernel, self.names, self.modifiers = kernel, instruction.names, modifiers

    def __getitem__(self, name):
        return self.modifiers[name]

    def source(self, text, type_name=None):
        """A register or a constant. Its type is the instruction's, unless one is given."""
        type_name = type_name or self["type"]
        if text in self.names:
            return self.target(text, type_name)
        dtype = DTYPES[type_name]
        if text in SPECIAL_REGISTERS:
            return Operand(text, dtype, DTYPES["u32"])
        value, key = self._constant(text, type_name), f"{text}#{type_name}"
        if key not in self.kernel.constants:
            everywhere = np.full(self.kernel.threads, value % 2**64, np.uint64)
            self.kernel.constants[key] = everywhere.astype(dtype)
        return Operand(key, dtype, dtype)

    def target(self, text, type_name=None):
        type_name = type_name or self["type"]
        if text == "_":  # The result is dropped.
            return Operand(f"_#{type_name}", DTYPES[type_name], DTYPES[type_name])
        register = self.names.get(text)
        if not isinstance(register, Register) or register.type not in DTYPES:
            raise Unsupported(f"{text} is not a register of a known type")
        if width_of(register.type) < width_of(type_name):
            raise Unsupported(f"{text} is too narrow")
        return Operand(register.key, DTYPES[type_name], DTYPES[register.type])

    def sources(self, vector, type_name=None):
        return [self.source(text, type_name) for text in split_list(vector)]

    def targets(self, vector, type_name=None):
        return [self.target(text, type_name) for text in split_list(vector)]

    def address(self, text):
        """From "[%rd1+16]"."""
        base, _, offset = text.strip("[]").partition("+")
        register = self.names.get(base)
        width = width_of(register.type) if isinstance(register, Register) else 64
        return Address(self.source(base, f"u{width}"), self.literal(offset or "0"))

    def label(self, text):
        if not isinstance(self.names.get(text), int):
            raise Unsupported(f"{text} is not a label")
        return self.names[text]

    def literal(self, text, allowed=None):
        match = _INTEGER.fullmatch(text)
        if not match or (allowed and int(match[1], 0) not in allowed):
            raise Unsupported(f"unknown operand {text}")
        return int(match[1], 0)

    def _constant(self, text, type_name):
        if text in self.kernel.symbols:
            return self.kernel.symbols[text]
        if match := _FLOAT_BITS.fullmatch(text):
            return int(match[1], 16)
        if type_name == "f32":  # Here "1" would be a value, and not bits.
            raise Unsupported(f"unknown operand {text}")
        return self.literal(text)


def elementwise(function, target, *sources, moved=0, reach="word"):
    """An instruction in which each thread computes one result from its own operands.

    The bits of the first `moved` sources only change places, and take their marks along. An
    undefined bit of any other source spoils what it can `reach`: its "bit", "half" or "word". In
    an `and` it reaches only the "ones", because a defined zero decides the result.
    """
    keys = [source.key for source in sources]

    def marks_of_result(threads, values):
        marks = [threads.marks_of(source) for source in sources]
        result = np.zeros(threads.count, target.dtype)
        if moved:
            result |= function(*marks[:moved], *values[moved:]).astype(target.dtype)
        for bits in marks[moved:]:
            result |= _spread(bits, reach, target.dtype)
        if reach == "ones":
            result &= (values[0] | marks[0]) & (values[1] | marks[1])
        return result

    def execute(program):
        threads = program.threads
        values = [threads.peek(source) for source in sources]
        is_defined = threads.marks.keys().isdisjoint(keys)
        marks = None if is_defined else marks_of_result(threads, values)
        threads.write(target, function(*values), marks)

    return execute


def _spread(marks, reach, dtype):
    if reach == "half":
        halves = marks.view(f"u{marks.itemsize // 2}")
        return spoiled(halves != 0, f"u{dtype.itemsize // 2}").view(dtype)
    return spoiled(marks != 0, dtype) if reach == "word" else marks


def reach_of(type_name):
    return "half" if type_name.endswith("x2") else "word"


def copying(target, source):
    return elementwise(lambda values: values, target, source, moved=1)


def do_nothing(program):
    pass
