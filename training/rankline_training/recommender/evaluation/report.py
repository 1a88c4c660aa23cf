"""A recommender's report."""

from __future__ import annotations

from typing import Any

from rankline_training.fit.schedule import NDCG
from rankline_training.runs.html import learning_curves, page, paragraph, table
from rankline_training.runs.record import RunRecord

_FITS = ["retrieval", "ranker"]


def render_report(record: RunRecord) -> str:
    data, evaluation, curves = record.data, record.evaluation, record.training.curves
    parts = [
        paragraph(
            f"{data.events:,} events, {data.users:,} users and {data.items:,} items, "
            f"trained in {record.training.seconds:.0f} s on {record.recipe['device']}."
        ),
        *map(paragraph, evaluation["notes"] + data.notes),
    ]
    if not evaluation["users"]:
        return page(parts, record.recipe)
    parts += [
        f"<h2>Test: {evaluation['split']}, {evaluation['users']:,} requests</h2>",
        _metrics(evaluation["metrics"], evaluation["coverage"]),
        paragraph(
            f"A release serves the row {evaluation['served']}. Coverage is the share of the "
            "catalogue that is in some top ten."
        ),
    ]
    if first := evaluation.get("first_time"):
        parts += [f"<h2>First-time visitors, {first['users']:,} requests</h2>"]
        parts += [_metrics(first["metrics"])]
    if new := evaluation.get("new_items"):
        parts += [f"<h2>Only items new to the user, {new['users']:,} requests</h2>"]
        parts += [_metrics(new["metrics"])]
    if times := evaluation.get("request_times"):
        parts += ["<h2>The served order, when requests carry other times</h2>", _metrics(times)]
    if shown := {stage: curves[stage] for stage in _FITS if stage in curves}:
        parts += ["<h2>Learning curves</h2>", learning_curves(shown, NDCG)]
    parts += [
        "<h2>NDCG@10 by history length</h2>",
        _groups("Events in the history", evaluation["by_history_length"]),
        "<h2>NDCG@10 by item popularity</h2>",
        _groups("Events of the median target", evaluation["by_item_popularity"]),
    ]
    return page(parts, record.recipe)


def _metrics(metrics: dict[str, Any], coverage: dict[str, float] | None = None) -> str:
    rows = [[name, f"{m['hr@10']:.4f}", f"{m['ndcg@10']:.4f}"] for name, m in metrics.items()]
    if coverage is None:
        return table(["", "HR@10", "NDCG@10"], rows)
    rows = [[*row, f"{coverage[row[0]]:.1%}"] for row in rows]
    return table(["", "HR@10", "NDCG@10", "Coverage"], rows)


def _groups(title: str, groups: list[dict[str, Any]]) -> str:
    rows = (
        [f"{group['from']:,} to {group['to']:,}", f"{group['users']:,}"]
        + [f"{metrics['ndcg@10']:.4f}" for metrics in group["metrics"].values()]
        for group in groups
    )
    return table([title, "Requests", *groups[0]["metrics"]], rows)
