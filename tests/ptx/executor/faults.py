"""What stops a launch. On a GPU, most of these give a wrong number only now and then."""


class Fault(Exception):
    pass


class Unsupported(Fault):
    """An instruction, a modifier or a use of one that the executor does not know."""


class OutOfBounds(Fault):
    """An access outside its buffer, or a store to an input."""


class Misaligned(Fault):
    """An address that is no multiple of what its instruction needs."""


class Uninitialized(Fault):
    """A use of a register, or of memory, that nothing has written."""


class Race(Fault):
    """Two uses of a byte with no barrier, fence, or release and acquire between them."""


class MissingWait(Fault):
    """A use of memory or of a register that an asynchronous instruction is still working on."""


class Hang(Fault):
    """A launch that would never end."""
