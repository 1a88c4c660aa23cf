"""How any source is read, as the JSON of `rankline inspect`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rankline_contract.clicks.rows import RowSchema
from rankline_training.reading import Columns, Source
from rankline_training.reading.events import describe_events
from rankline_training.reading.log import Log

from .in_place import binary_schema
from .inference import IGNORED
from .options import Features
from .split_binary import Files, find_description, read_layout
from .survey import survey


def describe(
    source: Source, columns: Columns | None = None, features: Features | None = None
) -> dict[str, Any]:
    columns, features = columns or Columns(), features or Features()
    if description := find_description(source):
        return _binary(description, columns, features)
    log = Log(source, columns)
    if "label" not in log.roles:
        return describe_events(log)
    found = survey(log, features)
    names = [name for name in log.first.names if name != log.roles["label"]]
    return {
        "kind": "labelled",
        "encoding": found.log.report.encoding,
        "rows": found.rows,
        "skipped": found.log.report.skipped,
        "columns": found.log.roles,
        **_details(found.rows, found.positives, names, found.schema),
        "left_out": {name: found.left_out[name] for name in found.schema.ignored},
        "notes": found.log.report.notes,
    }


def _binary(description: Path, columns: Columns, features: Features) -> dict[str, Any]:
    layout = read_layout(description)
    schema = binary_schema(layout, columns, features)
    parts = {part: Files(layout, part) for part in layout.parts}
    rows = sum(files.rows for files in parts.values())
    positives = sum(files.count_positives(0, files.rows) for files in parts.values())
    return {
        "kind": "labelled",
        "encoding": None,
        "rows": rows,
        "skipped": {},
        "columns": {"label": layout.label},
        **_details(rows, positives, layout.names, schema),
        "left_out": dict.fromkeys(schema.ignored, IGNORED),
        "parts": {part: files.rows for part, files in parts.items()},
        "notes": ["Requests carry the numbers as transformed here, and the integer codes."],
    }


def _details(rows: int, positives: int, names: list[str], schema: RowSchema) -> dict[str, Any]:
    types = dict.fromkeys(schema.categorical, "multi") | dict.fromkeys(schema.single, "categorical")
    types |= dict.fromkeys(schema.numeric, "numeric")
    return {
        "positives": positives,
        "click_rate": positives / rows if rows else None,
        "features": names,
        "types": {name: types[name] for name in names if name in types},
    }
