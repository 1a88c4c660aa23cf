"""A click run's report."""

from __future__ import annotations

from html import escape
from typing import Any

from matplotlib.figure import Figure

from rankline_training.runs.html import learning_curves, page, paragraph, picture, table
from rankline_training.runs.record import RunRecord

from ..metrics import AUC, TITLES


def render_click_report(record: RunRecord) -> str:
    data, evaluation, training = record.data, record.evaluation, record.training
    fits = {name: curve for name, curve in training.curves.items() if AUC in curve[-1]}
    parts = [
        paragraph(
            f"{data.rows['train']:,} training rows and {data.table_rows:,} table rows, at "
            f"{evaluation['samples_per_second']:,.0f} samples a second on "
            f"{record.recipe['device']}. The run took {training.seconds:.0f} s."
        ),
        *map(paragraph, evaluation["notes"] + data.notes),
        f"<h2>Test: {evaluation['rows']:,} rows</h2>",
        paragraph(
            "Calibration is the predicted mean over the real one. Its error is the mean gap "
            "between the two, over the ten points of the plot. GAUC is the mean AUC within users."
        ),
        *(part for pair in evaluation["labels"].items() for part in _label(*pair)),
        "<h2>Learning curves</h2>",
        learning_curves(fits, AUC),
    ]
    return page(parts, record.recipe)


def _label(name: str, found: dict[str, Any]) -> list[str]:
    keys = list(next(iter(found["metrics"].values())))
    rows = (
        [model, *(f"{own[key]:.4f}" for key in keys)] for model, own in found["metrics"].items()
    )
    return [
        f"<h3>{escape(name)}, with a mean of {found['mean']:.4g}</h3>",
        table(["", *map(TITLES.__getitem__, keys)], rows),
        _calibration(found["calibration"]),
    ]


def _calibration(bins: list[dict[str, Any]]) -> str:
    figure = Figure(figsize=(4.2, 3.6), layout="constrained")
    axes = figure.subplots()
    predicted, observed = ([part[key] for part in bins] for key in ("predicted", "observed"))
    axes.axline((0, 0), slope=1, color="#c5ccd6")
    axes.plot(predicted, observed, marker="o")
    axes.set(xlabel="predicted mean", ylabel="real mean")
    return picture(figure, "Real against predicted mean, in tenths of the test rows")
