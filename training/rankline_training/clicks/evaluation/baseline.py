"""Logistic regression on the same features, streamed, so that it learns from every row.

For a label that is a number, it is a linear regression.
"""

from __future__ import annotations

import numpy as np
from numba import njit

from ..data import Block, LabelledData, RowSource, Stream
from ..data.data import ROWS_AT_ONCE
from ..metrics import as_classes, auc, linear_fit, platt

# Adagrad's rates for the ids. They learn side by side, and validation picks one and its epoch.
_RATES = np.array([0.01, 0.02, 0.05, 0.1, 0.2, 0.4], np.float32)
_NUMBER_RATE = 0.1
_LARGEST_TABLE = 1 << 22
_ROWS_TO_SEE, _MOST_EPOCHS = 400_000, 20


@njit(cache=True, nogil=True, fastmath={"contract", "reassoc"})
def _run(
    state: np.ndarray,
    numbers: np.ndarray,
    places: np.ndarray,
    labels: np.ndarray,
    learn: bool,
    is_number: bool,
) -> np.ndarray:
    """`state` is [numbers, then hashed ids; weight and sum of squares; rates]."""
    logits = np.zeros((len(numbers), len(_RATES)), np.float32)
    for row in range(len(numbers)):
        for model in range(len(_RATES)):
            logit = np.float32(0)
            for column in range(numbers.shape[1]):
                logit += state[column, 0, model] * numbers[row, column]
            for place in places[row]:
                if place >= 0:
                    logit += state[place, 0, model]
            logits[row, model] = logit
            if not learn or np.isnan(labels[row]):
                continue
            error = np.float32((logit if is_number else 1 / (1 + np.exp(-logit))) - labels[row])
            for column in range(numbers.shape[1]):
                slope = error * numbers[row, column]
                state[column, 1, model] += slope * slope
                state[column, 0, model] -= (
                    _NUMBER_RATE * slope / np.sqrt(1 + state[column, 1, model])
                )
            for place in places[row]:
                if place >= 0:
                    state[place, 1, model] += error * error
                    state[place, 0, model] -= (
                        _RATES[model] * error / np.sqrt(1 + state[place, 1, model])
                    )
    return logits


class _Regression:
    def __init__(self, data: LabelledData, place: int) -> None:
        self._place, self._label = place, data.schema.labels[place]
        slots, self._first_id = len(data.schema.slot_features), data.schema.number_count + 1
        self._size = np.uint64(min(8 * len(data.train) * slots + 1, _LARGEST_TABLE))
        self._missing = self._first_id + int(self._size) + np.arange(slots)
        self._missing[np.diff(data.schema.slot_features, prepend=-1) == 0] = -1
        shape = self._first_id + int(self._size) + slots, 2, len(_RATES)
        self.state = np.zeros(shape, np.float32)

    def run(self, block: Block, learn: bool) -> np.ndarray:
        labels, numbers, keys = self._targets(block), block.numbers, block.keys
        numbers = np.column_stack((numbers, np.ones(len(labels), np.float32)))
        places = np.where(keys, (keys % self._size).view(np.int64) + self._first_id, self._missing)
        return _run(self.state, numbers, places, labels, learn, self._label.is_number)

    def predict(self, rows: RowSource) -> tuple[np.ndarray, np.ndarray]:
        """Of the rows that have the label."""
        labels, logits = [], []
        for start in range(0, len(rows), ROWS_AT_ONCE):
            block = rows.read(start, min(start + ROWS_AT_ONCE, len(rows)))
            labels.append(self._targets(block))
            logits.append(self.run(block, learn=False))
        known = ~np.isnan(np.concatenate(labels))
        return np.concatenate(labels)[known], np.concatenate(logits)[known]

    def _targets(self, block: Block) -> np.ndarray:
        label, values = self._label, np.ascontiguousarray(block.labels[:, self._place])
        return (values - label.mean) / label.deviation if label.is_number else values


def logistic_regression(data: LabelledData, place: int, seed: int) -> np.ndarray:
    """Its margins for one label's test rows. Validation picks its rate, epoch and calibration."""
    label = data.schema.labels[place]
    calibrated = linear_fit if label.is_number else platt
    regression, best = _Regression(data, place), (-1.0, np.zeros(0, np.float32), (1.0, 0.0))
    for epoch in range(min(-(-_ROWS_TO_SEE // len(data.train)), _MOST_EPOCHS)):
        for block in Stream(
            data.train, ROWS_AT_ONCE, seed=seed, epoch=epoch, shuffle=True, drop_last=False
        ):
            regression.run(block, learn=True)
        labels, logits = regression.predict(data.validation)
        for model, own in enumerate(logits.T):
            if (score := auc(as_classes(labels, label.is_number), own)) > best[0]:
                best = score, regression.state[:, :1, model, None].copy(), calibrated(labels, own)
    _, regression.state[:, :1], (scale, shift) = best
    margins = regression.predict(data.test)[1][:, 0] * scale + shift
    return margins * label.deviation + label.mean if label.is_number else margins
