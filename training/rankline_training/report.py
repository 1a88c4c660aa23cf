"""A run's report as one HTML page that needs nothing from the network."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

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


def render_report(record: dict[str, Any]) -> str:
    data, evaluation = record["data"], record["evaluation"]
    parts = [
        "<h1>Training report</h1>",
        _paragraph(
            f"{data['events']:,} events, {data['users']:,} users and {data['items']:,} items, "
            f"trained in {record['training']['seconds']:.0f} s on {record['recipe']['device']}."
        ),
        *map(_paragraph, evaluation["notes"] + data["notes"]),
        f"<h2>Test: {evaluation['split']}, {evaluation['users']:,} users</h2>",
        _metrics(evaluation["metrics"], evaluation["coverage"]),
        _paragraph("Coverage is the share of the catalogue that is in some user's top ten."),
    ]
    if new := evaluation.get("new_items"):
        parts += [f"<h2>Only items new to the user, {new['users']:,} users</h2>"]
        parts += [_metrics(new["metrics"])]
    if times := evaluation.get("request_times"):
        parts += ["<h2>The served order, when requests carry other times</h2>", _metrics(times)]
    parts += [
        "<h2>Learning curves</h2>",
        _curves(record["training"]["curves"]),
        "<h2>NDCG@10 by history length</h2>",
        _groups("Events in the history", evaluation["by_history_length"]),
        "<h2>NDCG@10 by item popularity</h2>",
        _groups("Events of the median target", evaluation["by_item_popularity"]),
        "<h2>Recipe</h2>",
        f"<pre>{escape(yaml.safe_dump(record['recipe'], sort_keys=False))}</pre>",
    ]
    head = f'<meta charset="utf-8"><title>Training report</title><style>{_STYLE}</style>'
    return '<!doctype html><html lang="en">' + "\n".join([head, *parts]) + "</html>\n"


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "<table>" + line("th", header) + "".join(line("td", row) for row in rows) + "</table>"


def _metrics(metrics: dict[str, Any], coverage: dict[str, float] | None = None) -> str:
    rows = [[name, f"{m['hr@10']:.4f}", f"{m['ndcg@10']:.4f}"] for name, m in metrics.items()]
    if coverage is None:
        return _table(["", "HR@10", "NDCG@10"], rows)
    rows = [[*row, f"{coverage[row[0]]:.1%}"] for row in rows]
    return _table(["", "HR@10", "NDCG@10", "Coverage"], rows)


def _groups(title: str, groups: list[dict[str, Any]]) -> str:
    rows = (
        [f"{group['from']:,} to {group['to']:,}", f"{group['users']:,}"]
        + [f"{metrics['ndcg@10']:.4f}" for metrics in group["metrics"].values()]
        for group in groups
    )
    return _table([title, "Users", *groups[0]["metrics"]], rows)


def _curves(curves: dict[str, list[dict[str, Any]]]) -> str:
    stages = [stage for stage in ("retrieval", "ranker") if stage in curves]
    figure = Figure(figsize=(9, 2.6 * len(stages)), layout="constrained")
    for stage, row in zip(stages, figure.subplots(len(stages), 2, squeeze=False), strict=True):
        titles = {"loss": "training loss", "ndcg@10": "validation NDCG@10"}
        for axes, (key, title) in zip(row, titles.items(), strict=True):
            epochs = [epoch for epoch in curves[stage] if key in epoch]
            axes.plot([e["epoch"] for e in epochs], [e[key] for e in epochs], marker=".")
            axes.set(title=f"{stage}: {title}", xlabel="epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    source = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="Loss and validation NDCG by epoch" src="data:image/svg+xml;base64,{source}">'
