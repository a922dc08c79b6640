"""The registers of a program's threads, and which threads execute the current instruction."""

from typing import NamedTuple

import numpy as np

from tests.ptx.executor.faults import MissingWait, Uninitialized, Unsupported

WARP = 32


class Operand(NamedTuple):
    key: str
    dtype: np.dtype  # as the instruction sees it
    storage: np.dtype  # of the register, which may be wider

    @property
    def name(self):
        return self.key.partition("#")[0]

    def stored(self, values):
        """Cut to the instruction's type, and then extended to the register's width."""
        return values.astype(self.dtype, copy=False).astype(self.storage, copy=False)


class Address(NamedTuple):
    base: Operand
    offset: int


def spoiled(mask, dtype):
    """Marks on all bits, where `mask` holds."""
    return mask * ~np.zeros((), dtype)


class Threads:
    """Arrays in `values` are replaced and never changed, so registers may share one.

    Compilers freely compute with registers that were never written, and drop the results. So each
    undefined bit has a mark that arithmetic passes on, and it is a fault when one has an effect.
    """

    def __init__(self, count, values, products):
        self.count, self.values = count, values
        self.products = products  # the `Groups` of running `wgmma`s
        self.warps, self.lanes = np.divmod(np.arange(count), WARP)
        self.marks = {}  # only for the registers that have any
        self.in_flight = {}  # the values that a running `wgmma` will leave in registers
        self.activate(np.ones(count, bool))

    def activate(self, mask):
        self.active, self.everyone = mask, bool(mask.all())

    @property
    def active_warps(self):
        """The warp of each active thread."""
        return self.warps[self.active]

    def require_everyone(self):
        if not self.everyone:
            raise Unsupported("only some of the program's threads execute this")

    def require_whole_warps(self):
        by_warp = self.active.reshape(-1, WARP)
        if not self.everyone and (by_warp != by_warp[:, :1]).any():
            raise Unsupported("only some of a warp's threads execute this")

    def peek(self, operand):
        """Each thread's value, whether it is defined or not."""
        self._require_settled(operand)
        if operand.key not in self.values:
            self.values[operand.key] = np.zeros(self.count, operand.storage)
            self.marks[operand.key] = ~self.values[operand.key]
        return self.values[operand.key].astype(operand.dtype, copy=False)

    def marks_of(self, operand):
        """The undefined bits of what `peek` has returned."""
        marks = self.marks.get(operand.key)
        return np.zeros(self.count, operand.dtype) if marks is None else marks.astype(operand.dtype)

    def read(self, operand):
        """Each thread's value, which the active ones must have defined."""
        values = self.peek(operand)
        if operand.key in self.marks and self.marks_of(operand)[self.active].any():
            raise Uninitialized(f"{operand.name} comes from a register that was never written")
        return values

    def read_uniform(self, operand):
        """The one value that all active threads hold."""
        values = self.read(operand)[self.active]
        if (values != values[0]).any():
            raise Unsupported(f"threads differ in {operand.name}")
        return int(values[0])

    def addresses(self, address):
        """One for each active thread."""
        base = self.read(address.base)[self.active]
        return (base + np.int64(address.offset).astype(base.dtype)).astype(np.int64)

    def write(self, operand, values, marks=None):
        """`values` has one for each thread, and the active threads take theirs."""
        self._require_settled(operand)
        values = operand.stored(values)
        marks = None if marks is None else operand.stored(marks)
        if not self.everyone:
            whole = Operand(operand.key, operand.storage, operand.storage)
            values = np.where(self.active, values, self.peek(whole))
            marks = np.where(self.active, False if marks is None else marks, self.marks_of(whole))
        self.values[operand.key] = values
        if marks is not None and marks.any():
            self.marks[operand.key] = marks
        else:
            self.marks.pop(operand.key, None)

    def write_active(self, operand, values):
        """`values` has one for each active thread."""
        spread = np.zeros(self.count, operand.dtype)
        spread[self.active] = values
        self.write(operand, spread)

    def _require_settled(self, operand):
        if operand.key not in self.in_flight:
            return
        if not self.products.open:
            raise MissingWait(f"{operand.name} is the accumulator of a running wgmma")
        # For `max_num_imprecise_acc`, Triton adds up products that it has not even committed.
        # It relies on the assembler, which reports that it puts a wait there.
        self.products.finish_all()
