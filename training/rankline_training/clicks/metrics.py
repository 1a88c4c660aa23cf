"""How good and how honest a model's probabilities are."""

from __future__ import annotations

from typing import Any

import numpy as np

AUC = "auc"
TITLES = {
    AUC: "AUC",
    "gauc": "GAUC",
    "logloss": "Log loss",
    "rmse": "RMSE",
    "calibration": "Calibration",
    "calibration_error": "Calibration error",
}
_BINS = 10
_NEWTON_STEPS = 25
# In nats. Chance alone gives a fit of two parameters more than this once in twenty times.
_SIGNIFICANT_GAIN = 3.0


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The exact chance that a click outscores a non-click, a tie counting half."""
    clicked, others = np.sort(scores[labels > 0]), np.sort(scores[labels == 0])
    if not (len(clicked) and len(others)):
        return 0.5
    halves = (
        others.searchsorted(clicked, "left").sum() + others.searchsorted(clicked, "right").sum()
    )
    return int(halves) / (2 * len(clicked) * len(others))


def auc_difference_error(labels: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> float | None:
    """DeLong's standard error of the difference between two AUCs on the same rows."""
    clicked, variance = labels > 0, 0.0
    if min(clicked.sum(), (~clicked).sum()) < 2:
        return None
    for own in (clicked, ~clicked):
        gaps = _share_below(ours[own], ours[~own]) - _share_below(theirs[own], theirs[~own])
        variance += gaps.var(ddof=1) / len(gaps)
    return float(variance**0.5)


def _share_below(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    others = np.sort(others)
    halves = others.searchsorted(scores, "left") + others.searchsorted(scores, "right")
    return halves / (2 * len(others))


def as_classes(labels: np.ndarray, is_number: bool) -> np.ndarray:
    """For an AUC, a number counts as 1 above its median, or at it if that is its highest."""
    if not is_number or not len(labels):
        return labels
    median = np.median(labels)
    return (labels > median if median < labels.max() else labels == median).astype(np.float32)


def grouped_auc(labels: np.ndarray, scores: np.ndarray, users: np.ndarray) -> tuple[float, int]:
    """The plain mean of the AUCs of the users who have both labels, and their number."""
    order = np.lexsort((scores, users))
    order = order[users[order] != 0]
    labels, scores, users = labels[order].astype(np.float64), scores[order], users[order]
    new_user = np.diff(users, prepend=np.uint64(0)) != 0
    user = new_user.cumsum() - 1
    tie = (new_user | (np.diff(scores, prepend=np.nan) != 0)).cumsum() - 1
    places = np.arange(1, len(labels) + 1) - new_user.nonzero()[0][user]
    ranks = (np.bincount(tie, places) / np.bincount(tie))[tie]
    hits, misses, sums = (np.bincount(user, each) for each in (labels, 1 - labels, ranks * labels))
    both = (hits > 0) & (misses > 0)
    each = (sums - hits * (hits + 1) / 2)[both] / (hits * misses)[both]
    return float(each.mean()) if len(each) else 0.5, len(each)


def log_loss(labels: np.ndarray, logits: np.ndarray) -> float:
    return float(np.logaddexp(0, np.where(labels > 0, -logits, logits)).mean(dtype=np.float64))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def calibration_bins(labels: np.ndarray, means: np.ndarray) -> list[dict[str, Any]]:
    """The predicted and the real mean in each tenth of the rows, by prediction."""
    bins = np.quantile(means, np.arange(1, _BINS) / _BINS).searchsorted(means)
    rows, predicted, clicks = (np.bincount(bins, w) for w in (None, means, labels))
    return [
        {"rows": int(count), "predicted": float(sum_ / count), "observed": float(hits / count)}
        for count, sum_, hits in zip(rows, predicted, clicks, strict=True)
        if count
    ]


def summary(labels: np.ndarray, margins: np.ndarray, is_number: bool = False) -> dict[str, float]:
    """`margins` are logits, or for a number the predictions themselves."""
    means = margins if is_number else sigmoid(margins)
    bins = calibration_bins(labels, means)
    error = sum(part["rows"] * abs(part["predicted"] - part["observed"]) for part in bins)
    if is_number:
        loss = {"rmse": float(np.sqrt(np.square(means - labels, dtype=np.float64).mean()))}
    else:
        loss = {"logloss": log_loss(labels, margins)}
    return {
        AUC: auc(as_classes(labels, is_number), margins),
        **loss,
        "calibration": float(means.sum(dtype=np.float64) / (labels.sum(dtype=np.float64) or 1)),
        "calibration_error": error / len(labels),
    }


def linear_fit(labels: np.ndarray, outputs: np.ndarray) -> tuple[float, float]:
    """As `platt`, for a number."""
    design = np.column_stack((outputs, np.ones(len(outputs))))
    fitted = np.linalg.lstsq(design, labels, rcond=None)[0]
    before, after = (np.square(design @ line - labels).sum() for line in ((1, 0), fitted))
    if fitted[0] <= 0 or len(labels) / 2 * (before - after) <= _SIGNIFICANT_GAIN * before:
        return 1.0, 0.0
    return float(fitted[0]), float(fitted[1])


def platt(labels: np.ndarray, logits: np.ndarray) -> tuple[float, float]:
    """The scale and shift that calibrate `logits`; (1, 0) unless they are clearly off."""
    if not len(labels):
        return 1.0, 0.0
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
