"""An open log, of events or of labelled rows, whose columns have their roles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import polars as pl

from rankline_contract.errors import ConfigError, DataError

from ..columns import times
from ..formats import dumps
from ..formats.grid import Hints, TextBatch
from ..formats.sources import is_pipe
from ..formats.table import Source, batches, join
from ..names import is_numbered, matching
from ..options import ROLES, Columns
from ..report import PLACE, Cells, ReadReport, quoted
from .remembered import DUMP, FILE_SETTINGS, LOG, NO_EARLIER_RUN, Earlier, suited, tell
from .roles import assign

_ROLE_ORDER = ("user", "session", "item", "history", "time", "time_of_day", "event", "label")


class OpenLog:
    """Only the first batch has been read. The rest can be read once."""

    def __init__(self, source: Source, given: Columns, earlier: Earlier = NO_EARLIER_RUN) -> None:
        times.check_format(given.time_format)
        times.check_zone(given.time_zone)
        self.source, self.given, self.earlier = source, given, earlier
        remembered = earlier.options(LOG, given)
        settings = {name: remembered[name] for name in FILE_SETTINGS if name in remembered}
        try:
            self._open(settings)
        except DataError as error:
            if not settings or is_pipe(source):
                raise
            try:
                self._open({})
            except DataError:
                raise error from None

    def _open(self, settings: dict[str, Any]) -> None:
        """`settings` are the remembered ones to read the file's bytes with."""
        given, earlier, self.report = self.given, self.earlier, ReadReport()
        hints = _hints(earlier.options(LOG, given) | given.named())
        self._rest = batches(self.source, replace(given, **settings), hints, self.report)
        self.first = next(self._rest)
        known = dumps.roles_in(self.first, self.source)
        self.is_dump = bool(known)
        remembered, names = earlier.options(self._kind, given), earlier.columns(self._kind)
        used = suited(remembered, names, self.first, given)
        used = {name: used[name] for name in used if name in settings or name not in FILE_SETTINGS}
        roles = assign(self.first, replace(given, **used), self.report, known)
        if "time" in names and not matching([roles.get("time", "")], names["time"]):
            used.pop("time_format", None)
        tell(remembered, used, self.report)
        self.options = replace(given, **used)
        if self.options.keep_events and "event" not in roles:
            raise ConfigError("--keep-event needs --event-column, the column of event types.")
        self.roles = {role: roles[role] for role in (*_ROLE_ORDER, *roles) if role in roles}

    @property
    def _kind(self) -> str:
        return DUMP if self.is_dump else LOG

    def reading(self) -> dict[str, Any]:
        """What a run remembers of this, as `Earlier.reading`."""
        return self.earlier.after(self._kind, self.given, self.roles, self.report.day_order)

    def seconds(self, cells: Cells) -> times.Times:
        # A dump is in UTC, even if another program has dropped the mark of that.
        zone = "UTC" if self.is_dump else self.options.time_zone
        try:
            return times.seconds(cells, self.options.time_format, zone)
        except DataError as error:
            if self.options.time_format == self.given.time_format:
                raise
            self.report.note("These times do not suit the earlier run's --time-format.")
            try:
                return times.seconds(cells, None, zone)
            except DataError:
                raise error from None

    def batches(self) -> Iterator[TextBatch]:
        yield self.first
        yield from self._rest

    def rows(self) -> pl.DataFrame:
        """The columns that have a role, named after it. The rest are let go batch by batch."""
        return join(
            pl.DataFrame(
                {role: batch.frame[name] for role, name in {**self.roles, PLACE: PLACE}.items()}
                | (dumps.identities(batch) if self.is_dump else {})
            )
            for batch in self.batches()
        )

    def cells(self, frame: pl.DataFrame, role: str) -> Cells:
        return Cells(
            self.roles.get(role) or self.roles["history"], frame[role], frame[PLACE], self.report
        )

    def require_single_values(self, frame: pl.DataFrame) -> None:
        for role, kind in frame.schema.items():
            if kind == pl.List:
                raise DataError(
                    f"Column {quoted(self.roles[role])} of {self.first.origin} holds lists, but a "
                    f"row has one {role}. Write one row for each event, or use --history-column."
                )

    def require_rows(self, frame: pl.DataFrame) -> None:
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
