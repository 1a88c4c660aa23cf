"""`rankline inspect`: show how a file is read."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankline_releases.text import table

from .columns import with_columns
from .terminal import JsonOption

if TYPE_CHECKING:
    from rankline_training.reading import Columns

_TYPES = {"numeric": "Numeric", "categorical": "Categorical", "multi": "Multi-valued"}


@with_columns
def inspect(
    data: Annotated[str, typer.Argument(help="A log: a file, a folder, a quoted glob or a URL.")],
    columns: Columns,
    items: Annotated[
        str | None, typer.Option(metavar="FILE", help="Item attributes, to match with the log.")
    ] = None,
    users: Annotated[
        str | None, typer.Option(metavar="FILE", help="User attributes, to join to labelled rows.")
    ] = None,
    as_json: JsonOption = False,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            show_default=False,
            help="A features.* setting of a click model, such as features.categorical=zip,hour.",
        ),
    ] = None,
) -> None:
    """Show how a file is read: its columns, its counts and every row that is dropped."""
    from rankline_training.clicks.data import describe
    from rankline_training.clicks.data.options import Inspection
    from rankline_training.config.loading import load, parse_overrides

    asked = load(Inspection, {"": {}}, "", parse_overrides(settings or []))
    summary = describe(data, columns, asked.features, items, users, asked.labels)
    typer.echo(json.dumps(summary, indent=1) if as_json else _as_text(summary))


def _as_text(summary: dict[str, Any]) -> str:
    lines = [(key.title(), summary[key]) for key in ("kind", "export", "encoding") if summary[key]]
    lines.append(("Rows kept", f"{summary['rows']:,}"))
    lines += [("Skipped", f"{count:,} ({why})") for why, count in summary["skipped"].items()]
    lines += [("Bad row", fault) for fault in summary["bad_rows"]]
    lines += [(f"{role.title()} column", name) for role, name in summary["columns"].items()]
    for key in ("users", "anonymous_sessions", "items", "positives"):
        if key in summary:
            lines.append((key.replace("_", " ").capitalize(), f"{summary[key]:,}"))
    if summary.get("first_time"):
        lines.append(("Period", f"{summary['first_time']} to {summary['last_time']}"))
    lines += [("Event type", f"{kind}: {n:,}") for kind, n in summary.get("events", {}).items()]
    if summary.get("click_rate") is not None:
        lines.append(("Click rate", f"{summary['click_rate']:.2%}"))
    lines += [(f"{part.title()} rows", f"{n:,}") for part, n in summary.get("parts", {}).items()]
    for kind, label in _TYPES.items():
        if names := [name for name, own in summary.get("types", {}).items() if own == kind]:
            lines.append((label, ", ".join(names)))
    lines += [("Left out", f"{name} ({why})") for name, why in summary.get("left_out", {}).items()]
    lines += [("Leak", f"{name} ({why})") for name, why in summary.get("leaks", {}).items()]
    lines += [("Note", note) for note in summary["notes"]]
    return table(lines, indent=0)
