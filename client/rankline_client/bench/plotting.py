"""The latency-throughput plot."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from rankline_contract.base.files import replacing
from rankline_contract.errors import ConfigError, DataError

from .results import Measurement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = (".png", ".svg", ".pdf")
_MARKERS = "osD^vPX"


def plot(
    sweeps: Mapping[str, Sequence[Measurement]], path: str | PathLike[str], *, title: str = ""
) -> None:
    """Draw p50 and p99 against throughput, one line for each labelled sweep."""
    from matplotlib.figure import Figure

    file = check_plot_path(Path(path))
    answered = {
        label: sorted(
            (result for result in results if result.p99_ms < math.inf),
            key=lambda result: (result.request_rate or 0, result.concurrency or 0),
        )
        for label, results in sweeps.items()
    }
    if not any(answered.values()):
        raise DataError("There is nothing to plot: no level got an answer from the model.")

    figure = Figure(figsize=(10, 4.6), dpi=130, layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, name in ((left, "p50"), (right, "p99")):
        for number, results in enumerate(answered.values()):
            _draw(axes, results, name, number, len(answered) == 1)
        axes.set_title(f"{name} latency", fontsize=11)
    _scale(left, right)
    legend = figure.legend(
        left.get_lines(),
        list(answered),
        loc="outside lower center",
        ncols=min(len(answered), 3),
        frameon=False,
    )
    # Labels are the caller's text, in which a dollar sign starts no formula.
    for text in [*legend.get_texts(), *([figure.suptitle(title)] if title else [])]:
        text.set_parse_math(False)
    with replacing(file) as scratch:
        figure.savefig(scratch)


def check_plot_path(path: Path) -> Path:
    if path.suffix.lower() not in FORMATS:
        raise ConfigError(f"Cannot draw {path}. End its name with {' or '.join(FORMATS)}.")
    return path


def _draw(axes: Axes, results: list[Measurement], name: str, number: int, annotate: bool) -> None:
    points = [(result.throughput, getattr(result, f"{name}_ms")) for result in results]
    marker = _MARKERS[number % len(_MARKERS)]
    axes.plot([x for x, _ in points], [y for _, y in points], marker=marker, markersize=4.5)
    for point, result in zip(points, results, strict=True) if annotate else ():
        level = f"{result.request_rate:g}/s" if result.request_rate else str(result.concurrency)
        axes.annotate(level, point, (-5, 4), textcoords="offset points", ha="right", fontsize=8)


def _scale(left: Axes, right: Axes) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

    left.set_yscale("log")
    left.margins(x=0.08, y=0.08)
    left.set_xlim(0, left.get_xlim()[1] * 1.03)
    lowest, highest = left.get_ylim()
    left.set_ylim(min(lowest, highest / 4), highest)
    left.set_ylabel("Milliseconds")
    left.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if highest < 1e3 * lowest else (1,)))
    left.yaxis.set_minor_formatter(NullFormatter())
    for axis in (left.xaxis, left.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    for axes in (left, right):
        axes.set_xlabel("Answers a second")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
