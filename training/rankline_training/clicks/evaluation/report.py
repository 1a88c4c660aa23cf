"""A click run's report."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

from rankline_training.runs import html
from rankline_training.runs.conclusion import Comparison, convergence
from rankline_training.runs.curves import learning_curves
from rankline_training.runs.html import heading, paragraph, picture, table
from rankline_training.runs.record import RunRecord

from ..metrics import AUC, TITLES

# Of the AUC, in which a thousandth or two already counts.
_GAIN = 0.002
_CHANCE = 0.5


def render_click_report(record: RunRecord, name: str) -> str:
    data, evaluation, curves = record.data, record.evaluation, record.training.curves
    # A run of version 4 or before has one label, and does not name it.
    labels = evaluation.get("labels") or {"click": evaluation | {"mean": evaluation["click_rate"]}}
    fits = {model: curve for model, curve in curves.items() if AUC in curve[-1]}
    conclusion = [_verdict(label, found) for label, found in labels.items()]
    conclusion += [
        paragraph(convergence("The model", curve, AUC, "epochs", _GAIN)) for curve in fits.values()
    ]
    parts = [
        heading(f"Test results on {evaluation['rows']:,} rows"),
        paragraph(
            "Calibration is the predicted mean divided by the real one, so 1 is best. Its error is "
            "the mean gap between the two, over the ten points of the plot. GAUC, where rows name "
            "a user, is the mean AUC within users. The standard error of a difference in AUC is "
            "DeLong's, which takes the rows to be independent."
        ),
        *(part for pair in labels.items() for part in _label(*pair)),
        *learning_curves(fits, AUC, _CHANCE),
        paragraph(
            f"Training ran at {evaluation['samples_per_second']:,.0f} samples a second, and the "
            f"embedding tables have {data.table_rows:,} rows."
        ),
    ]
    return html.page(name, record, f"{data.rows['train']:,} training rows", conclusion, parts)


def _verdict(label: str, found: dict[str, Any]) -> str:
    (model, ours), (baseline, theirs) = found["metrics"].items()
    metric = "AUC (for values above the median)" if "rmse" in ours else "AUC"
    rows = sum(part["rows"] for part in found["calibration"])
    result = Comparison(metric, ours[AUC], theirs[AUC], found.get("difference_error"), rows)
    headline = result.verdict(
        f"At predicting “{label}”, the model that will be served ({model})",
        f"the baseline, a {baseline.replace('-', ' ')}",
    )
    return html.verdict(result.outcome, headline, result.evidence())


def _label(name: str, found: dict[str, Any]) -> list[str]:
    model, baseline = metrics = found["metrics"]
    keys = list(metrics[model])
    rows = ([row, *(f"{own[key]:.4f}" for key in keys)] for row, own in metrics.items())
    marks = {model: [html.SERVED], baseline: [html.BASELINE]}
    return [
        heading(f"{name}, with a mean of {found['mean']:.4g}", level=3),
        table(["Model", *map(TITLES.__getitem__, keys)], rows, marks),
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
