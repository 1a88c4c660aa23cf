"""From a row's raw numbers to finite values of a size that a network learns from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

# "robust": (signed_log((x - centre) / scale) - mean) / deviation. "criteo": ln(x + 3). "none": x.
Transform = Literal["robust", "criteo", "none"]

LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Numeric:
    """A numeric feature. A value is held between `low` and `high`, and a missing one is `fill`.

    A `flagged` feature adds a 0/1 input that says whether it was missing.
    """

    name: str
    fill: float = 0.0
    low: float = -LARGEST
    high: float = LARGEST
    centre: float = 0.0
    scale: float = 1.0
    mean: float = 0.0
    deviation: float = 1.0
    flagged: bool = False
    decimal_comma: bool = False


def signed_log(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.copysign(np.log1p(np.abs(values)), values)


class Scaler:
    def __init__(self, features: Sequence[Numeric], transform: Transform) -> None:
        def column(name: str) -> NDArray[np.float64]:
            return np.array([getattr(feature, name) for feature in features], np.float64)

        self._transform = transform
        self._fill, self._low, self._high = column("fill"), column("low"), column("high")
        self._centre, self._scale = column("centre"), column("scale")
        self._mean, self._deviation = column("mean"), column("deviation")
        self._flagged = column("flagged").nonzero()[0]

    def __call__(self, raw: NDArray[np.floating]) -> NDArray[np.float32]:
        """`raw` is [rows, features], with NaN for missing. The flags follow the features."""
        missing = np.isnan(raw)
        held = np.minimum(np.maximum(np.where(missing, self._fill, raw), self._low), self._high)
        # Training keeps raw numbers as float32, so requests are rounded likewise.
        values = held.astype(np.float32)
        if self._transform == "criteo":
            values = np.log(np.add(values, 3, dtype=np.float64)).astype(np.float32)
        elif self._transform == "robust":
            logs = signed_log((values - self._centre) / self._scale)
            values = ((logs - self._mean) / self._deviation).astype(np.float32)
        if len(self._flagged):
            return np.concatenate([values, missing[:, self._flagged]], axis=1, dtype=np.float32)
        return values
