"""An open log, of events or of labelled rows, whose columns have their roles."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from rankline_contract.errors import DataError

from . import dumps, times
from .grid import Batch, Hints
from .options import Columns
from .report import PLACE, Cells, Report, quoted
from .roles import assign
from .table import Source, batches, join

_ROLE_ORDER = ("user", "session", "item", "history", "time", "time_of_day", "event", "label")


class Log:
    """Only the first batch has been read. The rest can be read once."""

    def __init__(self, source: Source, options: Columns) -> None:
        times.check_format(options.time_format)
        times.check_zone(options.time_zone)
        named = list(options.named().values())
        hints = Hints(
            expected=[name for name in named if not name.isdigit() and name.lower() != "none"],
            by_number=any(name.isdigit() for name in named),
            log=True,
            history=bool(options.history),
        )
        self.source, self.options, self.report = source, options, Report()
        self._rest = batches(source, options, hints, self.report)
        self.first = next(self._rest)
        known = dumps.roles_in(self.first, source)
        self.is_dump = bool(known)
        roles = assign(self.first, options, self.report, known)
        self.roles = {role: roles[role] for role in (*_ROLE_ORDER, *roles) if role in roles}

    def batches(self) -> Iterator[Batch]:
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
