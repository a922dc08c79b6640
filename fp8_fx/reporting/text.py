"""A report as aligned text."""

from collections.abc import Sequence

from fp8_fx.model.records import GraphBreak, Layer, OutputError
from fp8_fx.reporting import table
from fp8_fx.reporting.table import Row, size


def as_text(
    layers: Sequence[Layer],
    graphs: int,
    breaks: Sequence[GraphBreak],
    error: OutputError | None,
    warnings: Sequence[str],
) -> str:
    rows = table.fold(layers)
    lines = _summary(layers, graphs, len(breaks), warnings)
    if error:
        lines.append(f"Measured error of the output: {table.output_text(error)}.")
    if worst := table.noisiest(layers):
        listed = ", ".join(f"{layer.name} ({layer.snr:.1f} dB)" for layer in worst)
        lines.append(f"Lowest SNR: {listed}.")
    lines += ["", *_aligned([_cells(row) for row in rows])]
    lines += filter(None, [table.prediction_note(layers)])
    for (verdict, reason, remedy), names in table.reasons(rows).items():
        lines += ["", f"{verdict}: {', '.join(names)}", f"  Why: {reason}.", f"  {remedy}"]
    for graph_break in breaks:
        place = f"{graph_break.filename}:{graph_break.line_number}"
        lines += ["", f"Graph break at {place}: {graph_break.source}", f"  {graph_break.headline}"]
    return "\n".join(lines)


def _summary(
    layers: Sequence[Layer], graphs: int, breaks: int, warnings: Sequence[str]
) -> list[str]:
    totals = table.totals(layers)
    caveat = ", but not in every call" if warnings else ""
    lines = [
        f"Matrix weights quantized: {table.percent(totals.weight_share)}{caveat}.",
        *(f"Warning: {warning}" for warning in warnings),
        f"Layers: {totals.rewritten} {table.quantized_to(layers)}, {totals.left_alone} left alone. "
        f"Graphs: {graphs}. Graph breaks: {breaks}.",
        f"Weights of the quantized layers: {size(totals.bytes_before)} before, "
        f"{size(totals.bytes_after)} after.",
    ]
    if totals.bytes_held:
        held = size(totals.bytes_held)
        lines.append(f"Both copies are in memory: fp8_fx.quantize_ frees the originals ({held}).")
    return lines


def _cells(row: Row) -> dict[str, str]:
    return {
        "layer": row.name,
        "count": str(len(row.layers)),
        "out × in": row.shape,
        "scheme": row.first.scheme or "left alone",
        "key": row.key,
        "fused": " ".join(row.first.fused),
        "kernel": row.kernel,
        "SNR, dB": row.snr,
        "predicted speed-up": ", ".join(filter(None, [row.speedup, row.payoff])),
    }


def _aligned(rows: list[dict[str, str]]) -> list[str]:
    """Columns that are empty throughout are left out."""
    headings = [key for key in rows[0] if any(row[key] for row in rows)] if rows else []
    lines = [headings, *([row[key] for key in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
