"""Open labelled rows for training, through a work folder that other ranks and reruns can use."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock

from rankline_contract.base.files import make_private_folder, read_versioned_json, write_json
from rankline_contract.clicks.items import ITEMS_FOLDER
from rankline_contract.clicks.rows import RowSchema
from rankline_contract.errors import ConfigError, DataError, StorageError
from rankline_releases.files.runs import USERS_FILE
from rankline_training.reading import Columns, Source
from rankline_training.reading.formats import locations
from rankline_training.reading.logs.log import OpenLog
from rankline_training.reading.logs.remembered import NO_EARLIER_RUN, Earlier
from rankline_training.reading.report import listed

from .data import PARTS, TEST_USERS, LabelledData, RowSource, StoredRows
from .in_place import open_in_place, prepare_in_place
from .options import Features, Holdout, LabelOptions
from .preparing import prepare
from .side_files import SideSources
from .split_binary import find_description
from .survey import Asked

if TYPE_CHECKING:
    from rankline_training.fit.progress import Progress

FORMAT_VERSION = 1
_RECORD = "rows.json"


def is_labelled(source: Source, columns: Columns) -> bool:
    """Whether `source` holds labelled rows and not events. It reads only the start of a file.

    A pipe would lose its start, so it holds labelled rows only if the label is named.
    """
    is_named = columns.named().get("label", "none").lower() != "none"
    if locations.is_pipe(source):
        return is_named
    if find_description(source) is not None:
        return True
    # Reading it as events says what is wrong, unless the item file settles that.
    with contextlib.suppress(DataError):
        return "label" in OpenLog(source, columns).roles
    return is_named


def open_rows(
    source: Source,
    columns: Columns,
    features: Features,
    holdout: Holdout,
    seed: int,
    work_folder: Path,
    schema: RowSchema | None = None,
    progress: Progress | None = None,
    earlier: Earlier = NO_EARLIER_RUN,
    learned: Sequence[int] = (),
    labels: Mapping[str, LabelOptions] | None = None,
    sides: SideSources | None = None,
) -> LabelledData:
    """Encode and split `source` into `work_folder`, unless that is done already.

    `schema`, an earlier run's, is kept as it is. `learned` has the `tail` of earlier runs' data.
    """
    folder, asked = Path(work_folder), Asked(features, labels or {}, sides or SideSources(), schema)
    settings = [
        dataclasses.asdict(columns),
        earlier.reading,
        learned,
        features.model_dump(exclude={"min_count", "hash_rows"}),
        holdout.model_dump(),
        seed,
        schema and schema.to_json(),
        {name: options.model_dump() for name, options in asked.labels.items()},
    ]
    description = find_description(source)
    has_sides = asked.sides.users is not None or asked.sides.items is not None
    if description and (has_sides or asked.labels):
        raise ConfigError("Split binary data has one label of 0 or 1, and takes no side files.")
    stamp = None if description or columns.query or has_sides else _stamp(source, settings)
    try:
        make_private_folder(folder)
        with FileLock(folder / "rows.lock"):
            with contextlib.suppress(StorageError):
                if stamp and _read_record(folder).get("stamp") == stamp:
                    return reopen_rows(folder)
            _clear(folder)
            if description:
                record = prepare_in_place(description, columns, features, holdout, schema)
            else:
                say: Callable[[str], None] = progress.say if progress else lambda _: None
                log, scratch = _labelled_log(source, columns, earlier), folder / "rows.spool"
                shutil.rmtree(scratch, ignore_errors=True)
                make_private_folder(scratch)
                try:
                    record = prepare(log, asked, holdout, seed, folder, scratch, say, learned)
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
            record = {"format_version": FORMAT_VERSION, "stamp": stamp, **record}
            write_json(folder / _RECORD, record, private=True)
            return reopen_rows(folder)
    except OSError as error:
        raise StorageError(
            f"Cannot write the encoded rows to {folder}: {error.strerror or error}."
        ) from error


def reopen_rows(work_folder: Path) -> LabelledData:
    """What `open_rows` left in `work_folder`."""
    folder = Path(work_folder)
    record = _read_record(folder)
    try:
        schema = RowSchema.from_json(record["schema"])
        parts: Sequence[RowSource]
        if "binary" in record:
            parts = open_in_place(record, schema)
        else:
            parts = [StoredRows(folder / f"{p}.rows", schema, record["parts"][p][0]) for p in PARTS]
        keys = "columns", "fingerprint", "sample", "notes", "skipped"
        details = {key: record[key] for key in keys}
    except (KeyError, TypeError) as error:
        raise StorageError(f"{folder / _RECORD} is damaged: {error!r}.") from error
    details |= {key: record.get(key) for key in ("reading", "tail")}
    if (folder / TEST_USERS).exists():
        details["test_users"] = np.fromfile(folder / TEST_USERS, "<u8")
    train, validation, test = parts
    return LabelledData(schema, train, validation, test, **details)


def _read_record(folder: Path) -> dict[str, Any]:
    return read_versioned_json(folder / _RECORD, FORMAT_VERSION)


def _clear(folder: Path) -> None:
    """Remove the record first, then the parts, and those that a killed process left half made."""
    (folder / _RECORD).unlink(missing_ok=True)
    shutil.rmtree(folder / ITEMS_FOLDER, ignore_errors=True)
    for name in (*(f"{part}.rows" for part in PARTS), TEST_USERS, USERS_FILE):
        for path in (folder / name, *folder.glob(f".*.{name}")):
            path.unlink(missing_ok=True)


def _labelled_log(source: Source, columns: Columns, earlier: Earlier) -> OpenLog:
    log = OpenLog(source, columns, earlier)
    if "label" not in log.roles:
        raise DataError(
            f"{log.first.origin} has no column of 0/1 labels among {listed(log.first.names)}, "
            "and a click model needs one. Name it with --label-column."
        )
    return log


def _stamp(source: Source, settings: list[Any]) -> str | None:
    """What changes when the files or the settings do. Only local files have such a mark."""
    if locations.is_pipe(source) or locations.is_url(source):
        return None
    marks = []
    for path, _ in locations.files(source):
        with locations.explained(str(path)):
            status = path.stat()
        marks.append([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return hashlib.sha256(json.dumps([marks, settings]).encode()).hexdigest() if marks else None
