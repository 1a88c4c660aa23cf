"""Logistic regression on the same features, streamed, so that it learns from every row."""

from __future__ import annotations

import numpy as np
from numba import njit

from ..data import Block, LabelledData, RowSource, Stream
from ..task import ROWS_AT_ONCE, Predictions
from .metrics import auc, platt

# Adagrad's rates for the ids. They learn side by side, and validation picks one and its epoch.
_RATES = np.array([0.01, 0.02, 0.05, 0.1], np.float32)
_NUMBER_RATE = 0.1
_LARGEST_TABLE = 1 << 22
_ROWS_TO_SEE, _MOST_EPOCHS = 400_000, 20


@njit(cache=True, nogil=True, fastmath={"contract", "reassoc"})
def _run(
    state: np.ndarray, numbers: np.ndarray, places: np.ndarray, labels: np.ndarray, learn: bool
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
            if not learn:
                continue
            error = np.float32(1 / (1 + np.exp(-logit)) - labels[row])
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
    def __init__(self, data: LabelledData) -> None:
        slots, self._first_id = len(data.schema.slot_features), data.schema.number_count + 1
        self._size = np.uint64(min(8 * len(data.train) * slots + 1, _LARGEST_TABLE))
        self._missing = self._first_id + int(self._size) + np.arange(slots)
        self._missing[np.diff(data.schema.slot_features, prepend=-1) == 0] = -1
        shape = self._first_id + int(self._size) + slots, 2, len(_RATES)
        self.state = np.zeros(shape, np.float32)

    def run(self, block: Block, learn: bool) -> np.ndarray:
        labels, numbers, keys = block.labels, block.numbers, block.keys
        numbers = np.column_stack((numbers, np.ones(len(labels), np.float32)))
        places = np.where(keys, (keys % self._size).view(np.int64) + self._first_id, self._missing)
        return _run(self.state, numbers, places, labels, learn)

    def predict(self, rows: RowSource) -> Predictions:
        labels, logits = [], []
        for start in range(0, len(rows), ROWS_AT_ONCE):
            block = rows.read(start, min(start + ROWS_AT_ONCE, len(rows)))
            labels.append(block.labels)
            logits.append(self.run(block, learn=False))
        return Predictions(np.concatenate(labels), np.concatenate(logits))


def logistic_regression(data: LabelledData, seed: int) -> Predictions:
    """Its test predictions, with the rate, epoch and calibration that did best on validation."""
    regression, best = _Regression(data), (-1.0, np.zeros(0, np.float32), (1.0, 0.0))
    for epoch in range(min(-(-_ROWS_TO_SEE // len(data.train)), _MOST_EPOCHS)):
        for block in Stream(
            data.train, ROWS_AT_ONCE, seed=seed, epoch=epoch, shuffle=True, drop_last=False
        ):
            regression.run(block, learn=True)
        labels, logits = regression.predict(data.validation)
        for model, own in enumerate(logits.T):
            if (score := auc(labels, own)) > best[0]:
                best = score, regression.state[:, :1, model, None].copy(), platt(labels, own)
    _, regression.state[:, :1], (scale, shift) = best
    labels, logits = regression.predict(data.test)
    return Predictions(labels, logits[:, 0] * scale + shift)
