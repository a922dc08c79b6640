"""A report as HTML, which needs no script and no network."""

import functools
from collections.abc import Sequence

import jinja2

from fp8_fx.model.records import Graph, GraphBreak, Layer, OutputError
from fp8_fx.passes.calls import notes_in
from fp8_fx.reporting import chart, table
from fp8_fx.reporting.excerpts import compare
from fp8_fx.reporting.picture import draw

_MOST_GRAPHS = 6


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"table": table, "charts": chart, "draw": draw}
    return environment.get_template(name)


def as_html(
    layers: Sequence[Layer],
    graphs: Sequence[Graph],
    breaks: Sequence[GraphBreak],
    error: OutputError | None,
    warnings: Sequence[str],
    module: str,
    step: str | None,
) -> str:
    changed = [(number, graph) for number, graph in enumerate(graphs, 1) if notes_in(graph.after)]
    return template("report.html").render(
        layers=layers,
        comparisons={
            number: compare(graph, module, step) for number, graph in changed[:_MOST_GRAPHS]
        },
        omitted=len(changed[_MOST_GRAPHS:]),
        unchanged=len(graphs) - len(changed),
        breaks=breaks,
        error=error,
        warnings=warnings,
        module=module,
        step=step,
    )


def as_document(fragment: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>fp8_fx report</title>'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" '
        f'content="light dark"><body style="margin: 16px">\n{fragment}</body></html>\n'
    )
