"""The options that every command which reads a log has in common."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

_COLUMNS, _FILTERS, _FILE = "Columns (inferred unless given)", "Row filters", "File format"


def _option(field: str, flag: str, kind: Any, **shown: Any) -> inspect.Parameter:
    return inspect.Parameter(
        f"columns_{field}",
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, typer.Option(flag, show_default=False, **shown)],
    )


def _column(role: str, text: str, kind: Any = str) -> inspect.Parameter:
    shown = {"metavar": "NAME", "help": text, "rich_help_panel": _COLUMNS}
    return _option(role, f"--{role}-column", kind, **shown)


def _filter(
    field: str, flag: str, kind: Any, text: str, metavar: str | None = None
) -> inspect.Parameter:
    return _option(field, flag, kind, metavar=metavar, help=text, rich_help_panel=_FILTERS)


def _switch(field: str, text: str) -> inspect.Parameter:
    name = field.replace("_", "-")
    return _filter(field, f"--{name}/--no-{name}", bool, text)


def _format(field: str, text: str) -> inspect.Parameter:
    flag = "--" + field.replace("_", "-")
    return _option(field, flag, str, help=text, rich_help_panel=_FILE)


_OPTIONS = (
    _column(
        "user", "The column of user ids. If there is no header, give a column's number, from 1."
    ),
    _column(
        "item",
        "The column of item ids. A dotted path such as items.item_id may pass through a list.",
    ),
    _column("time", "The column of times, or 'none' to use the order of the rows."),
    _column(
        "label",
        "The column that a click model predicts: 0 or 1, or a number. Repeat it for "
        "several, the main one first. 'none' reads the rows as events.",
        list[str],
    ),
    _column(
        "event",
        "The column of event types, such as view or purchase. It is inferred only in the "
        "exports that Rankline knows.",
    ),
    _column("session", "The column of session ids. With it, rows that have no user are kept."),
    _column("history", "A column with lists of item ids, oldest first, instead of an item column."),
    _column("rating", "The column of ratings, for --min-rating."),
    _column("quantity", "The column of quantities, for --positive-quantity."),
    _filter(
        "keep_events",
        "--keep-event",
        list[str],
        "Keep only events of this type. It needs an event column. Repeatable.",
        "TYPE",
    ),
    _filter("min_rating", "--min-rating", float, "Keep ratings of this or more."),
    _switch("positive_quantity", "Keep only quantities above zero, which drops returns."),
    _switch(
        "drop_missing_times", "Drop rows that have no time, which otherwise count as bad rows."
    ),
    _filter(
        "min_user_events", "--min-user-events", int, "Drop users with fewer events than this.", "N"
    ),
    _filter(
        "min_item_events", "--min-item-events", int, "Drop items with fewer events than this.", "N"
    ),
    _filter(
        "bad_rows",
        "--bad-rows",
        float,
        "The share of rows that may be unreadable and are left out. The default is 0.02.",
        "SHARE",
    ),
    _filter(
        "placeholder_ids",
        "--placeholder-id",
        list[str],
        "A user id that all guests share, or 'none' to treat every id as a real user. Repeatable.",
    ),
    _format(
        "query",
        "SQL that selects the rows from a database, or from a file, whose table is named data.",
    ),
    _format(
        "time_format",
        "How times are written: day-first, month-first, year-first, s, ms, us, ns, "
        "excel, or a pattern such as '%d.%m.%Y'.",
    ),
    _format("time_zone", "The time zone of times that name none, such as America/New_York."),
    _format("history_delimiter", "What separates the ids in the history column."),
    _format("delimiter", "What separates the log's fields. You can write 'tab' or 'space'."),
    _format(
        "encoding", "The encoding of text files that are not Unicode. It is detected unless given."
    ),
    _format("sheet", "The sheet of an Excel workbook."),
)


def with_columns(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `columns: Columns` parameter with the reading options.

    Apply it before Typer registers the command. `Columns` need only be imported for type checks.
    """
    signature = inspect.signature(command, eval_str=True, locals={"Columns": object})
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in (*signature.parameters.values(), *_OPTIONS)
        if parameter.name != "columns"
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        from rankline_training.reading import Columns

        fields = {
            o.name.removeprefix("columns_"): arguments.pop(o.name, o.default) for o in _OPTIONS
        }
        command(columns=Columns(**fields), **arguments)

    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
