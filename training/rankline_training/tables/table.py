"""One row for each 64-bit key: created by its first push, given a vector once its score is high
enough, and deleted when it fades."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import rules
from .batches import Pushes
from .config import TableConfig
from .disk import DiskTier
from .layout import Layout
from .memory import MemoryTier
from .paddle import OLDEST
from .rows import Rows, runs_of_shards


class SparseTable:
    def __init__(
        self, config: TableConfig, widths: Sequence[int], seed: int, disk_folder: Path | None = None
    ) -> None:
        self.config, self.seed, self.disk_folder = config, seed, disk_folder
        self.layout = Layout(config, widths)
        self.days = 0
        self._memory = MemoryTier(self.layout)
        self._disk = (
            DiskTier(self.layout, config.shard_num, disk_folder) if config.disk_tier else None
        )
        self._rules = rules.numbers_of(config.embed), rules.numbers_of(config.embedx)
        self._coefficients = float(config.nonclk_coeff), float(config.click_coeff)
        self._refused = 0

    def __len__(self) -> int:
        return len(self._memory) + len(self._disk or ())

    def pull(self, keys: np.ndarray, servable_only: bool = False) -> np.ndarray:
        """Each key's first-order weight and vector, [n, 1 + widest]. What is absent is zero."""
        limits = -math.inf, math.inf
        if servable_only:
            limits = float(self.config.base_threshold), float(self.config.delta_keep_days)
        rows = self._find(keys)
        values = np.zeros((len(keys), 1 + self.layout.widest), np.float32)
        rules.read(self._memory.store, rows, self._coefficients + limits, values)
        return values

    def push(self, pushes: Pushes) -> None:
        keys, features, sums = pushes
        rows = self._find(keys)
        if len(new := np.flatnonzero(rows < 0)):
            rows[new] = self._memory.create(keys[new], features[new])
        admitted = np.empty(len(rows), np.int64)
        scoring = *self._coefficients, float(self.config.embedx_threshold)
        admissions, refusals = rules.update(
            self._memory.store, rows, (sums.ravel(), sums.shape[1]), self._rules, scoring, admitted
        )
        if admissions:
            admitted = admitted[:admissions]
            keys, width = self._memory.heads["key"][admitted], self.layout.widest
            vectors = rules.initial_vectors(self.config.embedx, self.seed, keys, width)
            self._memory.admit(admitted, vectors)
        self._refused += refusals
        if refusals and self._refused == refusals:
            warnings.warn(
                "Some table rows got a gradient that is not finite, and kept their weights. "
                "statistics() counts them. Lower the learning rate if this goes on.",
                RuntimeWarning,
                stacklevel=2,
            )

    def end_day(self) -> dict[str, int]:
        """Decay the counters, delete the rows that have faded, and move idle ones to disk."""
        deleted = self._sweep(lambda rows: self._decay(rows) & _grow_older(rows))
        return {"deleted": deleted, "demoted": self._next_day(), "rows": len(self)}

    def servable(self, rows: Any) -> np.ndarray:
        config = self.config
        fresh = rows["unseen_days"] <= min(config.delta_keep_days, OLDEST)
        return fresh & (config.score(rows["show"], rows["click"]) >= config.base_threshold)

    def chunks(self) -> Iterator[Rows]:
        """Every row. A chunk holds neighbouring shards of one tier."""
        for places in runs_of_shards(self._memory.heads["key"], self.config.shard_num):
            yield self._memory.copy(places)
        if self._disk:
            yield from self._disk.chunks()

    def insert(self, rows: Rows) -> None:
        """Add whole rows whose keys are new, each to the tier where its age puts it."""
        if self._disk is not None:
            cold = self._is_cold(rows)
            self._disk.put(rows.take(cold))
            rows = rows.take(~cold)
        self._memory.insert(rows)

    def statistics(self) -> dict[str, int]:
        counts = {"rows": len(self), "admitted": 0, "servable": 0}
        heads = self._memory.heads
        for places in self._memory.chunks():
            chunk = heads[places[0] : places[-1] + 1]
            counts["admitted"] += int(np.count_nonzero(chunk["block"]))
            counts["servable"] += int(np.count_nonzero(self.servable(chunk)))
        for rows in self._disk.chunks() if self._disk else ():
            counts["admitted"] += int(np.count_nonzero(rows["size"]))
            counts["servable"] += int(np.count_nonzero(self.servable(rows)))
        return counts | {
            "on_disk": len(self._disk or ()),
            "memory_bytes": self._memory.nbytes,
            "non_finite_gradients": self._refused,
        }

    def _find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row in memory, or -1. Rows on disk come back first."""
        rows = self._memory.find(keys)
        if self._disk and len(missing := np.flatnonzero(rows < 0)):
            self._memory.insert(self._disk.pop(keys[missing]))
            rows[missing] = self._memory.find(keys[missing])
        return rows

    def _sweep(self, keep: Callable[[Any], np.ndarray]) -> int:
        return self._memory.sweep(keep) + (self._disk.sweep(keep) if self._disk else 0)

    def _decay(self, rows: Any) -> np.ndarray:
        config = self.config
        rows["show"][:] *= config.show_click_decay_rate
        rows["click"][:] *= config.show_click_decay_rate
        recent = rows["unseen_days"] <= min(config.delete_after_unseen_days, OLDEST)
        return recent & (config.score(rows["show"], rows["click"]) >= config.delete_threshold)

    def _next_day(self) -> int:
        self.days += 1
        if self._disk is None:
            return 0
        heads = self._memory.heads
        for places in self._memory.chunks():
            self._disk.put(self._memory.copy(places[self._is_cold(heads[places])]))
        return self._memory.sweep(lambda rows: ~self._is_cold(rows))

    def _is_cold(self, rows: Any) -> np.ndarray:
        return rows["unseen_days"] > min(self.config.ssd_unseenday_threshold, OLDEST)


def _grow_older(rows: Any) -> np.ndarray:
    ages = rows["unseen_days"]
    ages += ages < OLDEST
    return np.ones(len(ages), bool)
