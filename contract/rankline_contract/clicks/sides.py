"""Joins the users' and the items' features to rows. Training and serving both do it here."""

from __future__ import annotations

from typing import Any

import numpy as np

from .items import ItemFeatures, ItemTable, row_of
from .rows import Encoded, RowSchema
from .subsets import Subset
from .users import UserRows


class Sides:
    """The rows are those of `schema.with_ids`. A row's own value comes before a looked-up one."""

    def __init__(self, schema: RowSchema, users: UserRows, items: ItemTable) -> None:
        self.users, self.items, self._schema = users, items, schema.with_ids
        self._of_user = Subset(self._schema, schema.only(schema.user_columns))
        # An attribute that is set at run time may stand for any other column.
        others = {schema.user, schema.item, schema.position, *schema.user_columns}
        self.of_item = Subset(self._schema, schema.only(set(schema.columns) - others))
        self._features = ItemFeatures(self.of_item.schema, items.attributes, self._item_rows)

    def join(self, rows: Encoded) -> None:
        self.join_users(rows)
        if self._schema.item and len(self.items):
            items = self.items.find(self._ids(rows, self._schema.item))
            self.of_item.fill(rows, self._features.of(items))

    def join_users(self, rows: Encoded) -> None:
        if self._schema.user and (found := self.users.find(self._ids(rows, self._schema.user))):
            self._of_user.fill(rows, found)

    def _ids(self, rows: Encoded, column: str) -> np.ndarray:
        return rows.keys[:, self._schema.single.index(column)]

    def _item_rows(self, items: list[int]) -> list[dict[str, Any]]:
        return [row_of(self.items.attributes.of(i), self.of_item.schema.columns) for i in items]
