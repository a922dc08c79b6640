"""The sample must execute each piece of inline PTX, which Triton's interpreter cannot run."""

import ast
import importlib
import re
from pathlib import Path

import pytest
import triton.language as tl

from fp8_fx.kernels import triton as kernels
from tests.ptx.runs import SAMPLE, named, sample_outcome

pytestmark = pytest.mark.ptx
FOLDER = Path(kernels.__file__).parent
FILES = sorted(FOLDER.rglob("*.py"))


def calls():
    """The file and the lines of each call of `inline_asm_elementwise` that is for NVIDIA."""
    for file in FILES:
        for node in ast.walk(ast.parse(file.read_text())):
            is_call = isinstance(node, ast.Call) and "inline_asm_elementwise" in ast.dump(node.func)
            if is_call and "'=v'" not in ast.unparse(node):  # Such registers are AMD's.
                yield file, range(node.lineno, node.end_lineno + 1)


def constants():
    """Assembly that a module keeps by name, because one call may be given several pieces."""
    for file in FILES:
        path = file.relative_to(FOLDER).with_suffix("")
        module = importlib.import_module(".".join([kernels.__name__, *path.parts]))
        for name, constant in vars(module).items():
            if isinstance(constant, tl.constexpr) and "$0" in str(constant.value):
                yield f"{path}.{name}", constant.value


def is_executed(assembly, record):
    """Whether a launch ran this text, with registers in place of $0, $1 and so on."""
    pattern = re.sub(r"\\\$\d+", r"%\\w+", re.escape(assembly))
    lines = {instruction.line for instruction in record.executed}
    for match in re.finditer(pattern, record.ptx):
        first = record.ptx.count("\n", 0, match.start()) + 1
        if lines.intersection(range(first, first + match[0].count("\n") + 1)):
            return True
    return False


def inline_origins(record):
    """The file and line of Python that each executed instruction of inline assembly came from."""
    is_inline, inside = [False], False  # Lines count from 1.
    for line in record.ptx.splitlines():
        inside = "// begin inline asm" in line or (inside and "// end inline asm" not in line)
        is_inline.append(inside)
    origins = {x.origin for x in record.executed if x.origin and is_inline[x.line]}
    return {(Path(file).resolve(), line) for file, line in origins}


def missed_pieces(records):
    origins = set().union(*map(inline_origins, records))
    missed = [
        f"{file.name}:{lines.start}"
        for file, lines in calls()
        if origins.isdisjoint((file.resolve(), line) for line in lines)
    ]
    for name, assembly in constants():
        if not any(is_executed(assembly, record) for record in records):
            missed.append(name)
    return missed


def test_the_sample_executes_every_piece():
    records = []
    for index in reversed(range(len(SAMPLE))):  # The last runs are the quickest.
        records += sample_outcome(index)[1]
        if not (missed := missed_pieces(records)):
            break
    assert missed == [], "Add a run that executes these to SAMPLE in runs.py."


def test_one_run_alone_is_found_to_miss_pieces():
    run = named("sm_80", "weight-only-siblings")  # It unpacks e4m3 to fp16.
    missed = missed_pieces(sample_outcome(SAMPLE.index(run))[1])
    assert "formats/fp8.TO_FP16" not in missed and "formats/fp8.TO_BF16" in missed
    assert {piece.partition(":")[0] for piece in missed} >= {"handshake.py", "matmul.py"}
