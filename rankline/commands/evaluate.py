"""`rankline evaluate`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from rankline_releases.text import printable, table

from ..api import functions
from .terminal import JsonOption

_CLICK_FIGURES = {
    "auc": "AUC",
    "gauc": "GAUC",
    "logloss": "Log loss",
    "rmse": "RMSE",
    "calibration": "Predicted / actual",
}
# Their names do not tell them apart.
_POPULARITIES = {
    "popular": "trending now",
    "popularity": "most visited of all time",
    "recent-popularity": "most visited lately",
}


def evaluate(
    run: Annotated[Path, typer.Argument(help="The folder that `rankline train` wrote.")],
    as_json: JsonOption = False,
) -> None:
    """Show a run's test results, with each model beside simple baselines."""
    report = functions.evaluate(run)
    typer.echo(json.dumps(report, indent=1) if as_json else report_text(report))


def report_text(report: dict[str, Any]) -> str:
    if "samples_per_second" in report:
        return _click_text(report)
    if "match_auc" in report:
        return _titles_text(report)
    by_user = report["split"] in ("last-basket", "last-item")
    unit, served = "users" if by_user else "requests", report["served"]
    sections = {
        f"Test: {report['split']}": report,
        "First-time visitors": report.get("first_time"),
        "Only items new to the user (exclude_seen)": report.get("new_items"),
    }
    parts = [
        f"{title}, {part['users']:,} {unit}\n{metrics_table(part['metrics'], served)}"
        for title, part in sections.items()
        if part and part["metrics"]
    ]
    if "request_times" in report:
        title = "The served model, on requests with missing or later times"
        parts.append(f"{title}\n{metrics_table(report['request_times'], served)}")
    return "\n" + "\n\n".join([*parts, *report["notes"], *_verdict(report)])


def _verdict(report: dict[str, Any]) -> list[str]:
    from rankline_training.runs.conclusion import Comparison

    if not (errors := report.get("difference_errors")):
        return []
    ndcg, served = (
        {name: row["ndcg@10"] for name, row in report["metrics"].items()},
        report["served"],
    )
    rival = max(sorted(errors.keys() - {served, "retrieval", "ranker"}), key=ndcg.__getitem__)
    found = Comparison("NDCG@10", ndcg[served], ndcg[rival], errors[rival], report["users"])
    return [f"{found.verdict('What will be served', f'the baseline {rival}')}\n{found.evidence()}"]


def _click_text(report: dict[str, Any]) -> str:
    # A run of version 4 or before has one label, and does not name it.
    labels = report.get("labels") or {"": report | {"mean": report["click_rate"]}}
    parts = [f"Test: {report['rows']:,} rows", *map(_label_text, labels, labels.values())]
    speed = f"Trained at {report['samples_per_second']:,.0f} samples a second."
    return "\n" + "\n\n".join([*parts, speed])


def _label_text(name: str, found: dict[str, Any]) -> str:
    first = next(iter(found["metrics"].values()))
    keys = [key for key in _CLICK_FIGURES if key in first]
    rows = [(model, *(f"{own[k]:.4f}" for k in keys)) for model, own in found["metrics"].items()]
    mean = f"mean {found['mean']:,.4g}" if "rmse" in first else f"{found['mean']:.1%} of the rows"
    users = f"; GAUC over {found['users']:,} users" if "gauc" in first else ""
    heading = "", *map(_CLICK_FIGURES.__getitem__, keys)
    return f"{printable(name) or 'Clicked'}: {mean}{users}\n{table([heading, *rows])}"


def _titles_text(report: dict[str, Any]) -> str:
    rows = [
        (name, f"{row['loss']:.3f}", f"{row['error']:.3f}")
        for name, row in report["losses"].items()
    ]
    heading = "User vector", "Loss per title", "Standard error of the difference from user"
    lines = [
        f"\nTest: {report['rows']:,} rows of held-out users",
        table([heading, *rows]),
        f"\nThe AUC for matching users with items is {report['match_auc']:.3f}.",
        f"Of {report['written']:,} titles, {sum(report['rejected'].values()):,} were rejected.",
        *(printable(f"  {own}  ->  {written}") for own, written in report["examples"]),
    ]
    return "\n".join([*lines, *report["notes"]])


def metrics_table(metrics: dict[str, dict[str, float]], served: str) -> str:
    remarks = _POPULARITIES | {served: "served"}
    rows = [
        (name, f"{m['hr@10']:.4f}", f"{m['ndcg@10']:.4f}", remarks.get(name, ""))
        for name, m in metrics.items()
    ]
    return table([(" " * 17, "HR@10", "NDCG@10", ""), *rows])
