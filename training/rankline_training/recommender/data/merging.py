"""Lays a newer item file over the attributes that a run has stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rankline_training.reading import AttributeTable

from .attributes import column_names, find_column, numbers_of, values_of


def merged(
    stored: AttributeTable | None, given: AttributeTable, ids: Sequence[str]
) -> AttributeTable:
    """A row for each of `ids`. A column keeps its stored name and kind, which filters rely on."""
    stored = stored or AttributeTable([], {}, {}, {}, None, [])
    result = AttributeTable(list(ids), {}, {}, {}, stored.title or given.title, [])
    matched = {find_column(given, name) for name in column_names(stored)}
    owners = dict.fromkeys(column_names(stored), stored)
    owners |= {name: given for name in column_names(given) if name not in matched}
    for name, owner in owners.items():
        tables = [table for table in (stored, given) if find_column(table, name) is not None]
        tables = tables if owner is stored else [given]
        read: Any = numbers_of if name in owner.numeric else values_of
        by_id: dict[str, Any] = {}
        for table in tables:
            by_id.update(zip(table.ids, read(table, name), strict=True))
        if name in owner.numeric:
            result.numeric[name] = np.array([by_id.get(id_, np.nan) for id_ in ids], np.float64)
            continue
        lists = [by_id.get(id_, []) for id_ in ids]
        if name in owner.multi:
            result.multi[name] = lists
        else:
            columns = result.text if name in owner.text else result.categorical
            columns[name] = [", ".join(values) or None for values in lists]
    return result
