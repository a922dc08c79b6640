"""The GPU benchmark's file. Each change is saved at once, so a run that is cut short keeps it."""

import importlib.metadata
import json
from pathlib import Path
from typing import Any

from fp8_fx.kernels.cache import store_file


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


class Results:
    """Runs on the same card and versions add to one file."""

    def __init__(self, file: Path, card: str) -> None:
        versions = {name: _version(name) for name in ("torch", "triton", "torchao")}
        self.file = file
        self.contents: dict[str, Any] = {
            "card": card,
            "versions": versions,
            "rows": [],
            "notes": {},
        }
        if file.exists():
            earlier = json.loads(file.read_bytes())
            if (earlier["card"], earlier["versions"]) == (card, versions):
                self.contents |= earlier
            else:  # Those figures may have been hard to get.
                file.rename(file.with_suffix(f".{file.stat().st_mtime_ns}.json"))
        self._save()

    def add(self, label: dict[str, Any], figures: dict[str, dict[str, Any]]) -> None:
        """Several jobs may each bring some contenders of one row."""
        rows = self.contents["rows"]
        row = next((row for row in rows if label.items() <= row.items()), None)
        if row is None:
            rows.append(row := dict(label))
        for kind, by_name in figures.items():
            row[kind] = row.get(kind, {}) | by_name
        for name in figures["microseconds"]:
            row["failed"].pop(name, None)
        self._save()

    def note(self, subject: str, problem: str | None) -> None:
        """Why a job or a contender has no figures. None withdraws an earlier run's note."""
        self.contents["notes"].pop(subject, None)
        if problem:
            self.contents["notes"][subject] = problem
        self._save()

    def _save(self) -> None:
        text = json.dumps(self.contents, indent=1, ensure_ascii=False)
        if not store_file(self.file, f"{text}\n".encode()):
            raise OSError(f"cannot write {self.file}")
