"""Some of a schema's columns, and where they lie in its encoded rows."""

from __future__ import annotations

import numpy as np

from .rows import Encoded, RowSchema


class Subset:
    def __init__(self, whole: RowSchema, schema: RowSchema) -> None:
        self.schema, self._is_whole = schema, schema is whole
        self.numbers = [whole.numeric.index(name) for name in schema.numeric]
        self.slots: list[int] = []
        # A list is missing if its first slot is.
        self._first_slots: list[int] = []
        for index, name in enumerate(schema.categorical):
            first = whole.slot_features.index(whole.categorical.index(name))
            count = schema.slot_features.count(index)
            self.slots += range(first, first + count)
            self._first_slots += [first] * count

    def of(self, rows: Encoded) -> Encoded:
        if self._is_whole:
            return rows
        return Encoded(rows.numbers[:, self.numbers], rows.keys[:, self.slots])

    def fill(self, rows: Encoded, values: Encoded) -> None:
        """Where `rows` lack a value. `values` has these columns, for each row or once for all."""
        numbers, keys = self.of(rows)
        rows.numbers[:, self.numbers] = np.where(np.isnan(numbers), values.numbers, numbers)
        rows.keys[:, self.slots] = np.where(rows.keys[:, self._first_slots], keys, values.keys)
