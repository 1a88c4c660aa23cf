"""Hit rate and NDCG of the top ten, against the distinct items that a user chose next."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

TOP = 10
_GAINS = 1 / np.log2(np.arange(TOP) + 2)
_IDEAL = _GAINS.cumsum()


def ndcg_of_each(lists: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> np.ndarray:
    """Normalised by the best that a list of ten could do, so a large basket can reach 1."""
    scores = np.zeros(len(lists))
    for row, (items, wanted) in enumerate(zip(lists, targets, strict=True)):
        hits = (items[:TOP, None] == wanted).any(1)
        scores[row] = _GAINS[: len(hits)] @ hits / _IDEAL[min(len(wanted), TOP) - 1]
    return scores


def summary(scores: np.ndarray) -> dict[str, float]:
    return {"hr@10": float((scores > 0).mean()), "ndcg@10": float(scores.mean())}
