"""Reads perf_analyzer's --input-data files, and turns their samples into gateway requests."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import cycle, islice
from os import PathLike
from pathlib import Path
from typing import Any

import orjson

from rankline_contract.errors import DataError
from rankline_contract.manifest.release import REQUESTS_FILE

from .method import check_range
from .target import Outputs

Sample = Mapping[str, Any]
"""Each input's name and a flat list, {"content", "shape"} or {"b64", "shape"}."""

_SINGLE_VALUES = ("user_id", "session_id", "k", "time", "exclude_seen")
_LISTS = ("exclude", "candidates")
_PER_EVENT = {"times": "time", "types": "type"}
_FIELDS = ("history", *_PER_EVENT, *_LISTS, *_SINGLE_VALUES)


def read_samples(path: str | PathLike[str]) -> list[Sample]:
    """The samples of an input-data file, or of the one in a model repository."""
    file = _locate(path)
    if _holds_bodies(file):
        raise DataError(
            f"{file} holds HTTP bodies. For gRPC, give a file in perf_analyzer's JSON format."
        )
    return _objects(_document(file), "data", file)


def read_bodies(path: str | PathLike[str]) -> list[dict[str, Any]]:
    """Gateway requests from an input-data file, a model repository or a JSON Lines file."""
    file = _locate(path)
    if _holds_bodies(file):
        return _lines(file)
    if (columns := score_columns(file)) is not None:
        rows = [content("rows", sample.get("rows")) for sample in read_samples(file)]
        if any(len(row) != len(columns) for row in rows):
            raise DataError(f"Each sample of {file} needs a value for each of its columns.")
        return [{"rows": [dict(zip(columns, map(_or_null, row), strict=True))]} for row in rows]
    bodies = []
    for number, sample in enumerate(read_samples(file), 1):
        try:
            bodies.append(to_body(sample))
        except DataError as error:
            raise DataError(f"Sample {number} of {file}: {error}") from None
    return bodies


def score_columns(path: str | PathLike[str]) -> list[str] | None:
    """The columns of a click model's samples. None for any other file."""
    file = _locate(path)
    columns = None if _holds_bodies(file) else _document(file).get("columns")
    return None if columns is None else list(map(str, content("columns", columns)))


def in_batches(bodies: list[dict[str, Any]], size: int) -> list[dict[str, Any]]:
    """Requests for /v1/score, each joining `size` of these. There are at least two."""
    check_range("The batch size", size, 1)
    if not all(isinstance(body.get("rows"), list) for body in bodies):
        raise DataError('With -b, every request body needs "rows".')
    remaining = cycle(bodies)
    return [
        {"rows": [row for body in islice(remaining, size) for row in body["rows"]]}
        for _ in range(max(len(bodies) // size, 2))
    ]


def _or_null(value: Any) -> Any:
    return None if value == "" else value


def read_expected(path: str | PathLike[str]) -> list[Outputs] | None:
    """The file's `validation_data`, if it has any."""
    file = _locate(path)
    if _holds_bodies(file) or "validation_data" not in (document := _document(file)):
        return None
    return [
        {name: content(name, tensor) for name, tensor in outputs.items()}
        for outputs in _objects(document, "validation_data", file)
    ]


def to_body(sample: Sample) -> dict[str, Any]:
    if unknown := [name for name in sample if name not in _FIELDS]:
        raise DataError(
            f"The gateway takes no input {unknown[0]!r}, only {', '.join(_FIELDS)}. "
            "To drive a Triton model, give its gRPC address and -m."
        )
    values = {name: content(name, tensor) for name, tensor in sample.items()}
    body: dict[str, Any] = {
        name: [item for item in values[name] if item != ""] for name in _LISTS if name in values
    }
    for name in _SINGLE_VALUES:
        if name in values:
            if len(values[name]) != 1:
                raise DataError(f"{name} must hold one value, not {len(values[name])}.")
            body[name] = values[name][0]
    history = values.get("history", [])
    details = {field: values[name] for name, field in _PER_EVENT.items() if name in values}
    if any(len(column) != len(history) for column in details.values()):
        raise DataError("times and types must each have one value for every item of history.")
    if "history" in values:
        body["history"] = [
            _event(item, {field: column[place] for field, column in details.items()})
            for place, item in enumerate(history)
            if item != ""
        ]
    return body


def content(name: str, tensor: Any) -> list[Any]:
    """A tensor's values, in row-major order."""
    values = tensor.get("content") if isinstance(tensor, Mapping) else tensor
    if isinstance(values, str | int | float):
        return [values]
    if not isinstance(values, list) or not all(isinstance(v, str | int | float) for v in values):
        raise DataError(
            f"{name!r} must be a flat list of numbers or strings, or an object with such a list "
            'as its "content".'
        )
    return values


def _event(item: Any, details: dict[str, Any]) -> Any:
    given = {field: value for field, value in details.items() if value != ""}
    return {"item_id": item, **given} if given else item


def _locate(path: str | PathLike[str]) -> Path:
    file = Path(path)
    if not file.is_dir():
        return file
    if not (file / REQUESTS_FILE).exists():
        raise DataError(
            f"{file} has no {REQUESTS_FILE}. `rankline export` writes it into the repository; "
            "or name a file with --input-data."
        )
    return file / REQUESTS_FILE


def _holds_bodies(file: Path) -> bool:
    return file.suffix.lower() in (".jsonl", ".ndjson")


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except PermissionError as error:
        raise DataError(
            f"Cannot read {file}: {error.strerror}. Run this as its owner, or in its group."
        ) from error
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Check the path.") from error


def _object(text: bytes, where: str) -> dict[str, Any]:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise DataError(f"{where} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise DataError(f"{where} must be a JSON object.")
    return value


def _document(file: Path) -> dict[str, Any]:
    return _object(_read(file), str(file))


def _lines(file: Path) -> list[dict[str, Any]]:
    lines = enumerate(_read(file).splitlines(), 1)
    bodies = [_object(line, f"Line {number} of {file}") for number, line in lines if line.strip()]
    if not bodies:
        raise DataError(f"{file} is empty. Write one request body on each line.")
    return bodies


def _objects(document: dict[str, Any], key: str, file: Path) -> list[Sample]:
    entries = document.get(key)
    if not entries or not isinstance(entries, list) or any(type(e) is not dict for e in entries):
        raise DataError(
            f'{file} must have a list "{key}" with one object for each sample. '
            "Nested lists (sequence streams) are not supported."
        )
    return entries
