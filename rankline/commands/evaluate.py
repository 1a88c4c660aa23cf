"""`rankline evaluate`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from rankline_releases.text import table

from ..api import functions
from .terminal import JsonOption


def evaluate(
    run: Annotated[Path, typer.Argument(help="The folder that `rankline train` wrote.")],
    as_json: JsonOption = False,
) -> None:
    """Show a run's test results: every stage beside simple baselines."""
    report = functions.evaluate(run)
    typer.echo(json.dumps(report, indent=1) if as_json else report_text(report))


def report_text(report: dict[str, Any]) -> str:
    if "samples_per_second" in report:
        return _click_text(report)
    tables = {f"Test: {report['split']}, {report['users']:,} users": report["metrics"]}
    if new := report.get("new_items"):
        tables[f"Only items new to the user (exclude_seen), {new['users']:,} users"] = new[
            "metrics"
        ]
    if "request_times" in report:
        tables["The served order, when requests carry other times"] = report["request_times"]
    parts = [f"{title}\n{_metrics_table(metrics)}" for title, metrics in tables.items() if metrics]
    return "\n" + "\n\n".join([*parts, *report["notes"]])


def _click_text(report: dict[str, Any]) -> str:
    rows = [
        (name, *(f"{figures[key]:.4f}" for key in ("auc", "logloss", "calibration")))
        for name, figures in report["metrics"].items()
    ]
    return (
        f"\nTest: {report['rows']:,} rows, {report['click_rate']:.1%} clicked\n"
        f"{table([('', 'AUC', 'Log loss', 'Predicted / real clicks'), *rows])}\n\n"
        f"Trained at {report['samples_per_second']:,.0f} samples a second."
    )


def _metrics_table(metrics: dict[str, dict[str, float]]) -> str:
    rows = [(name, f"{m['hr@10']:.4f}", f"{m['ndcg@10']:.4f}") for name, m in metrics.items()]
    return table([(" " * 17, "HR@10", "NDCG@10"), *rows])
