"""The columns of labelled rows that describe the item, and their latest values.

A second stage is given only the ids of its candidates, so it must look such a column up.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import polars as pl

from rankline_contract.clicks.rows import RowSchema
from rankline_contract.clicks.second_stage import HISTORY_FEATURES
from rankline_training.reading.formats.table import join
from rankline_training.reading.report import PLACE

from .encoding import FrameEncoder
from .side_files import ItemValues, item_values

_LEAST_REPEATS = 20
# From one row of an item to its next, it changes at most this often, relative to another item's.
_CHANGES = 0.1


class ItemColumns:
    def __init__(self, encoder: FrameEncoder, head: pl.DataFrame, known: RowSchema | None) -> None:
        self._encoder, schema = encoder, encoder.schema
        self._id = encoder.found.get(schema.item or "", "")
        self._frames: list[pl.DataFrame] = []
        if known is not None:
            self.names = [name for name in known.item_columns if name in encoder.found]
        else:
            others = schema.user, schema.item, schema.position, *schema.user_columns
            names = [n for n in encoder.found if n not in (*others, *HISTORY_FEATURES)]
            self.names = list(_following(self._id, names, head)) if self._id else []

    def add(self, frame: pl.DataFrame) -> None:
        if self.names:
            columns = (self._encoder.found[name] for name in self.names)
            self._frames.append(self._latest(frame.select(self._id, PLACE, *columns)))
            if sum(map(len, self._frames)) > 2 * len(self._frames[0]):
                self._frames = [self._latest(join(self._frames))]

    def values(self, schema: RowSchema) -> ItemValues:
        if not self._frames:
            return {}
        names = [name for name in self.names if name in schema.item_columns]
        return item_values(self._encoder, self._latest(join(self._frames)), self._id, names)

    def _latest(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.filter(frame[self._id].is_last_distinct())


def _following(id_column: str, names: list[str], rows: pl.DataFrame) -> Iterator[str]:
    def changes(frame: pl.DataFrame, name: str) -> np.ndarray:
        return frame[name].ne_missing(frame[name].shift()).to_numpy()[1:]

    by_item = rows.sort(id_column, maintain_order=True)
    repeats, moves = ~changes(by_item, id_column), changes(rows, id_column)
    for name in names if min(repeats.sum(), moves.sum()) >= _LEAST_REPEATS else ():
        if changes(by_item, name)[repeats].mean() < _CHANGES * changes(rows, name)[moves].mean():
            yield name
