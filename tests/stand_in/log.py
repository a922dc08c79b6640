"""Read what the stand-in driver has logged."""

import json
from typing import NamedTuple


class Launch(NamedTuple):
    """All that the driver was given."""

    name: str
    function: int
    device: int
    stream: int
    grid: list[int]
    threads: int
    shared: int
    attributes: list[int]
    parameters: list[str]  # the bytes of each, in hexadecimal

    @property
    def words(self):
        """The first eight bytes of each parameter: a pointer's or a tensor map's address."""
        return [int.from_bytes(bytes.fromhex(text[:16]), "little") for text in self.parameters]


class Log:
    def __init__(self, file):
        self.file, self.skipped = file, 0
        file.touch()

    def _events(self):
        return [json.loads(line) for line in self.file.read_text().splitlines()]

    def faults(self):
        return [event["fault"] for event in self._events() if "fault" in event]

    def forget_launches(self):
        self.skipped = len(self._events())

    def launches(self, how="launched"):
        """Those of our kernels that were "launched", "captured" in a graph, or "replayed"."""
        found = [Launch(**event[how]) for event in self._events()[self.skipped :] if how in event]
        return [launch for launch in found if launch.name.startswith("fp8_")]

    def names(self, how="launched"):
        return [launch.name for launch in self.launches(how)]
