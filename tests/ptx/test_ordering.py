"""The executor has no weak memory and follows only some paths, so these read the PTX itself.

One thread releases or acquires for its whole program, and barriers extend that to the others. Each
rule says that every path from one kind of instruction to another passes through a third.
"""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from fp8_fx.tuning.probe import exact_operands
from tests.ptx.bridge import executing
from tests.ptx.executor.parsing import parse
from tests.ptx.runs import looping, named, sampled, shaped

pytestmark = pytest.mark.ptx


class Kind(NamedTuple):
    opcode: str  # a pattern for its start
    file: str | None = None  # that it was compiled from

    def positions(self, instructions):
        def is_from_file(origin):
            return self.file is None or (origin and Path(origin[0]).name == self.file)

        return {
            position
            for position, instruction in enumerate(instructions)
            if re.match(self.opcode, instruction.opcode) and is_from_file(instruction.origin)
        }


START = None
END = Kind("ret")
BARRIER = Kind(r"bar\.sync")
RELEASE = Kind(r"(atom|red)\.global\.gpu\.release")
ACQUIRE = Kind(r"(ld|atom)\.global\.gpu\.acquire")
ARRIVAL = Kind(r"atom\.global\.gpu\.acq_rel")
PROXY_FENCE = Kind(r"fence\.proxy\.async\.global")
GRID_WAIT = Kind(r"griddepcontrol\.wait")
ANY_ACCESS = Kind(r"(ld|st|atom|red)\.global|cp\.async\.(ca|cg|bulk\.tensor)")
QUANTIZER_STORE = Kind(r"st\.global", "quantize.py")
COUNTER_RESET = Kind(r"st\.global", "handshake.py")
TMA_LOAD = Kind(r"cp\.async\.bulk\.tensor\.2d\.shared")
TILE_LOAD = Kind(rf"ld\.global|cp\.async\.(ca|cg)|{TMA_LOAD.opcode}", "matmul.py")
TILE_STORE = Kind(r"st\.global", "matmul.py")
PART_LOAD = Kind(r"ld\.global\.cg")  # It bypasses L1, which may hold an older launch's parts.

# From, through, to.
HANDSHAKE = {
    "all threads have stored before the release": (QUANTIZER_STORE, BARRIER, RELEASE),
    "what is quantized is released before the wait": (QUANTIZER_STORE, RELEASE, ACQUIRE),
    "no tile is loaded before the acquire": (START, ACQUIRE, TILE_LOAD),
    "an acquire follows the program's own stores too": (QUANTIZER_STORE, ACQUIRE, TILE_LOAD),
    "all threads wait for the acquire": (ACQUIRE, BARRIER, TILE_LOAD),
}
TMA = {
    "a proxy fence follows the acquire": (ACQUIRE, PROXY_FENCE, TMA_LOAD),
    "no thread fences before the acquire": (ACQUIRE, BARRIER, PROXY_FENCE),
    "all threads have fenced before TMA loads": (PROXY_FENCE, BARRIER, TMA_LOAD),
}
LAZY = {
    "every program reports its end": (START, ARRIVAL, END),
    "counters are cleared only after that": (START, ARRIVAL, COUNTER_RESET),
}
SPLIT_K = {
    "all threads have stored their part before the arrival": (TILE_STORE, BARRIER, ARRIVAL),
    "no part is read before the arrival": (START, ARRIVAL, PART_LOAD),
    "all threads wait for the arrival": (ARRIVAL, BARRIER, PART_LOAD),
}
PRIVATE = {"all threads have stored the program's token": (QUANTIZER_STORE, BARRIER, TILE_LOAD)}
DEPENDENT = {"only a prefetch precedes the previous kernel's end": (START, GRID_WAIT, ANY_ACCESS)}


def successors(instructions, position):
    instruction = instructions[position]
    jumps = instruction.opcode.startswith("bra")
    if jumps:
        yield instruction.names[instruction.operands[0]]
    if instruction.guard or not (jumps or instruction.opcode == "ret"):
        yield position + 1


def holds(instructions, first, between, last):
    """It does not hold if the kernel lacks any of the three."""
    starts = {0} if first is START else first.positions(instructions)
    stops, ends = between.positions(instructions), last.positions(instructions)
    reached, frontier = set(), list(starts)
    while frontier:
        position = frontier.pop()
        if position not in reached and position not in stops:
            reached.add(position)
            frontier.extend(successors(instructions, position))
    return bool(starts and stops and ends) and reached.isdisjoint(ends)


def broken_rules(ptx, rules):
    instructions = parse(ptx).instructions
    return [name for name, kinds in rules.items() if not holds(instructions, *kinds)]


def ptx_of(run):
    operands = exact_operands(run.case.problem, run.case.size, torch.device("meta"))
    with executing(run.gpu):
        return run.runner().build(operands)[-1].asm["ptx"]


TOGETHER = looping()
LAZILY = looping("lazy_input")
IN_PARTS = named("sm_89", "few-split-k-siblings")
ALONE = shaped("sm_90", "rowwise", "decode", "prefetch")
BUILDS = [
    (TOGETHER, HANDSHAKE | TMA | DEPENDENT, True),
    (LAZILY, HANDSHAKE | TMA | LAZY | DEPENDENT, True),
    (IN_PARTS, HANDSHAKE | SPLIT_K, True),
    (ALONE, PRIVATE | SPLIT_K | DEPENDENT, True),
    (shaped("sm_90", "blockwise", "few"), HANDSHAKE | TMA | DEPENDENT, False),
    (named("sm_90", "experts-many"), HANDSHAKE | TMA | DEPENDENT, False),
    (shaped("sm_80", "int8", "many"), HANDSHAKE, False),
    (shaped("sm_80", "int8", "many", "lazy_input"), HANDSHAKE | LAZY, False),
    (shaped("sm_80", "weight_only", "decode"), SPLIT_K, False),
    (shaped("sm_120", "nvfp4", "decode"), HANDSHAKE | SPLIT_K | DEPENDENT, False),
    (shaped("sm_120", "blockwise", "many", "lazy_input"), HANDSHAKE | LAZY | DEPENDENT, False),
]
RULES = {str(run): rules for run, rules, _ in BUILDS}


@pytest.mark.parametrize("run", [sampled([run], in_sample) for run, _, in_sample in BUILDS])
def test_memory_is_ordered(run):
    assert broken_rules(ptx_of(run), RULES[str(run)]) == []


FENCE = r"fence\.proxy\.async\.global;"
# The run, a pattern and what replaces it, and a rule that this breaks.
WEAKENINGS = [
    (TOGETHER, r"gpu\.acquire", "gpu.relaxed", "no tile is loaded before the acquire"),
    (LAZILY, r"gpu\.release", "gpu.relaxed", "what is quantized is released before the wait"),
    (LAZILY, FENCE, "", "a proxy fence follows the acquire"),
    (
        TOGETHER,
        rf"(griddepcontrol\.wait;)(.*?)({FENCE})",
        r"\3\1\2",
        "a proxy fence follows the acquire",
    ),
    (
        TOGETHER,
        r"(st\.global.*?)(gpu\.release)",
        lambda match: match[1].replace("bar.sync", "bar.warp.sync") + match[2],
        "all threads have stored before the release",
    ),
    (IN_PARTS, r"gpu\.acq_rel", "gpu.release", "no part is read before the arrival"),
    (IN_PARTS, r"ld\.global\.cg", "ld.global", "no part is read before the arrival"),
]


@pytest.mark.parametrize("run, pattern, replacement, rule", WEAKENINGS)
def test_a_weaker_order_breaks_a_rule(run, pattern, replacement, rule):
    ptx = ptx_of(run)
    weakened = re.sub(pattern, replacement, ptx, flags=re.DOTALL)
    assert weakened != ptx
    assert rule in broken_rules(weakened, RULES[str(run)])
