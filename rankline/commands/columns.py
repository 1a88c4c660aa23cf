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


def _filter(field: str, flag: str, kind: Any, text: str) -> inspect.Parameter:
    return _option(field, flag, kind, help=text, rich_help_panel=_FILTERS)


def _switch(field: str, text: str) -> inspect.Parameter:
    name = field.replace("_", "-")
    return _filter(field, f"--{name}/--no-{name}", bool, text)


def _format(field: str, text: str) -> inspect.Parameter:
    flag = "--" + field.replace("_", "-")
    return _option(field, flag, str, help=text, rich_help_panel=_FILE)


_OPTIONS = (
    _column("user", "User ids. In a file with no header, give the column's number, from 1."),
    _column("item", "Item ids. A dotted path may pass through a list: items.item_id."),
    _column("time", "Times, or 'none' to use the order of the rows."),
    _column(
        "label",
        "A click model's label: 0/1, or a number. Repeatable, the main one first. 'none' reads the "
        "rows as events.",
        list[str],
    ),
    _column("event", "Event types, such as view or purchase. Inferred in known exports only."),
    _column("session", "Session ids, which keep the rows that have no user."),
    _column("history", "Lists of item ids, oldest first, in place of an item column."),
    _column("rating", "Ratings, for --min-rating."),
    _column("quantity", "Quantities, for --positive-quantity."),
    _filter("keep_events", "--keep-event", list[str], "Keep this type. Repeatable."),
    _filter("min_rating", "--min-rating", float, "Keep ratings of this or more."),
    _switch("positive_quantity", "Drop returns and zeros."),
    _switch("drop_missing_times", "Drop rows with no time."),
    _filter("min_user_events", "--min-user-events", int, "Drop users with fewer events."),
    _filter("min_item_events", "--min-item-events", int, "Drop items with fewer events."),
    _filter("bad_rows", "--bad-rows", float, "The share that may be unreadable: 0.02 by default."),
    _filter(
        "placeholder_ids",
        "--placeholder-id",
        list[str],
        "A user id that stands for every guest, or 'none' to take no id for one. Repeatable.",
    ),
    _format("query", "SQL that selects the rows, from a database or from the file, named data."),
    _format(
        "time_format", "day-first, month-first, year-first, s, ms, us, ns, excel or a pattern."
    ),
    _format("time_zone", "The zone of times that name none, such as America/New_York."),
    _format("history_delimiter", "What separates the ids in the history column."),
    _format("delimiter", "What separates the fields; 'tab' and 'space' are understood."),
    _format("encoding", "Of the text files that are not Unicode. Detected unless given."),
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
