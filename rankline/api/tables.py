"""Lists as the rows of a table."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl

from rankline_contract.catalogue.conditions import as_key
from rankline_contract.catalogue.items import Catalogue

_COLUMNS: dict[str, Any] = {
    "user_id": pl.String,
    "rank": pl.Int32,
    "item_id": pl.String,
    "score": pl.Float32,
}
# An erasure would take a table with these for a dump.
_RESERVED = ("time", "session")


class ListTable:
    def __init__(self, request: Any, catalogue: Catalogue) -> None:
        """`self.request` is the one to make replies for, since attributes are joined here."""
        self.request = request.model_copy(update={"attributes": False})
        details = ["title"] * request.titles + ["reason", "reason_item_id"] * request.explain
        self._schema = _COLUMNS | dict.fromkeys(details, pl.String)
        asked = request.attributes
        names = catalogue.attributes.names if asked is True else dict.fromkeys(asked or ())
        columns = {self._column_name(name): _column(catalogue, name) for name in names}
        ids = {"item_id": list(catalogue.ids)} if columns else {}
        self._attributes = pl.DataFrame(ids | columns)

    def of(self, replies: dict[str, dict[str, Any]]) -> pl.DataFrame:
        rows = [
            (user, rank, item["id"], item["score"], *self._details(item))
            for user, reply in replies.items()
            for rank, item in enumerate(reply["items"], 1)
        ]
        frame = pl.DataFrame(rows, self._schema, orient="row")
        if self._attributes.width:
            return frame.join(self._attributes, "item_id", "left", maintain_order="left")
        return frame

    def _details(self, item: dict[str, Any]) -> list[str | None]:
        details = [item["title"]] if "title" in item else []
        if reason := item.get("reason"):
            details += reason["kind"], reason.get("item_id")
        return details

    def _column_name(self, name: str) -> str:
        return f"attributes.{name}" if name in (*self._schema, *_RESERVED) else name


def audience_table(scored: Iterable[tuple[str, float]], item_id: str, k: int) -> pl.DataFrame:
    best = heapq.nlargest(k, scored, key=itemgetter(1))
    rows = [(user, rank, item_id, score) for rank, (user, score) in enumerate(best, 1)]
    return pl.DataFrame(rows, _COLUMNS, orient="row")


def _column(catalogue: Catalogue, name: str) -> pl.Series:
    """Changes at run time may have mixed numbers, texts and lists."""
    values: list[Any] = list(catalogue.attributes.values(name, np.arange(len(catalogue))))
    kinds = set(map(type, values)) - {type(None)}
    if list in kinds:
        lists = [
            v if v is None else [*map(as_key, v if isinstance(v, list) else [v])] for v in values
        ]
        return pl.Series(lists, dtype=pl.List(pl.String))
    if str in kinds or not kinds:
        return pl.Series([v if v is None else as_key(v) for v in values], dtype=pl.String)
    return pl.Series(values, dtype=pl.Float64 if float in kinds else None, strict=False)
