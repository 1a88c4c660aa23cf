"""A click run's report."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

from rankline_training.runs.html import learning_curves, page, paragraph, picture, table
from rankline_training.runs.record import RunRecord

from .metrics import AUC


def render_click_report(record: RunRecord) -> str:
    data, evaluation, training = record.data, record.evaluation, record.training
    fits = {name: curve for name, curve in training.curves.items() if AUC in curve[-1]}
    rows = (
        [name, *(f"{value:.4f}" for value in figures.values())]
        for name, figures in evaluation["metrics"].items()
    )
    parts = [
        paragraph(
            f"{data.rows['train']:,} training rows and {data.table_rows:,} table rows, at "
            f"{evaluation['samples_per_second']:,.0f} samples a second on "
            f"{record.recipe['device']}. The run took {training.seconds:.0f} s."
        ),
        *map(paragraph, evaluation["notes"] + data.notes),
        f"<h2>Test: {evaluation['rows']:,} rows, {evaluation['click_rate']:.1%} clicked</h2>",
        table(["", "AUC", "Log loss", "Calibration", "Calibration error"], rows),
        paragraph(
            "Calibration is predicted clicks over real ones. Its error is the mean gap between the "
            "predicted and the real click rate, over the ten points below."
        ),
        _calibration(evaluation["calibration"]),
        "<h2>Learning curves</h2>",
        learning_curves(fits, AUC),
    ]
    return page(parts, record.recipe)


def _calibration(bins: list[dict[str, Any]]) -> str:
    figure = Figure(figsize=(4.2, 3.6), layout="constrained")
    axes = figure.subplots()
    predicted, observed = ([part[key] for part in bins] for key in ("predicted", "observed"))
    axes.axline((0, 0), slope=1, color="#c5ccd6")
    axes.plot(predicted, observed, marker="o")
    axes.set(xlabel="predicted click rate", ylabel="real click rate")
    return picture(figure, "Real against predicted click rate, in tenths of the test rows")
