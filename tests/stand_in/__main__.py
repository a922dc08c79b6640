"""`python -m tests.stand_in ARGUMENTS` is `python ARGUMENTS` on the stand-in driver."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.stand_in import build


def main():
    command = [sys.executable, *sys.argv[1:]]
    if reason := build.obstacle():
        print(f"Running without a driver: {reason}.", file=sys.stderr)
        return subprocess.call(command)
    with tempfile.TemporaryDirectory(prefix="stand-in-") as folder:
        build.build(Path(folder))
        return subprocess.call(command, env=build.environment(Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
