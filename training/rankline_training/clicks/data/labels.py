"""The label columns of a file: what kind each is, and their values as numbers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankline_contract.clicks.rows import Label, RowSchema
from rankline_contract.errors import ConfigError, DataError
from rankline_training.reading.columns import values
from rankline_training.reading.formats import impressions, typed
from rankline_training.reading.logs.log import OpenLog
from rankline_training.reading.logs.roles import sample
from rankline_training.reading.names import matching
from rankline_training.reading.report import PLACE, Cells, listed, quoted

from .encoding import NumberReader
from .options import LabelOptions

# Of a label's rows that are not 0, this share may be slips: other numbers than 1, or rows that
# lack the label's condition.
_SLIPS = 0.05
_LARGEST = 1e15


def options_by_label(names: list[str], given: Mapping[str, LabelOptions]) -> list[LabelOptions]:
    by_name = {_label_meant(names, name): options for name, options in given.items()}
    return [by_name.get(name, LabelOptions()) for name in names]


def _label_meant(names: list[str], wanted: str) -> str:
    if len(found := matching(names, wanted)) != 1:
        raise ConfigError(
            f"The labels' settings name {quoted(wanted)}, and the labels are {listed(names)}. "
            "Name each with --label-column."
        )
    return found[0]


class LabelReader:
    """A row needs its first label. Another may be missing, and is then 0 if its condition is."""

    def __init__(
        self, log: OpenLog, settings: Mapping[str, LabelOptions], known: RowSchema | None
    ) -> None:
        self._log, self._names = log, log.labels
        self.labels = known.labels if known else self._decided(settings)
        self._readers = {name: NumberReader(False) for name in self._names}
        names = [label.name for label in self.labels]
        self._conditions = {
            at: names.index(own.given) for at, own in enumerate(self.labels) if own.given
        }
        self._nonzero, self._unconditioned, self._other_numbers = np.zeros((3, len(names)), int)
        self._low, self._high = np.full((2, len(names)), np.nan)

    @property
    def positives(self) -> int:
        return int(self._nonzero[0])

    def frames(self) -> Iterator[pl.DataFrame]:
        """The rows that have labels, which are made numbers."""
        log = self._log
        _refuse_filters(log)
        for frame in (piece for batch in log.batches() for piece in typed.slices(batch.frame)):
            if late := [column for column in frame.columns if column not in log.first.frame]:
                log.report.note(f"Left out: {listed(late)} (not in the first records).")
            if log.outcomes:
                frame = impressions.as_logged(frame)
            lists = (name for name in self._names if frame.schema[name] == pl.List)
            frame = frame.drop(late).with_columns(pl.col(name).list.join(",") for name in lists)
            unlabelled = values.present(frame[self._names[0]]).is_null()
            frame = log.report.drop(frame, unlabelled, "missing label")
            for place in range(len(self._names)):
                frame = self._read(frame, place)
            if frame.height:
                yield frame

    def of(self, frame: pl.DataFrame) -> NDArray[np.float32]:
        """[rows, labels] of such a frame, which is counted."""
        labels = frame.select(self._names).to_numpy(writable=True, order="c").astype(np.float32)
        for place, condition in self._conditions.items():
            own, is_off = labels[:, place], labels[:, condition] == 0
            own[is_off & np.isnan(own)] = 0
            self._unconditioned[place] += np.count_nonzero(own[is_off])
        self._nonzero += (np.abs(labels) > 0).sum(0)
        self._low = np.fmin(self._low, np.fmin.reduce(labels))
        self._high = np.fmax(self._high, np.fmax.reduce(labels))
        return labels

    def check(self) -> None:
        """Once all rows are counted."""
        for place, (name, label) in enumerate(zip(self._names, self.labels, strict=True)):
            others, without = self._other_numbers[place], self._unconditioned[place]
            if others > max(_SLIPS * self._nonzero[place], 2):
                raise DataError(
                    f"The label {quoted(name)} starts with 0s and 1s, and then has {others:,} "
                    f"other numbers. If it is an amount, set labels.{name}.kind=number."
                )
            if without > _SLIPS * self._nonzero[place]:
                raise DataError(
                    f"{quoted(name)} does not depend on {quoted(label.given)}: {without:,} of its "
                    f"{self._nonzero[place]:,} rows lack it. Leave out labels.{name}.given."
                )

    def require_variety(self) -> None:
        for name, low, high in zip(self._names, self._low, self._high, strict=True):
            if not low < high:
                raise DataError(
                    f"Column {quoted(name)} of {self._log.first.origin} is "
                    f"{'empty' if np.isnan(low) else f'{low:g}'} in every row, and a click model "
                    "needs both 0s and 1s. Check --label-column; 'none' reads the rows as events."
                )

    def _decided(self, settings: Mapping[str, LabelOptions]) -> tuple[Label, ...]:
        labels: dict[str, Label] = {}
        for name, options in zip(self._names, options_by_label(self._names, settings), strict=True):
            given = options.given and _label_meant(self._names, options.given)
            if given and (given not in labels or labels[given].is_number):
                raise ConfigError(
                    f"labels.{name}.given must name a label of 0s and 1s whose --label-column "
                    "comes earlier."
                )
            is_number = options.kind == "number" if options.kind else self._holds_amounts(name)
            labels[name] = Label(name, is_number, given)
        return tuple(labels.values())

    def _holds_amounts(self, name: str) -> bool:
        """Two values, such as -1 and 1, are more likely classes under other names."""
        cells = sample(self._log.first, name)
        classes = values.labels(cells)
        others = cells.filter(classes.is_null() & cells.str.contains("[0-9]"))
        is_named = bool(self._log.options.labels)
        return (
            is_named and cells.n_unique() > 2 and len(others) > max(_SLIPS * int(classes.sum()), 1)
        )

    def _read(self, frame: pl.DataFrame, place: int) -> pl.DataFrame:
        name = self._names[place]
        text = values.present(frame[name])
        cells = Cells(name, text, frame[PLACE], self._log.report)
        if self.labels[place].is_number:
            numbers, refused = self._readers[name].read(cells, "Correct it.")
            numbers = numbers.fill_nan(None)
            bad = ((numbers.abs() > _LARGEST) | (numbers.is_null() & (not place))).fill_null(False)
            bad = bad if refused is None else bad & ~refused
            cells.reject(bad, "unreadable label", f"but a label lies within ±{_LARGEST:g}.")
            bad = bad if refused is None else bad | refused
        else:
            numbers = values.labels(text)
            bad = numbers.is_null() & text.is_not_null()
            self._other_numbers[place] += text.filter(bad).cast(pl.Float64, strict=False).count()
            problem = "but a label is 0 or 1. Correct it, or give --label-column none."
            cells.reject(bad, "unreadable label", problem)
        return frame.with_columns(numbers.cast(pl.Float32).alias(name)).filter(~bad)


def _refuse_filters(log: OpenLog) -> None:
    options = log.options
    filters = options.keep_events, options.positive_quantity, options.drop_missing_times
    minimum = max(options.min_user_events or 1, options.min_item_events or 1)
    if any(filters) or options.min_rating is not None or minimum > 1:
        raise DataError(
            f"{log.first.origin} holds labelled rows, and row filters apply to events. "
            "Leave them out, or give --label-column none."
        )
