"""One program: where its threads are in the code, and whether it is going round in a circle."""

import numpy as np

from tests.ptx.executor.clocks import Clocks
from tests.ptx.executor.faults import Fault, Hang, MissingWait, Unsupported
from tests.ptx.executor.groups import Groups
from tests.ptx.executor.shared_memory import SharedMemory
from tests.ptx.executor.threads import WARP, Threads


class Program:
    def __init__(self, launch, index):
        self.kernel, self.index, self.executed = launch.kernel, index, launch.executed
        self.arguments, self.memory = launch.arguments, launch.memory
        self.shared = SharedMemory(launch.shared_bytes)
        count = self.kernel.threads
        special = {
            "%tid.x": np.arange(count, dtype=np.uint32),
            "%laneid": np.arange(count, dtype=np.uint32) % WARP,
            "%ctaid.x": np.full(count, index, np.uint32),
            "%nctaid.x": np.full(count, launch.programs, np.uint32),
        }
        self.copies, self.products, self.tma_stores = Groups(), Groups(), Groups()
        self.threads = Threads(count, self.kernel.constants | special, self.products)
        self.clocks = Clocks(index, launch.programs, count // WARP)
        self.mbarriers = {}  # by address

        self.position = 0  # of the next instruction
        self.path = self.threads.active  # the threads that are there
        self.parked = {}  # by position, the threads that a branch has sent elsewhere
        self.finished = False
        self.instructions_run = 0
        self._loop_states = {}  # by the position of a loop's start
        self._idle_at = None  # the version of global memory with which a loop changed nothing

    @property
    def is_waiting(self):
        """Whether it spins in a loop that only another program's store can end."""
        return self._idle_at == self.memory.version

    def describe(self, position):
        instruction = self.kernel.instructions[position]
        where = f"program {self.index}, line {instruction.line}: {instruction.text[:100]}"
        return where + " (from {}:{})".format(*instruction.origin) if instruction.origin else where

    def run(self, count):
        """Execute up to `count` instructions."""
        for _ in range(count):
            if self.finished or self.is_waiting:
                return
            if self.parked:
                self._choose_path()
            position = self.position
            if position == len(self.kernel.steps):
                raise Unsupported("the kernel ends without `ret`")
            self.position += 1
            self.instructions_run += 1
            try:
                self._execute(position)
            except Fault as fault:
                raise type(fault)(f"{fault}, in {self.describe(position)}") from None

    def _execute(self, position):
        execute, guard, negated = self.kernel.steps[position]
        threads = self.threads
        if threads.active is not self.path:
            threads.activate(self.path)
        if guard is not None:
            chosen = self.path & (threads.read(guard) != negated)
            if not chosen.any():
                return
            threads.activate(chosen)
        self.executed.add(position)
        execute(self)

    def jump(self, target):
        """Send the active threads to `target`."""
        if target < self.position:
            self._notice_idling(target)
        jumping = self.threads.active
        staying = self.path & ~jumping
        if staying.any():
            self._park(target, jumping)
            self.path = staying
        else:
            self.position = target

    def exit(self):
        """End the active threads."""
        self.path = self.path & ~self.threads.active
        if self.path.any():
            return
        if self.parked:
            self.position, self.path = self.parked.popitem()
            return
        # The next program gets this shared memory. A `cp.async` ends with its thread.
        if self.tma_stores.unfinished or any(x.copies for x in self.mbarriers.values()):
            raise MissingWait("the program ends while TMA still uses its shared memory")
        self.finished = True

    def _park(self, position, mask):
        self.parked[position] = mask | self.parked.get(position, False)

    def _choose_path(self):
        """The threads that are furthest behind go first, so paths join where they meet."""
        self._park(self.position, self.path)
        instructions = self.kernel.instructions
        free = [at for at in self.parked if not instructions[at].opcode.startswith("bar.sync")]
        if not free and len(self.parked) > 1:
            places = " and ".join(map(self.describe, self.parked))
            raise Hang(f"deadlock: threads wait at different barriers, in {places}")
        self.position = min(free or self.parked)
        self.path = self.parked.pop(self.position)

    def _notice_idling(self, loop):
        """A round of a loop that changes nothing will repeat until global memory changes."""
        registers = dict(self.threads.values)
        rest = (
            self.memory.version,
            self.threads.active.tobytes(),
            self.shared.data.tobytes(),
            [mbarrier.state for mbarrier in self.mbarriers.values()],
        )
        old_registers, old_rest = self._loop_states.get(loop, ({}, None))
        self._loop_states[loop] = registers, rest
        if rest == old_rest and _are_equal(registers, old_registers):
            self._idle_at = self.memory.version


def _are_equal(registers, others):
    return registers.keys() == others.keys() and all(
        values is others[key] or np.array_equal(values, others[key])
        for key, values in registers.items()
    )
