"""Code commits asynchronous work in groups, and later waits for all but the newest few."""


class Groups:
    """The unfinished work of one kind: `cp.async`, `wgmma`, or TMA's stores."""

    def __init__(self):
        self.open, self.committed = [], []

    @property
    def unfinished(self):
        return bool(self.open) or any(self.committed)

    def begin(self, finish):
        """`finish` is called when the work has been waited for."""
        self.open.append(finish)

    def commit(self):
        self.committed.append(self.open)
        self.open = []

    def wait(self, most_left):
        while len(self.committed) > most_left:
            for finish in self.committed.pop(0):
                finish()

    def finish_all(self):
        """The groups stay, empty, so later waits count as before."""
        for group in [*self.committed, self.open]:
            while group:
                group.pop(0)()


def committing(kind):
    """The instruction that commits a program's `Groups` of this name."""

    def execute(program):
        program.threads.require_everyone()
        getattr(program, kind).commit()

    return execute


def waiting(kind, most_left):
    def execute(program):
        program.threads.require_everyone()
        getattr(program, kind).wait(most_left)

    return execute
