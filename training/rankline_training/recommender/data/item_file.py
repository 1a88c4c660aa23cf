"""The item file's raw values as a run stores them, for filters and for replies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rankline_contract.base.arrays import Arrays
from rankline_contract.catalogue.attributes import pack_attributes
from rankline_contract.catalogue.items import Catalogue
from rankline_training.reading import AttributeTable

from .attributes import column_names, find_column, numbers_of, values_of


def raw_attributes(item_ids: Sequence[str], table: AttributeTable) -> Arrays:
    """The content of the attribute file for the catalogue `item_ids`."""
    numbers = {
        name: [number if math.isfinite(number) else None for number in values.tolist()]
        for name, values in table.numeric.items()
    }
    row_of = {item_id: row for row, item_id in enumerate(table.ids)}
    rows = [row_of.get(item_id, -1) for item_id in item_ids]
    columns = {}
    given: dict[str, Any] = {**table.text, **table.categorical, **table.multi, **numbers}
    for name, values in given.items():
        padded = [*(None if value in ("", []) else value for value in values), None]
        columns[name] = [padded[row] for row in rows]
    return pack_attributes(columns, table.title, list(table.text))


def stored_table(catalogue: Catalogue) -> AttributeTable | None:
    """A run's attributes as they were read, with a row for each item. None if it has none."""
    attributes = catalogue.attributes
    if not attributes.names:
        return None
    table = AttributeTable(list(catalogue.ids), {}, {}, {}, attributes.title, [])
    for name in attributes.names:
        values: list[Any] = [
            attributes.of(item, (name,)).get(name) for item in range(len(catalogue))
        ]
        example = next(value for value in values if value is not None)
        if isinstance(example, list):
            table.multi[name] = [value or [] for value in values]
        elif isinstance(example, str):
            (table.text if name in attributes.prose else table.categorical)[name] = values
        else:
            table.numeric[name] = np.array(values, np.float64)
    return table


def merged(
    stored: AttributeTable | None, given: AttributeTable, ids: Sequence[str]
) -> AttributeTable:
    """`given` over `stored`, for `ids`. A column keeps its name and kind, which filters rely on."""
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
