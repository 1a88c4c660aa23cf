"""The one pass over a labelled file: encode each batch, and learn what its columns hold."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankline_contract.base.cells import BadCell
from rankline_contract.clicks.rows import Encoded, Multi, Numeric, RowSchema
from rankline_contract.errors import DataError
from rankline_contract.keys import Keys
from rankline_training.reading.columns import times, values
from rankline_training.reading.formats.locations import is_pipe
from rankline_training.reading.formats.table import join
from rankline_training.reading.logs.log import OpenLog
from rankline_training.reading.names import matching
from rankline_training.reading.report import PLACE, Cells, listed, quoted

from .counting import KeyCounts
from .encoding import FrameEncoder, hashed
from .inference import (
    FEWEST_TO_JUDGE,
    UNIQUE,
    ColumnTypes,
    find_columns,
    first_place,
    infer,
    is_event_time,
)
from .item_columns import ItemColumns
from .labels import LabelReader
from .leaks import Evidence
from .options import Features, LabelOptions
from .side_files import SideFiles, SideSources

HEAD_ROWS = 20_000
_SPREAD_ROWS = 4096
_ALMOST_ALL = 0.99

# Takes each batch's first row number, labels and features. Row 0 starts a pass afresh.
Sink = Callable[[int, NDArray[np.float32], Encoded], None]


@dataclasses.dataclass(frozen=True)
class Asked:
    """What is said of the rows, besides how to read the file."""

    features: Features = dataclasses.field(default_factory=Features)
    labels: Mapping[str, LabelOptions] = dataclasses.field(default_factory=dict)
    sides: SideSources = dataclasses.field(default_factory=SideSources)
    known: RowSchema | None = None
    """The schema of a warm start."""


def survey(log: OpenLog, asked: Asked, sink: Sink | None = None) -> Survey:
    """Read `log` to its end."""
    sides = SideFiles(log, asked.sides, asked.known)
    first = Survey(log, asked, sides, sink)
    if asked.known is None and first.rows > HEAD_ROWS:
        # The start of a sorted file can mislead: a column may be empty there, or hardly vary.
        later = first.spread.filter(pl.Series(first.spread_rows >= HEAD_ROWS))
        plan = infer(log, join([first.head, later]), asked.features, sides.samples(HEAD_ROWS))
        if plan != first.plan:
            if is_pipe(log.source):
                raise DataError(
                    f"The later rows of {log.first.origin} change the types of its columns, and a "
                    "pipe cannot be read again. Save it as a file."
                )
            return Survey(OpenLog(log.source, log.given, log.earlier), asked, sides, sink, plan)
    return first


class Survey:
    """`encoder.schema` describes what the sink was given, and `schema` what is worth keeping.

    `spread` holds the rows numbered `spread_rows`, at even steps through the file.
    """

    def __init__(
        self,
        log: OpenLog,
        asked: Asked,
        sides: SideFiles,
        sink: Sink | None,
        plan: ColumnTypes | None = None,
    ) -> None:
        self.log, self.sides, self.rows = log, sides, 0
        features, known = asked.features, asked.known
        self.labels = LabelReader(log, asked.labels, known)
        frames = self._read_head(map(sides.with_known_users, self.labels.frames()))
        if known is None:
            self.plan = plan or infer(log, self.head, features, sides.samples(HEAD_ROWS))
            draft = self._draft(features)
            found = {name: name for name in draft.columns if name in log.first.names}
        else:
            self.plan = ColumnTypes(fixed=set(known.with_ids.columns))
            draft, found = known.with_ids, _same_columns(log, known, features)
        self.encoder, joined = FrameEncoder(draft, log.report, found), sides.open(draft)
        self.item_columns = ItemColumns(self.encoder, self.head, known)
        self._contents, evidence = _Contents(draft, self.head, self.plan.fixed), Evidence()
        self.spread, self.spread_rows, self._step = self.head.clear(), np.zeros(0, np.int64), 1
        for frame, rows in map(self.encoder, frames):
            if frame.is_empty():
                continue
            labels = self.labels.of(frame)
            joined.join(rows)
            if sink:
                sink(self.rows, labels, rows)
            self._contents.add(*rows)
            self.item_columns.add(frame)
            evidence.add(labels, rows)
            self._keep_some(frame)
            self.rows += len(labels)
        log.report.require_few_bad_rows()
        self.labels.check()
        sides.report(log, self.spread)
        self.left_out = self._contents.useless() | self.plan.left_out
        self.schema = known or self._kept()
        self.leaks = evidence.leaks(log, draft, self.schema, features.known_before)
        """Why each of these features may be known only after the label."""
        self._add_notes(features)

    def _read_head(self, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Set `head`, and return all the frames, those of the head included."""
        first: list[pl.DataFrame] = []
        while sum(map(len, first)) < HEAD_ROWS and (frame := next(frames, None)) is not None:
            first.append(frame)
        self.log.require_rows(first[0] if first else pl.DataFrame())
        self.head = join(first).head(HEAD_ROWS)
        if "time" in self.log.roles and not is_event_time(self.log, self.head):
            del self.log.roles["time"]
        return itertools.chain(first, frames)

    def _draft(self, features: Features) -> RowSchema:
        plan = self.plan
        multi = (Multi(name, features.max_values, mark) for name, mark in plan.multi.items())
        schema = RowSchema(
            tuple(map(Numeric, plan.numeric)),
            tuple(plan.single),
            tuple(multi),
            "criteo" if plan.is_criteo else "robust",
            self.labels.labels,
            user=self._id_column("user"),
            item=self._id_column("item"),
        )
        return dataclasses.replace(
            schema.with_ids,
            user_columns=self.sides.columns("user", schema),
            item_columns=self.sides.columns("item", schema),
            position=plan.position if plan.position in schema.columns else None,
        )

    def _id_column(self, role: str) -> str | None:
        """One that is left out still joins a side file, and groups a user's rows."""
        name, plan = self.log.roles.get(role), self.plan
        if name is None or name in plan.single:
            return name
        if name in plan.left_out and self.head[name].dtype == pl.String:
            with suppress(BadCell):
                hashed(name, self.head[name])
                return name
        if role in self.sides.files:
            raise DataError(f"--{role}s needs one id in each row of column {quoted(name)}.")
        return None

    def _keep_some(self, frame: pl.DataFrame) -> None:
        while self.rows + frame.height > self._step * _SPREAD_ROWS:
            self._step *= 2
            self.spread, self.spread_rows = self.spread.gather_every(2), self.spread_rows[::2]
        skipped = -self.rows % self._step
        if skipped < frame.height:
            # Gathered text would keep its whole batch in memory, so it is copied.
            some = frame.gather_every(self._step, skipped).to_dict(as_series=False)
            self.spread = join([self.spread, pl.DataFrame(some, frame.schema)])
            self.spread_rows = np.arange(self.spread.height) * self._step

    def _kept(self) -> RowSchema:
        draft, commas = self.encoder.schema, self.encoder.numbers

        def kept(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(name for name in dict.fromkeys(names) if name not in self.left_out)

        of_user = kept(draft.user_columns)
        of_item = kept((*draft.item_columns, *self.item_columns.names))
        position = draft.position if draft.position not in self.left_out else None
        return dataclasses.replace(
            draft,
            numbers=tuple(
                Numeric(name, decimal_comma=bool(commas[name].decimal_comma))
                for name in kept(draft.numeric)
            ),
            single=kept(draft.single),
            multi=tuple(
                dataclasses.replace(feature, slots=max(self._contents.longest(feature.name), 1))
                for feature in draft.multi
                if feature.name not in self.left_out
            ),
            ignored=tuple(sorted(self.left_out, key=[*self.log.first.names, *self.left_out].index)),
            user=draft.user if of_user or draft.user not in self.left_out else None,
            item=draft.item if of_item or draft.item not in self.left_out else None,
            user_columns=of_user,
            item_columns=of_item,
            position=position,
            first_position=first_place(join([self.head, self.spread])[position]) or 0
            if position
            else 1,
        )

    def _add_notes(self, features: Features) -> None:
        note = self.log.report.note
        for feature in self.schema.multi:
            if feature.slots == features.max_values > 1:
                note(
                    f"Lists in column {quoted(feature.name)} keep their last {feature.slots} "
                    "values. features.max_values changes that."
                )
        if position := self.schema.position:
            first = self.schema.first_position
            note(f"Column {quoted(position)} is the position. Serving holds it at {first}.")

    def is_in_time_order(self) -> bool:
        """Whether the rows are in the order of their times, give or take some late arrivals."""
        roles, report = self.log.roles, self.log.report
        if "time" not in roles:
            return False
        clock = self.spread[roles["time_of_day"]] if "time_of_day" in roles else None
        written = times.written(self.spread[roles["time"]], clock)
        places = self.spread[PLACE].filter(written.is_not_null())
        if places.is_empty():
            return False
        cells = Cells(roles["time"], written.drop_nulls(), places, report)
        seconds = times.without_strays(self.log.seconds(cells).seconds).drop_nulls()
        if seconds.n_unique() <= 1:
            return False
        ranks = seconds.rank("ordinal").to_numpy()
        return bool(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1] >= _ALMOST_ALL)


class _Contents:
    """What each column held, in memory that does not grow with the rows."""

    def __init__(self, schema: RowSchema, head: pl.DataFrame, fixed: set[str]) -> None:
        self._schema, self._fixed = schema, fixed
        self._features = np.array(schema.slot_features, np.intp)
        self._first: tuple[NDArray[np.float32], Keys] | None = None
        self._numbers_vary = np.zeros(len(schema.numeric), bool)
        self._keys_vary = np.zeros(len(self._features), bool)
        self._filled = np.zeros(len(self._features), bool)
        # A sample by key holds every repeat of the values in it.
        self._tallies = {
            slot: KeyCounts(most=HEAD_ROWS)
            for slot, name in enumerate(schema.single)
            if name not in fixed and name in head and _is_distinct(head[name])
        }

    def add(self, raw: NDArray[np.float32], keys: Keys) -> None:
        numbers = np.nan_to_num(raw, nan=np.inf)
        self._first = self._first or (numbers[0].copy(), keys[0].copy())
        self._numbers_vary |= (numbers != self._first[0]).any(axis=0)
        self._keys_vary |= (keys != self._first[1]).any(axis=0)
        self._filled |= keys.any(axis=0)
        for slot, tally in self._tallies.items():
            tally.add(keys[:, slot])

    def longest(self, name: str) -> int:
        return int(self._filled[self._features == self._schema.categorical.index(name)].sum())

    def useless(self) -> dict[str, str]:
        same = "the same in every row"
        names = zip(self._schema.numeric, self._numbers_vary, strict=True)
        reasons = {name: same for name, varies in names if not varies}
        for index, name in enumerate(self._schema.categorical):
            if not self._keys_vary[self._features == index].any():
                reasons[name] = same if self.longest(name) else "empty"
        for slot, tally in self._tallies.items():
            keys, counts = tally.counted()
            if len(keys) >= max(_ALMOST_ALL * counts.sum(), FEWEST_TO_JUDGE):
                reasons[self._schema.single[slot]] = UNIQUE
        return {name: reason for name, reason in reasons.items() if name not in self._fixed}


def _is_distinct(column: pl.Series) -> bool:
    filled = values.present(column).drop_nulls() if column.dtype == pl.String else column
    return filled.n_unique() >= 0.9 * len(filled) >= 0.5 * len(column)


def _same_columns(log: OpenLog, known: RowSchema, features: Features) -> dict[str, str]:
    names = [name for name in log.first.names if name not in log.labels]
    found = find_columns(known, names, log.first.origin)
    spare = [*known.ignored, *features.ignore]
    accounted = {*found.values(), *(name for other in spare for name in matching(names, other))}
    if new := [name for name in names if name not in accounted]:
        raise DataError(
            f"{log.first.origin} has the column(s) {listed(new)}, which the earlier run did not. "
            "List them under features.ignore, or train without a warm start."
        )
    return found
