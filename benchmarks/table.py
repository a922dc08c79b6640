"""Tables and a chart from the JSON that `make gpu-check` writes."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS, PEERS


def _layer_rows(results: dict[str, Any]) -> list[dict[str, Any]]:
    rows = [row for row in results["rows"] if "layer" in row]
    return sorted(rows, key=lambda row: (row["tokens"], row["layer"]))


def speedups(row: dict[str, Any], ours: str) -> tuple[float, float]:
    """Against the best FP8 peer, which is NaN if none ran, and against bf16."""
    times = row["microseconds"]
    peer = min((times[name] for name in PEERS if name in times), default=math.nan)
    return peer / times.get(ours, math.nan), times.get("bf16", math.nan) / times.get(ours, math.nan)


def _table(first: str, rows: dict[str, dict[str, Any]], unit: float, digits: int) -> list[str]:
    tried = {name for row in rows.values() for name in [*row["microseconds"], *row["failed"]]}
    names = [name for name in CONTENDERS if name in tried]
    headings = [
        first,
        *names,
        "fused vs peer / bf16",
        "auto vs peer / bf16",
        "auto, share of limit",
    ]
    lines = [headings, ["---"] + ["--:"] * (len(headings) - 1)]
    for label, row in rows.items():
        times = {name: f"{time / unit:.{digits}f}" for name, time in row["microseconds"].items()}
        times |= dict.fromkeys(row["failed"], "fails")
        ratios = ["{:.2f}× / {:.2f}×".format(*speedups(row, ours)) for ours in ("fused", "auto")]
        ratios = [each.replace("nan×", "–") for each in ratios]
        share = row.get("share_of_limit", {}).get("auto")
        share = "–" if share is None else f"{share:.0%}"
        lines.append([label, *(times.get(name, "") for name in names), *ratios, share])
    return [f"| {' | '.join(line)} |" for line in lines]


def as_markdown(results: dict[str, Any]) -> str:
    layers = {f"{row['tokens']} × {row['layer']}": row for row in _layer_rows(results)}
    models = {row["model"]: row for row in results["rows"] if "model" in row}
    lines = [f"{results['card']}, {results['versions']}", ""]
    lines += [*_table("model, ms", models, 1000, 2), "", *_table("tokens × K×N, µs", layers, 1, 1)]
    experts = {f"{r['tokens']}, {r['experts']}": r for r in results["rows"] if "experts" in r}
    if experts:
        lines += ["", *_table("rows, experts × K×N, µs", experts, 1, 1)]
    if notes := results.get("notes"):
        lines += ["", *(f"- No figures for {subject}: {why}" for subject, why in notes.items())]
    return "\n".join(lines)


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = _layer_rows(results)
    shapes = list(dict.fromkeys(row["layer"] for row in rows))
    figure = Figure((3 * len(shapes) + 1, 3.4), layout="constrained")
    panels = figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0]
    for panel, shape in zip(panels, shapes, strict=True):
        for name in ("auto", "fused", *PEERS):
            cells = [r for r in rows if r["layer"] == shape and name in r["microseconds"]]
            gains = [r["microseconds"]["bf16"] / r["microseconds"][name] for r in cells]
            label = name if name in PEERS else f"fp8_fx {name}"
            style = "x--" if name in PEERS else "o-"
            panel.plot([row["tokens"] for row in cells], gains, style, label=label)
        panel.axhline(1, color="grey", linewidth=0.8)
        panel.set(xscale="log", xlabel="tokens", title=f"K×N = {shape}")
    panels[0].set_ylabel("speed-up over bf16")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(results["card"])
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    path = parser.parse_args().results
    loaded = json.loads(path.read_text())
    draw(loaded, path.with_suffix(".png"))
    print(as_markdown(loaded))
