"""A kernel, decoded. An unknown instruction fails here, even if no program would reach it."""

from collections.abc import Callable
from typing import NamedTuple

from tests.ptx.executor import (
    accesses,
    bits,
    control,
    conversions,
    copies,
    floats,
    integers,
    mbarriers,
    tensor_cores,
    tma,
    warps,
)
from tests.ptx.executor.decoding import Decoder, Table
from tests.ptx.executor.faults import Unsupported
from tests.ptx.executor.parsing import parse
from tests.ptx.executor.threads import Operand

_MODULES = (bits, integers, floats, conversions, accesses, control, warps, tensor_cores)
_INSTRUCTIONS = Table(*(module.TABLE for module in (*_MODULES, copies, mbarriers, tma)))


class Step(NamedTuple):
    execute: Callable
    guard: Operand | None
    negated: bool


class Kernel:
    def __init__(self, ptx):
        self.parameters, shared_name, self.threads, self.instructions = parse(ptx)
        self.symbols = {
            name: index * accesses.PARAMETER_STRIDE for index, name in enumerate(self.parameters)
        }
        self.symbols[shared_name] = 0
        self.constants = {}  # Each is held like a register.
        self.steps = [self._decode(instruction) for instruction in self.instructions]

    def _decode(self, instruction):
        try:
            handler, modifiers = _INSTRUCTIONS.find(instruction.opcode, len(instruction.operands))
            decoder = Decoder(self, instruction, modifiers)
            execute = handler(decoder, *instruction.operands)
            if instruction.guard is None:
                return Step(execute, None, False)
            guard = decoder.source(instruction.guard.removeprefix("!"), "pred")
            return Step(execute, guard, instruction.guard.startswith("!"))
        except Unsupported as fault:
            raise Unsupported(f"{fault}, in line {instruction.line}: {instruction.text}") from None
