"""A model's figures for each label, beside those of the baseline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rankline_contract.clicks.rows import Label

from .. import metrics
from ..data import LabelledData
from .baseline import logistic_regression

BASELINE, NUMBER_BASELINE = "logistic-regression", "linear-regression"


def mean_auc(kinds: Sequence[Label], labels: np.ndarray, margins: np.ndarray) -> float:
    scores = [
        metrics.auc(metrics.as_classes(labels[rows, at], label.is_number), margins[rows, at])
        for at, label, rows in _each(kinds, labels)
    ]
    return float(np.mean(scores))


def test_report(
    data: LabelledData, labels: np.ndarray, margins: np.ndarray, model: str, seed: int
) -> dict[str, Any]:
    """Its `metrics` and `calibration` are the first label's."""
    found = {}
    for place, label, rows in _each(data.schema.labels, labels):
        baseline = NUMBER_BASELINE if label.is_number else BASELINE
        rivals = {model: margins[rows, place], baseline: logistic_regression(data, place, seed)}
        users = None if data.test_users is None else data.test_users[rows]
        found[label.name] = _figures(label, labels[rows, place], rivals, users)
    first = next(iter(found.values()))
    main = {"click_rate": first["mean"], **{key: first[key] for key in ("metrics", "calibration")}}
    return {"rows": len(data.test), **main, "labels": found}


def _each(kinds: Sequence[Label], labels: np.ndarray) -> Iterator[tuple[int, Label, np.ndarray]]:
    """With the rows that have the label."""
    return ((place, label, ~np.isnan(labels[:, place])) for place, label in enumerate(kinds))


def _figures(
    label: Label, real: np.ndarray, rivals: dict[str, np.ndarray], users: np.ndarray | None
) -> dict[str, Any]:
    rows, counted = {}, 0
    classes = metrics.as_classes(real, label.is_number)
    for name, margins in rivals.items():
        rows[name] = metrics.summary(real, margins, label.is_number)
        if users is not None:
            score, counted = metrics.grouped_auc(classes, margins, users)
            rows[name] |= {"gauc": score} if counted else {}
    own = next(iter(rivals.values()))
    return {
        "mean": float(real.mean(dtype=np.float64)),
        "users": counted,
        "metrics": rows,
        "difference_error": metrics.auc_difference_error(classes, *rivals.values()),
        "calibration": metrics.calibration_bins(
            real, own if label.is_number else metrics.sigmoid(own)
        ),
    }
