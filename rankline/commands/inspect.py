"""`rankline inspect`: show how a file is read."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .columns import with_columns
from .terminal import JsonOption, printable

if TYPE_CHECKING:
    from rankline_training.reading import Columns


@with_columns
def inspect(
    data: Annotated[str, typer.Argument(help="A log: a file, a folder of parts or a quoted glob.")],
    columns: Columns,
    as_json: JsonOption = False,
) -> None:
    """Show how a file is read: its columns, its counts and every row that is dropped."""
    from rankline_training.reading import describe

    summary = describe(data, columns)
    typer.echo(json.dumps(summary, indent=1) if as_json else _as_text(summary))


def _as_text(summary: dict[str, Any]) -> str:
    lines = [("Kind", summary["kind"]), ("Rows kept", f"{summary['rows']:,}")]
    lines += [("Skipped", f"{count:,} ({why})") for why, count in summary["skipped"].items()]
    lines += [(f"{role.title()} column", name) for role, name in summary["columns"].items()]
    for key in ("users", "anonymous_sessions", "items", "positives"):
        if key in summary:
            lines.append((key.replace("_", " ").capitalize(), f"{summary[key]:,}"))
    if summary.get("first_time"):
        lines.append(("Period", f"{summary['first_time']} to {summary['last_time']}"))
    lines += [("Event type", f"{kind}: {n:,}") for kind, n in summary.get("events", {}).items()]
    if "features" in summary:
        lines.append(("Features", ", ".join(summary["features"])))
    lines += [("Note", note) for note in summary["notes"]]
    width = max(len(label) for label, _ in lines)
    return "\n".join(f"{label:<{width}}  {printable(text)}" for label, text in lines)
