"""A report's learning curves, on axes that keep a small change small."""

from __future__ import annotations

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..fit.schedule import Record, best_round
from .conclusion import validation_title
from .html import heading, picture

# The loss axis spans at least this share of the loss.
_LEAST_SPAN = 0.25


def learning_curves(curves: dict[str, list[Record]], metric: str, floor: float = 0.0) -> list[str]:
    if not curves:
        return []
    description = f"Loss and {validation_title(metric)} during training"
    return [heading("Learning curves"), picture(draw(curves, metric, floor), description)]


def draw(curves: dict[str, list[Record]], metric: str, floor: float = 0.0) -> Figure:
    """`floor` is the score of a model that has learned nothing, where the axis starts."""
    figure = Figure(figsize=(9, 2.6 * len(curves)))
    figure.set_layout_engine("constrained", hspace=0.1, wspace=0.06)
    rows = figure.subplots(len(curves), 2, squeeze=False)
    for (model, records), (left, right) in zip(curves.items(), rows, strict=True):
        along = "steps" if any("paused_at" in record for record in records) else "epoch"
        losses = _plot(left, records, along, "loss", f"{model}: training loss")
        low, high = min(losses), max(losses)
        margin = max(_LEAST_SPAN * abs(high) - (high - low), 0.1 * (high - low), 1e-6) / 2
        left.set_ylim(low - margin, high + margin)
        if (best := best_round(records, metric)) is None:
            right.remove()
            continue
        scores = _plot(right, records, along, metric, f"{model}: {validation_title(metric)}")
        low = min(floor, *scores)
        right.set_ylim(low, low + 1.15 * max(max(scores) - low, 0.01))
        point = records[best][along], records[best][metric]
        right.plot(*point, "o", ms=10, mfc="none", color="#23794a")
        right.annotate("kept", point, (0, -18), textcoords="offset points", ha="center")
    return figure


def _plot(axes: Axes, records: list[Record], along: str, key: str, title: str) -> list[float]:
    shown = [record for record in records if key in record]
    values = [record[key] for record in shown]
    axes.plot([record[along] for record in shown], values, marker=".")
    axes.set(title=title, xlabel=along, xlim=(0, 1.05 * records[-1][along]))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return values
