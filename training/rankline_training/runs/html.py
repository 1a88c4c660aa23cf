"""The parts of a report: one HTML page that needs nothing from the network."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..fit.schedule import Record

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 56rem; margin: 2rem auto;
       padding: 0 1rem }
h2 { margin-top: 2rem; font-size: 1.15rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .9rem; border-bottom: 1px solid #dde2e8; text-align: right }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
img { max-width: 100% }
pre { background: #f4f6f8; padding: 1rem; overflow-x: auto }
"""


def page(parts: Sequence[str], recipe: dict[str, Any]) -> str:
    head = f'<meta charset="utf-8"><title>Training report</title><style>{_STYLE}</style>'
    settings = f"<h2>Recipe</h2><pre>{escape(yaml.safe_dump(recipe, sort_keys=False))}</pre>"
    body = "\n".join([head, "<h1>Training report</h1>", *parts, settings])
    return f'<!doctype html><html lang="en">{body}</html>\n'


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + line("th", header) + "".join(line("td", row) for row in rows) + "</table>"


def picture(figure: Figure, description: str) -> str:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    source = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{source}">'


def learning_curves(curves: dict[str, list[Record]], metric: str) -> str:
    figure = Figure(figsize=(9, 2.6 * len(curves)), layout="constrained")
    titles = {"loss": "training loss", metric: f"validation {metric.upper()}"}
    rows = figure.subplots(len(curves), 2, squeeze=False)
    for (stage, records), row in zip(curves.items(), rows, strict=True):
        along = "steps" if any("paused_at" in record for record in records) else "epoch"
        for axes, (key, title) in zip(row, titles.items(), strict=True):
            shown = [record for record in records if key in record]
            axes.plot([r[along] for r in shown], [r[key] for r in shown], marker=".")
            axes.set(title=f"{stage}: {title}", xlabel=along)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return picture(figure, f"Loss and validation {metric.upper()} during training")
