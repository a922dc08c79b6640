"""The `fp8-fx` command."""

import argparse
from collections.abc import Sequence
from types import ModuleType

from fp8_fx.cli import check, evaluate, quantize

_COMMANDS: dict[str, tuple[ModuleType, str]] = {
    "check": (check, "is each scheme right and fast on this machine?"),
    "eval": (evaluate, "is a quantized language model good enough?"),
    "quantize": (quantize, "turn a hub name or a folder into a quantized folder"),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="fp8-fx", description="Run PyTorch models in FP8.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (command, summary) in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=summary))
    parsed = parser.parse_args(arguments)
    command, _ = _COMMANDS[parsed.command]
    command.run(parser, parsed)
