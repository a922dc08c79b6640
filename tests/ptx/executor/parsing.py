"""From the text of one PTX kernel to its instructions."""

import re
from collections import ChainMap
from typing import NamedTuple

from tests.ptx.executor.faults import Unsupported

_ENTRY = re.compile(r"\.entry\s+\w+\s*\((?P<parameters>[^)]*)\)(?P<directives>[^{]*)")
_TOKEN = re.compile(
    r"""\s*(?:
        (?P<open>\{) | (?P<close>\}) | (?P<label>[$\w]+):(?!:)
        | \.loc\s+(?P<location>\d+\s+\d+).*
        | (?P<statement>[^;]+);
    )""",
    re.VERBOSE,
)
_INSTRUCTION = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>\S+)(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,]+")


class Register(NamedTuple):
    key: str  # Unlike its name, this is unique in the kernel.
    type: str


class Instruction(NamedTuple):
    text: str
    guard: str | None  # "%p1" or "!%p1": only threads for which this holds execute it
    opcode: str  # with its modifiers, as in "add.rn.f32"
    operands: list[str]
    names: ChainMap  # what it can see: each `Register`, and the position of each label
    line: int  # in the PTX, from 1
    origin: tuple[str, int] | None  # the Python file and line that it was compiled from


class Listing(NamedTuple):
    parameters: list[str]
    shared_name: str | None  # the symbol at which shared memory starts
    threads: int
    instructions: list[Instruction]


def parse(ptx):
    ptx = re.sub(r'("[^"\n]*")|//.*', r"\1", ptx)  # Comments go, but a path may hold slashes.
    entry = _ENTRY.search(ptx)
    threads = entry and re.search(r"\.reqntid\s+(\d+)\s*(?!,)\s", entry["directives"])
    if not threads or int(threads[1]) % 32:
        raise Unsupported("a kernel needs an .entry, and a .reqntid of whole warps")
    shared = re.search(r"\.extern\s+\.shared\s.*?(\w+)\[\]", ptx)
    return Listing(
        parameters=re.findall(r"(\w+)(?:\[\d+\])?\s*(?:,|$)", entry["parameters"]),
        shared_name=shared and shared[1],
        threads=int(threads[1]),
        instructions=_parse_body(ptx, entry.end()),
    )


def split_list(operand):
    """The items of a vector such as "{%r1,%r2}". Anything else is a list of one."""
    return operand.strip("{}").split(",")


def _parse_body(ptx, position):
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
    instructions, names, origin = [], ChainMap(), None
    line = ptx.count("\n", 0, position) + 1
    while token := _TOKEN.match(ptx, position):
        line += token[0].count("\n")
        position = token.end()
        if token["open"]:  # Inline assembly reuses names, each time in braces of its own.
            names = names.new_child()
        elif token["close"]:
            names = names.parents
            if len(names.maps) == 1:
                return instructions
        elif token["label"]:
            names[token["label"]] = len(instructions)
        elif token["location"]:
            file, source_line = token["location"].split()
            origin = files[file], int(source_line)
        elif token["statement"].startswith("."):
            _declare(token["statement"], names, position)
        else:
            instructions.append(_parse_instruction(token["statement"], names, line, origin))
    raise Unsupported("the kernel has no closing brace")


def _declare(statement, names, position):
    directive, *words = statement.replace(",", " ").split()
    # A pragma is a hint to the assembler. Local memory is refused where an instruction uses it.
    if directive in (".pragma", ".local"):
        return
    if directive != ".reg":
        raise Unsupported(f"unknown directive: {statement}")
    register_type, *declared = words
    for word in declared:
        stem, _, count = word.rstrip(">").partition("<")  # "%r<3>" declares %r0, %r1 and %r2.
        for name in [f"{stem}{number}" for number in range(int(count))] if count else [stem]:
            names[name] = Register(f"{name}#{position}", register_type.lstrip("."))


def _parse_instruction(statement, names, line, origin):
    parts = _INSTRUCTION.fullmatch(statement)
    operands = _OPERAND.findall("".join(parts["operands"].split()))
    text = " ".join(statement.split())
    return Instruction(text, parts["guard"], parts["opcode"], operands, names, line, origin)
