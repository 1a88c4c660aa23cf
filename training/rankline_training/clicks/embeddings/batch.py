"""One rank's share of a batch of labelled rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class ClickBatch:
    labels: Tensor
    numbers: Tensor
    ids: np.ndarray
    """[batch, slots]: a static table's rows, or the keys of dynamic ones."""
    total: int
    """The rows of the whole batch, on all ranks."""
