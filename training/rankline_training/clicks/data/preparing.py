"""From a labelled file to the binary files of its three parts, in memory that does not grow."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankline_contract.base.files import private_opener, replacing
from rankline_contract.clicks.rows import RowSchema
from rankline_contract.errors import DataError
from rankline_contract.keys import Keys, mix
from rankline_training.reading.logs.log import OpenLog
from rankline_training.reading.report import listed, quoted

from . import tails
from .data import PARTS, SAMPLE_ROWS, record_type, require_both_classes
from .fitting import fitted
from .options import Features, Holdout
from .survey import Survey, survey

_SEGMENT_ROWS = 1 << 15
_SECONDS_BETWEEN_REPORTS = 15
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class _Spool:
    """The encoded rows in file order, in segments that are deleted as the parts grow."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self._folder, self._say, self._said = folder, say, time.monotonic()
        self._segments: dict[int, Path] = {}
        self.digest = hashlib.sha256()

    def add(
        self, start: int, labels: NDArray[np.float32], raw: NDArray[np.float32], keys: Keys
    ) -> None:
        if not start:
            for path in self._segments.values():
                path.unlink()
            self._segments, self.digest = {}, hashlib.sha256()
        self._record = record_type(raw.shape[1], keys.shape[1])
        records = np.empty(len(labels), self._record)
        records["label"], records["keys"] = labels, keys
        # NaNs have many bit patterns, and the fingerprint must not depend on which.
        records["numbers"] = np.where(np.isnan(raw), np.float32("nan"), raw)
        content = records.view(np.uint8).data
        self.digest.update(content)
        number = start // _SEGMENT_ROWS
        segment = self._segments.setdefault(number, self._folder / str(number))
        with open(segment, "ab", opener=private_opener) as file:
            file.write(content)
        if time.monotonic() - self._said > _SECONDS_BETWEEN_REPORTS:
            self._say(f"Read {start + len(labels):,} rows so far.")
            self._said = time.monotonic()

    def records(self, first: int = 0, delete: bool = False) -> Iterator[NDArray[Any]]:
        """From row number `first` on."""
        for path in self._segments.values():
            rows = path.stat().st_size // self._record.itemsize
            if first < rows:
                yield np.fromfile(path, self._record)[first:]
            first = max(first - rows, 0)
            if delete:
                path.unlink()


def prepare(
    log: OpenLog,
    features: Features,
    holdout: Holdout,
    seed: int,
    known: RowSchema | None,
    folder: Path,
    scratch: Path,
    say: Callable[[str], None],
    learned: Sequence[int],
) -> dict[str, Any]:
    """Write the parts into `folder`, and return their description as JSON.

    `learned` has the tails of the files that earlier runs read.
    """
    spool = _Spool(scratch, say)
    found = survey(log, features, known, spool.add)
    _require_signal(found)
    method = _method(found, holdout)
    numeric, slots = _kept_columns(found.encoder.schema, found.schema)

    def hashes(first: int) -> Iterator[Keys]:
        return (tails.row_hashes(records, numeric, slots) for records in spool.records(first))

    first = _first_new_row(found, tails.rows_through(learned, hashes(0)) if learned else 0)
    tail = tails.tail(np.concatenate(list(hashes(max(found.rows - tails.TAIL_ROWS, 0)))))

    def split(delete: bool = False) -> Iterator[tuple[NDArray[Any], NDArray[np.intp]]]:
        assign = _Assignment(method, holdout, seed, found.rows - first)
        return ((records, assign(records["label"])) for records in spool.records(first, delete))

    training = (records["numbers"][parts == 0][:, numeric] for records, parts in split())
    schema = known or fitted(found.schema, training, found.rows)
    counts, start = np.zeros((len(PARTS), 2), np.int64), first
    is_training = [False] * int((found.spread_rows < first).sum())
    with contextlib.ExitStack() as stack:
        paths = [
            stack.enter_context(replacing(folder / f"{part}.rows", private=True)) for part in PARTS
        ]
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for records, parts in split(delete=True):
            final = np.empty(len(records), record_type(schema.number_count, len(slots)))
            final["label"], final["keys"] = records["label"], records["keys"][:, slots]
            final["numbers"] = schema.scale(records["numbers"][:, numeric])
            for part, file in enumerate(files):
                own = final.compress(parts == part)
                file.write(own.view(np.uint8).data)
                counts[part] += len(own), np.count_nonzero(own["label"])
            inside = found.spread_rows[found.spread_rows >= start] - start
            is_training += (parts[inside[inside < len(parts)]] == 0).tolist()
            start += len(records)
        fix = "Give more rows, or change holdout.validation and holdout.test"
        fix += ", or set holdout.method=random." if method == "last" else "."
        for name, (rows, positives) in zip(PARTS, counts.tolist(), strict=True):
            require_both_classes(found.log.first.origin, name, rows, positives, fix)

    split_by = [method, holdout.validation, holdout.test, seed if method == "random" else None]
    spool.digest.update(json.dumps([schema.columns, schema.slot_features, split_by]).encode())
    sample = found.spread.filter(pl.Series(is_training))
    sample = sample[np.linspace(0, sample.height - 1, min(sample.height, SAMPLE_ROWS), dtype=int)]
    return {
        "schema": schema.to_json(),
        "parts": dict(zip(PARTS, counts.tolist(), strict=True)),
        "columns": found.log.roles,
        "reading": found.log.reading(),
        "tail": tail,
        "fingerprint": spool.digest.hexdigest(),
        "sample": found.encoder.as_requests(sample, schema),
        "notes": [*_left_out(found), *found.log.report.notes],
        "skipped": found.log.report.skipped,
    }


def _first_new_row(found: Survey, known: int) -> int:
    """Rows that the model has learned would flatter its test."""
    report = found.log.report
    if known == found.rows:
        report.note(
            "An earlier run read all of these rows, so this is another pass over them, and its "
            "test cannot show how the model does on new ones."
        )
        return 0
    if known:
        report.skipped["read by an earlier run"] = known
    return known


def _left_out(found: Survey) -> list[str]:
    reasons: dict[str, list[str]] = {}
    for name, reason in found.left_out.items():
        reasons.setdefault(reason, []).append(name)
    return [f"Left out: {listed(names)} ({reason})." for reason, names in reasons.items()]


def _require_signal(found: Survey) -> None:
    origin, label = found.log.first.origin, quoted(found.log.roles["label"])
    if found.positives in (0, found.rows):
        raise DataError(
            f"Column {label} of {origin} is {int(found.positives > 0)} in every row, and a click "
            "model needs both 0s and 1s. Check --label-column; 'none' reads the rows as events."
        )
    if not found.schema.columns:
        raise DataError(
            " ".join([f"{origin} has no usable feature beside {label}.", *_left_out(found)])
            + " Add columns, or list one under features.numeric or features.categorical."
        )


def _method(found: Survey, holdout: Holdout) -> str:
    if holdout.method != "auto" or "time" not in found.log.roles:
        return "last" if holdout.method == "last" else "random"
    note, column = found.log.report.note, quoted(found.log.roles["time"])
    try:
        in_order = found.is_in_time_order()
    except DataError as error:
        raise DataError(f"{error} Or set holdout.method, which needs no times.") from error
    if in_order:
        note(f"The rows are in the order of {column}, so the last ones are held out.")
        return "last"
    note(f"The rows are not in rising order of {column}, so random ones are held out.")
    return "random"


def _kept_columns(draft: RowSchema, schema: RowSchema) -> tuple[list[int], list[int]]:
    """The columns of the draft's raw numbers and keys that `schema` keeps."""
    slots: list[int] = []
    for index, name in enumerate(schema.categorical):
        first = draft.slot_features.index(draft.categorical.index(name))
        slots += range(first, first + schema.slot_features.count(index))
    return [draft.numeric.index(name) for name in schema.numeric], slots


class _Assignment:
    """The part of each row, as an index into PARTS. Give it the labels in file order."""

    def __init__(self, method: str, holdout: Holdout, seed: int, rows: int) -> None:
        self._method, self._rows = method, rows
        self._edges = np.array([1 - holdout.validation - holdout.test, 1 - holdout.test])
        self._seed = mix(np.array([seed % 2**64], np.uint64))
        self._seen = [0, 0]

    def __call__(self, labels: NDArray[np.float32]) -> NDArray[np.intp]:
        shares = (sum(self._seen) + np.arange(len(labels)) + 0.5) / self._rows
        for label in (0, 1):
            rows = (labels == label).nonzero()[0]
            counts = np.arange(self._seen[label], self._seen[label] + len(rows), dtype=np.uint64)
            self._seen[label] += len(rows)
            if self._method == "random":
                # Golden-ratio steps give each part its share of each class even in a small file.
                # Every 64 rows they start from a new random place. Later rows change nothing.
                starts = mix(
                    (counts // np.uint64(64) * np.uint64(2) + np.uint64(label)) ^ self._seed
                )
                shares[rows] = (starts + counts * _GOLDEN) / 2.0**64
        return self._edges.searchsorted(shares, "right")
