"""The parts of a report: one HTML page that needs nothing from the network."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from html import escape

import yaml
from matplotlib.figure import Figure

from .record import RunRecord

SERVED, BASELINE = "served", "baseline"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 56rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h1 { margin-bottom: 0; font-size: 1.6rem }
h1 + p { margin-top: .2rem; color: #566070 }
h2 { margin-top: 2rem; font-size: 1.15rem }
#conclusion h2 { margin-top: 1rem }
.verdict { border-left: 4px solid #b7791f; background: #fdf6e7; padding: .6rem 1rem }
.verdict.wins { border-color: #23794a; background: #ebf6ef }
.verdict.loses { border-color: #b3322c; background: #fcedec }
.verdict strong { display: block; font-size: 1.1rem }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #dde2e8; text-align: right }
th:first-child, td:first-child { text-align: left }
tr.served { background: #eaf1fb; font-weight: 600 }
.mark { font-size: .8rem; font-weight: 400; color: #566070; border: 1px solid #c5ccd6;
        border-radius: .6rem; padding: 0 .4rem; white-space: nowrap }
img { max-width: 100%; margin-top: .8rem }
pre { background: #f4f6f8; padding: 1rem; overflow-x: auto }
summary { margin-top: 2rem; font-size: 1.15rem; font-weight: bold; cursor: pointer }
"""


def page(
    name: str, record: RunRecord, data: str, conclusion: Sequence[str], parts: Sequence[str]
) -> str:
    """`data` says what the run was trained on. `conclusion` and `parts` are HTML."""
    title, training = escape(f"Training report: {name}"), record.training
    when = ""
    if training.began is not None:
        when = f" on {datetime.fromtimestamp(training.began, timezone.utc):%Y-%m-%d at %H:%M} UTC"
    device = record.recipe.get("device", "cpu")
    notes = record.evaluation.get("notes", []) + record.data.notes
    recipe = escape(yaml.safe_dump(record.recipe, sort_keys=False))
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        paragraph(f"Trained{when}, in {training.seconds:,.0f} s on {device}, from {data}."),
        f'<section id="conclusion">{heading("Conclusion")}',
        *conclusion,
        "</section>",
        *([heading("Notes"), *map(paragraph, notes)] if notes else []),
        *parts,
        f"<details><summary>Settings</summary><pre>{recipe}</pre></details></html>\n",
    ]
    return "\n".join(lines)


def heading(text: str, level: int = 2) -> str:
    return f"<h{level}>{escape(text)}</h{level}>"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def verdict(outcome: str, headline: str, evidence: str) -> str:
    return (
        f'<p class="verdict {outcome}"><strong>{escape(headline)}</strong> {escape(evidence)}</p>'
    )


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], marks: dict[str, list[str]] | None = None
) -> str:
    """`marks` labels rows, by the text of their first cell."""

    def line(tag: str, cells: Sequence[str], own: Sequence[str] = ()) -> str:
        first, *rest = map(escape, cells)
        first += "".join(f' <span class="mark">{mark}</span>' for mark in own)
        start = f'<tr class="{SERVED}">' if SERVED in own else "<tr>"
        return start + "".join(f"<{tag}>{cell}</{tag}>" for cell in (first, *rest)) + "</tr>"

    body = "".join(line("td", row, (marks or {}).get(row[0], ())) for row in rows)
    return f'<div class="wide"><table>{line("th", header)}{body}</table></div>'


def picture(figure: Figure, description: str) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    source = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{source}">'
