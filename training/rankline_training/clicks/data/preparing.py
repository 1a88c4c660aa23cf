"""From a labelled file to the binary files of its three parts, in memory that does not grow."""

from __future__ import annotations

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rankline_contract.base.files import private_opener, replacing
from rankline_contract.clicks.rows import Encoded, RowSchema
from rankline_contract.clicks.subsets import Subset
from rankline_contract.errors import DataError
from rankline_contract.keys import Keys, mix
from rankline_training.reading.logs.log import OpenLog
from rankline_training.reading.report import listed, quoted

from . import tails
from .data import PARTS, SAMPLE_ROWS, TEST_USERS, record_type, require_both_classes
from .fitting import fitted, fitted_labels
from .leaks import refuse_leaks
from .options import Holdout
from .survey import Asked, Survey, survey

_SEGMENT_ROWS = 1 << 15
_SECONDS_BETWEEN_REPORTS = 15
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

Parts = Iterator[tuple[NDArray[Any], NDArray[np.intp]]]
"""Records, and the part of each."""


class _Spool:
    """The encoded rows in file order, in segments that are deleted as the parts grow."""

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self._folder, self._say, self._said = folder, say, time.monotonic()
        self._segments: dict[int, Path] = {}
        self.digest = hashlib.sha256()

    def add(self, start: int, labels: NDArray[np.float32], rows: Encoded) -> None:
        raw, keys = rows
        if not start:
            for path in self._segments.values():
                path.unlink()
            self._segments, self.digest = {}, hashlib.sha256()
        self._record = record_type(raw.shape[1], keys.shape[1], labels.shape[1])
        records = np.empty(len(labels), self._record)
        records["labels"], records["keys"] = labels, keys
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
    asked: Asked,
    holdout: Holdout,
    seed: int,
    folder: Path,
    scratch: Path,
    say: Callable[[str], None],
    learned: Sequence[int],
) -> dict[str, Any]:
    """Write the parts into `folder`, and return their description as JSON.

    `learned` has the tails of the files that earlier runs read.
    """
    spool = _Spool(scratch, say)
    found = survey(log, asked, spool.add)
    _require_signal(found)
    refuse_leaks(found.leaks, found.log.first.origin, asked.features, asked.known is not None)
    method, draft, schema = _method(found, holdout), found.encoder.schema, found.schema
    kept = Subset(draft, schema)
    # A side file may change from day to day, under the same rows.
    own = Subset(draft, schema.only(found.encoder.found))

    def hashes(first: int) -> Iterator[Keys]:
        return (tails.row_hashes(rows, own.numbers, own.slots) for rows in spool.records(first))

    first = _first_new_row(found, tails.rows_through(learned, hashes(0)) if learned else 0)
    tail = tails.tail(np.concatenate(list(hashes(max(found.rows - tails.TAIL_ROWS, 0)))))

    def split(delete: bool = False) -> Parts:
        assign = _Assignment(method, holdout, seed, found.rows - first)
        return ((rows, assign(rows["labels"][:, 0] != 0)) for rows in spool.records(first, delete))

    if asked.known is None:
        training = (records["numbers"][parts == 0][:, kept.numbers] for records, parts in split())
        labels = fitted_labels(schema.labels, (rows["labels"][at == 0] for rows, at in split()))
        schema = replace(fitted(schema, training, found.rows), labels=labels)
    fix = "Give more rows, or change holdout.validation and holdout.test"
    fix += ", or set holdout.method=random." if method == "last" else "."
    sizes, is_training = _write_parts(split(delete=True), first, found, schema, folder, fix)
    found.sides.write(folder, schema, found.item_columns.values(schema))

    split_by = [method, holdout.validation, holdout.test, seed if method == "random" else None]
    spool.digest.update(json.dumps([schema.columns, schema.slot_features, split_by]).encode())
    sample = found.spread.filter(pl.Series(is_training))
    sample = sample[np.linspace(0, sample.height - 1, min(sample.height, SAMPLE_ROWS), dtype=int)]
    columns = found.encoder.values(sample, schema.with_ids.columns)
    return {
        "schema": schema.to_json(),
        "parts": {part: [size] for part, size in zip(PARTS, sizes, strict=True)},
        "columns": found.log.roles,
        "reading": found.log.reading(),
        "tail": tail,
        "fingerprint": spool.digest.hexdigest(),
        "sample": [dict(zip(columns, r, strict=True)) for r in zip(*columns.values(), strict=True)],
        "notes": [*_left_out(found), *found.log.report.notes],
        "skipped": found.log.report.skipped,
    }


def _write_parts(
    batches: Parts, start: int, found: Survey, schema: RowSchema, folder: Path, fix: str
) -> tuple[list[int], list[bool]]:
    """Returns their sizes, and whether each row of the survey's spread is a training row."""
    draft, count = found.encoder.schema, len(schema.labels)
    kept, sizes = Subset(draft, schema), [0] * len(PARTS)
    known, ones = np.zeros((2, len(PARTS), count), np.int64)
    is_training = [False] * int((found.spread_rows < start).sum())
    with contextlib.ExitStack() as stack:
        names = [f"{part}.rows" for part in PARTS] + [TEST_USERS] * bool(draft.user)
        paths = [stack.enter_context(replacing(folder / name, private=True)) for name in names]
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for records, parts in batches:
            final = np.empty(len(records), record_type(schema.number_count, len(kept.slots), count))
            final["labels"], final["keys"] = records["labels"], records["keys"][:, kept.slots]
            final["numbers"] = schema.scale(records["numbers"][:, kept.numbers])
            for part in range(len(PARTS)):
                own = final.compress(parts == part)
                files[part].write(own.view(np.uint8).data)
                sizes[part] += len(own)
                known[part] += (~np.isnan(own["labels"])).sum(0)
                ones[part] += (np.abs(own["labels"]) > 0).sum(0)
            if draft.user:
                users = records["keys"][
                    parts == PARTS.index("test"), draft.single.index(draft.user)
                ]
                files[-1].write(users.tobytes())
            inside = found.spread_rows[found.spread_rows >= start] - start
            is_training += (parts[inside[inside < len(parts)]] == 0).tolist()
            start += len(records)
        for (part, name), (place, label) in product(enumerate(PARTS), enumerate(schema.labels)):
            origin = found.log.first.origin + f", for {quoted(label.name)}," * (count > 1)
            rows, positives = int(known[part, place]), int(ones[part, place])
            if not (label.is_number and positives):
                require_both_classes(origin, name, rows, positives, fix)
    return sizes, is_training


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
    found.labels.require_variety()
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


class _Assignment:
    """The part of each row, as an index into PARTS. Give it the labels in file order."""

    def __init__(self, method: str, holdout: Holdout, seed: int, rows: int) -> None:
        self._method, self._rows = method, rows
        self._edges = np.array([1 - holdout.validation - holdout.test, 1 - holdout.test])
        self._seed = mix(np.array([seed % 2**64], np.uint64))
        self._seen = [0, 0]

    def __call__(self, labels: NDArray[np.bool_]) -> NDArray[np.intp]:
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
