"""A launch: its programs start in a random order, and take turns of random lengths."""

import random
from dataclasses import dataclass, field

import numpy as np

from tests.ptx.executor.faults import Hang
from tests.ptx.executor.global_memory import GlobalMemory
from tests.ptx.executor.kernel import Kernel
from tests.ptx.executor.program import Program


@dataclass
class Launch:
    kernel: Kernel
    arguments: list  # for each parameter, its bits or a `TensorMap`
    memory: GlobalMemory
    programs: int = 1
    shared_bytes: int = 0
    executed: set = field(default_factory=set)  # the positions of the instructions that ran

    def run(self, seed=0, resident=3, limit=500_000):
        """At most `resident` programs are under way at once. Each may take `limit` instructions."""
        if len(self.arguments) != len(self.kernel.parameters):
            expected = len(self.kernel.parameters)
            raise ValueError(f"{len(self.arguments)} arguments for {expected} parameters")
        dice = random.Random(seed)
        queue = dice.sample(range(self.programs), self.programs)
        running = []
        while queue or running:
            while queue and len(running) < resident:
                running.append(Program(self, queue.pop()))
            program = dice.choice(_ready(running))
            # Short turns cut between any two instructions. Long ones let a program run far ahead.
            with np.errstate(all="ignore"):
                program.run(2 ** dice.randrange(12))
            if program.finished:
                running.remove(program)
            elif program.instructions_run > limit:
                place = program.describe(program.position)
                raise Hang(f"no progress: over {limit} instructions, in {place}")


def _ready(running):
    ready = [program for program in running if not program.is_waiting]
    if not ready:
        places = "; ".join(program.describe(program.position) for program in running)
        raise Hang(f"deadlock: every running program waits, in {places}")
    return ready
