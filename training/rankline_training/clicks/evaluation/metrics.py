"""How good and how honest a model's probabilities are."""

from __future__ import annotations

from typing import Any

import numpy as np

AUC = "auc"
_BINS = 10
_NEWTON_STEPS = 25
# In nats. Chance alone gives a fit of two parameters more than this once in twenty times.
_SIGNIFICANT_GAIN = 3.0


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The exact chance that a click outscores a non-click, a tie counting half."""
    clicked, others = np.sort(scores[labels > 0]), np.sort(scores[labels == 0])
    halves = (
        others.searchsorted(clicked, "left").sum() + others.searchsorted(clicked, "right").sum()
    )
    return int(halves) / (2 * len(clicked) * len(others))


def log_loss(labels: np.ndarray, logits: np.ndarray) -> float:
    return float(np.logaddexp(0, np.where(labels > 0, -logits, logits)).mean(dtype=np.float64))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def calibration_bins(labels: np.ndarray, logits: np.ndarray) -> list[dict[str, Any]]:
    """The predicted and the real click rate in each tenth of the rows, by prediction."""
    bins = np.quantile(logits, np.arange(1, _BINS) / _BINS).searchsorted(logits)
    rows, predicted, clicks = (np.bincount(bins, w) for w in (None, sigmoid(logits), labels))
    return [
        {"rows": int(count), "predicted": float(sum_ / count), "observed": float(hits / count)}
        for count, sum_, hits in zip(rows, predicted, clicks, strict=True)
        if count
    ]


def summary(labels: np.ndarray, logits: np.ndarray) -> dict[str, float]:
    bins = calibration_bins(labels, logits)
    error = sum(part["rows"] * abs(part["predicted"] - part["observed"]) for part in bins)
    return {
        AUC: auc(labels, logits),
        "logloss": log_loss(labels, logits),
        "calibration": float(sigmoid(logits).sum(dtype=np.float64) / np.count_nonzero(labels)),
        "calibration_error": error / len(labels),
    }


def platt(labels: np.ndarray, logits: np.ndarray) -> tuple[float, float]:
    """The scale and shift that calibrate `logits`; (1, 0) unless they are clearly off."""
    design = np.column_stack((logits, np.ones(len(logits))))
    fitted, step = np.array([1.0, 0.0]), np.zeros(2)
    best = unchanged = log_loss(labels, design @ fitted)
    for _ in range(_NEWTON_STEPS):
        if (loss := log_loss(labels, design @ (fitted - step))) > best:
            step /= 2
            continue
        fitted, best = fitted - step, loss
        chances = sigmoid(design @ fitted)
        # Pulled gently towards no change, which keeps rows that separate perfectly finite.
        curvature = (design.T * (chances * (1 - chances))) @ design + np.eye(2)
        step = np.linalg.solve(curvature, design.T @ (chances - labels) + fitted - (1, 0))
        if np.abs(step).max() < 1e-4:
            break
    if fitted[0] <= 0 or (unchanged - best) * len(labels) < _SIGNIFICANT_GAIN:
        return 1.0, 0.0
    return float(fitted[0]), float(fitted[1])
