"""How any source is read, as the JSON of `rankline inspect`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankline_contract.clicks.rows import RowSchema
from rankline_training.reading import Columns, Source
from rankline_training.reading.keyed import KeyedFile
from rankline_training.reading.logs.events import describe_events
from rankline_training.reading.logs.log import OpenLog
from rankline_training.reading.report import ReadReport

from .in_place import binary_schema
from .inference import IGNORED
from .options import Features, LabelOptions
from .side_files import SideSources
from .split_binary import Files, find_description, read_layout
from .survey import Asked, survey


def describe(
    source: Source,
    columns: Columns | None = None,
    features: Features | None = None,
    items: Source | None = None,
    users: Source | None = None,
    labels: Mapping[str, LabelOptions] | None = None,
) -> dict[str, Any]:
    columns, features = columns or Columns(), features or Features()
    if description := find_description(source):
        return _binary(description, columns, features)
    file = None if items is None else KeyedFile(items, "item", columns.item, columns.encoding)
    log = OpenLog(source, columns, item_ids=file.ids_for if file else None)
    if "label" not in log.roles:
        return describe_events(log, file)
    found = survey(log, Asked(features, labels or {}, SideSources(users, items)))
    names = dict.fromkeys((*log.first.names, *found.schema.columns))
    others = [name for name in names if name not in log.labels]
    summary = _details(found.rows, found.labels.positives, others, found.schema, found.left_out)
    summary["leaks"] = found.leaks
    return found.log.report.summary("labelled", found.rows, found.log.roles, summary)


def _binary(description: Path, columns: Columns, features: Features) -> dict[str, Any]:
    layout = read_layout(description)
    schema = binary_schema(layout, columns, features)
    parts = {part: Files(layout, part) for part in layout.parts}
    rows = sum(files.rows for files in parts.values())
    positives = sum(files.count_positives(0, files.rows) for files in parts.values())
    summary = _details(
        rows, positives, layout.names, schema, dict.fromkeys(schema.ignored, IGNORED)
    )
    summary["parts"] = {part: files.rows for part, files in parts.items()}
    report = ReadReport(["Requests carry the numbers as transformed here, and the integer codes."])
    return report.summary("labelled", rows, {"label": layout.label}, summary)


def _details(
    rows: int, positives: int, names: list[str], schema: RowSchema, reasons: dict[str, str]
) -> dict[str, Any]:
    types = dict.fromkeys(schema.categorical, "multi") | dict.fromkeys(schema.single, "categorical")
    types |= dict.fromkeys(schema.numeric, "numeric")
    return {
        "positives": positives,
        "click_rate": positives / rows if rows else None,
        "features": names,
        "types": {name: types[name] for name in names if name in types},
        "left_out": {name: reasons[name] for name in schema.ignored},
    }
