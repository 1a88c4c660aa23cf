"""An open log, of events or of labelled rows, whose columns have their roles."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import polars as pl

from rankline_contract.errors import ConfigError, DataError

from ..columns import times
from ..exports import LOGS, Export, recognise
from ..formats import dumps, impressions, records
from ..formats.grid import Hints, TextBatch
from ..formats.locations import is_database, is_pipe
from ..formats.table import Source, batches
from ..names import candidates, is_numbered, matching
from ..options import ROLES, Columns
from ..report import PLACE, Cells, ReadReport
from .item_column import ItemIds, item_sample
from .remembered import DUMP, FILE_SETTINGS, LOG, NO_EARLIER_RUN, Earlier, suited, tell
from .roles import assign

_ROLE_ORDER = ("user", "session", "item", "history", "time", "time_of_day", "event", "label")


class OpenLog:
    """Only the first batch has been read. The rest can be read once."""

    def __init__(
        self,
        source: Source,
        given: Columns,
        earlier: Earlier = NO_EARLIER_RUN,
        item_ids: ItemIds | None = None,
    ) -> None:
        times.check_format(given.time_format)
        times.check_zone(given.time_zone)
        self.source, self.given, self.earlier, self._item_ids = source, given, earlier, item_ids
        self.learned: dict[str, Any] = {}
        """Options that this log has shown, and that one night's file would be too small to."""
        remembered = earlier.options(LOG, given)
        settings = {name: remembered[name] for name in FILE_SETTINGS if name in remembered}
        query = {}
        if "query" in remembered and (is_database(source) or not dumps.has_tombstones(source)):
            query = {"query": remembered["query"]}
        try:
            self._open(settings | query)
        except DataError as error:
            if not settings or is_pipe(source):
                raise
            try:
                self._open(query)
            except DataError:
                raise error from None

    def _open(self, settings: dict[str, Any]) -> None:
        """`settings` are the remembered ones to read the file's bytes with."""
        given, earlier = self.given, self.earlier
        options = earlier.options(LOG, given) | given.chosen()
        self.report = ReadReport(bad_share=Columns(bad_rows=options.get("bad_rows")).bad_share)
        hints = _hints(options)
        self._rest = batches(self.source, replace(given, **settings), hints, self.report)
        first = next(self._rest)
        self._json = _json_columns(first, hints.expected)
        self.first = self._unpacked(first)
        known = dumps.roles_in(self.first, self.source)
        self.is_dump = bool(known)
        self.export = None if known else recognise(LOGS, self.first.names)
        remembered, names = earlier.options(self._kind, given), earlier.columns(self._kind)
        if self.export:
            self.report.export = self.export.name
            known = _roles_of(self.export, self.first, options)
        self.outcomes = impressions.outcomes_in(self.first.names)
        """The labels of a dump of impressions."""
        if self.outcomes:
            known = impressions.ROLES | {"label": self.outcomes[0]}
        used = suited(remembered, names, self.first, given, known)
        unused = {*FILE_SETTINGS, "query"} - set(settings)
        used = {name: value for name, value in used.items() if name not in unused}
        item_ids = None if self.is_dump else self._item_ids
        roles = assign(self.first, replace(given, **used), self.report, known, item_ids)
        if "time" in names and not matching([roles.get("time", "")], names["time"]):
            used.pop("time_format", None)
        tell(remembered, used, self.report)
        self.options = replace(given, **used)
        if self.options.keep_events and "event" not in roles:
            raise ConfigError("--keep-event needs --event-column, the column of event types.")
        self.roles = {role: roles[role] for role in (*_ROLE_ORDER, *roles) if role in roles}
        usual = [known["item"]] if "item" in known else candidates(self.first.names, "item")
        if item_ids and "item" in roles and not self.options.item and usual != [roles["item"]]:
            self.learned["item"] = roles["item"]

    @property
    def _kind(self) -> str:
        return DUMP if self.is_dump else LOG

    @property
    def labels(self) -> list[str]:
        return [name for role, name in self.roles.items() if role.startswith("label")]

    def reading(self) -> dict[str, Any]:
        """What a run remembers of this, as `Earlier.reading`."""
        given = replace(self.given, **self.learned)
        return self.earlier.after(self._kind, given, self.roles, self.report.day_order)

    def seconds(self, cells: Cells) -> times.Times:
        # A dump is in UTC, even if another program has dropped the mark of that.
        is_utc = self.is_dump or re.search("(?i)[^a-z](utc|gmt)\\W*$", cells.name)
        zone, given = "UTC" if is_utc else self.options.time_zone, self.given.time_format
        if self.options.time_format != given:
            with suppress(DataError):
                found = times.seconds(cells, self.options.time_format, zone)
                if found.seconds.null_count() <= self.report.bad_share * len(found.seconds):
                    return found
            self.report.note("These times do not suit the earlier run's --time-format.")
        return times.seconds(cells, given or self.report.day_order, zone)

    def batches(self) -> Iterator[TextBatch]:
        yield self.first
        yield from map(self._unpacked, self._rest)

    def _unpacked(self, batch: TextBatch) -> TextBatch:
        """With the fields of the columns that hold JSON."""
        columns = [batch.frame[name] for name in self._json]
        fields = [field for column in columns for field in records.fields_of(column, self.report)]
        return replace(batch, frame=batch.frame.drop(self._json).with_columns(fields))

    def cells(self, frame: pl.DataFrame, role: str) -> Cells:
        name = self.roles.get(role) or self.roles.get("history", role)
        return Cells(name, frame[role], frame[PLACE], self.report)

    def require_single_values(self, frame: pl.DataFrame) -> pl.DataFrame:
        for role in [role for role, kind in frame.schema.items() if kind == pl.List]:
            several = frame[role].list.len().fill_null(0) > 1
            self.cells(frame, role).reject(
                several,
                "list for one value",
                f"but a row has one {role}. Write one row for each event, or use --history-column.",
            )
            frame = frame.filter(~several).with_columns(pl.col(role).list.first())
        return frame

    def require_rows(self, frame: pl.DataFrame) -> None:
        self.report.require_few_bad_rows()
        if frame.is_empty():
            reasons = ", ".join(f"{why}: {count:,}" for why, count in self.report.skipped.items())
            raise DataError(
                f"No row of {self.first.origin} is left ({reasons}). "
                "Check the choice of columns and the filters."
            )


def _hints(options: dict[str, Any]) -> Hints:
    named = [options[role] for role in ROLES if role in options]
    return Hints(
        expected=[name for name in named if not name.isdigit() and name.lower() != "none"],
        by_number=any(map(is_numbered, named)),
        log=True,
        history="history" in options,
    )


def _json_columns(batch: TextBatch, expected: list[str]) -> list[str]:
    """The columns of JSON text that an option reaches into, or that must hold the item."""
    found = [name for name in batch.names if records.holds_json(batch.frame[name].head(10_000))]
    plain = [name for name in batch.names if name not in found]
    if asked := [name for name in found if any(e.startswith(f"{name}.") for e in expected)]:
        return asked
    is_settled = batch.exact or any(candidates(plain, role) for role in ("item", "label"))
    return [] if is_settled or any(matching(found, name) for name in expected) else found


def _roles_of(export: Export, batch: TextBatch, options: dict[str, Any]) -> dict[str, str]:
    """Of an item's several names, the first whose column holds anything."""
    roles = {}
    for role in (role for role in export.roles if role in ROLES):
        found = export.columns(export.roles[role], batch.names)
        if role == "item":
            found = [name for name in found if len(item_sample(batch, name))] or found
        if found and (role != "quantity" or options.get("positive_quantity")):
            roles[role] = found[0]
    return roles
