"""Decide which column plays which role."""

from __future__ import annotations

import re
from collections.abc import Mapping

import polars as pl

from rankline_contract.errors import DataError

from ..columns.dates import look_like_dates
from ..columns.times import look_like_times
from ..columns.values import labels, present
from ..formats.grid import TextBatch
from ..names import candidates, meant_by, spelling, suggests
from ..options import Columns
from ..report import ReadReport, listed, quoted
from .item_column import ItemIds, item_columns

NO_TIME_COLUMN = "There is no time column, so the order of the rows is the order of events."
_OPTIONAL = ("time", "label", "event", "session")
# Spreadsheets' day numbers start here.
_LONGEST_DURATION = 20_000


def assign(
    batch: TextBatch,
    options: Columns,
    report: ReadReport,
    known: Mapping[str, str],
    item_ids: ItemIds | None = None,
) -> dict[str, str]:
    """Role -> column, from the options and the first batch. A `label` role means labelled rows.

    `known` has the roles that the file's format gives, which the options override.
    """
    roles, declined = _chosen(batch, options)
    for role, name in known.items():
        if role not in {*roles, *declined, "item"} and name not in roles.values():
            roles[role] = name

    def free() -> list[str]:
        return [name for name in batch.names if name not in roles.values()]

    def infer(role: str, names: list[str]) -> None:
        if role in roles or role in declined or not names:
            return
        if len(names) == 1:
            roles[role] = names[0]
        elif "label" not in roles:
            raise DataError(
                f"More than one column of {batch.origin} could be the {role}: {listed(names)}. "
                f"Choose with --{role}-column."
            )

    if not batch.headed and "label" not in roles:
        _by_position(batch, roles, declined, report)
    infer("label", [name for name in candidates(free(), "label") if _is_binary(batch, name)])
    infer("user", candidates(free(), "user"))
    if "label" in roles and "history" not in roles:
        infer("item", candidates(free(), "item"))
    elif not {"item", "history"} & set(roles):
        found = item_columns(batch, free(), known.get("item"), item_ids, report)
        infer("item", found[:1] if same_field(batch, found) == found else found)
    if "item" not in roles:
        infer("history", candidates(free(), "history"))
    times = candidates(free(), "time") or _beside(batch, roles, free(), "time")
    clocks = [name for name in times if _is_clock(batch, name)]
    if len(times) == 2 and len(clocks) == 1 and "time" not in roles and "time" not in declined:
        roles["time_of_day"] = clocks[0]
        times.remove(clocks[0])
    if len(times) > 1 and "time_of_day" not in roles:
        # `time` beside `date` may be a duration.
        times = [name for name in times if not _is_duration(batch, name)] or times
    if "label" in roles:
        times = sorted(times, key=lambda name: _orders_rows(batch, name))[-1:]
    infer("time", times)
    if "label" in roles:
        return roles

    needed = {
        "user": "session" not in roles,
        "item": "history" not in roles,
        "rating": options.min_rating is not None,
        "quantity": bool(options.positive_quantity),
    }
    for role in (role for role, wanted in needed.items() if wanted):
        infer(role, candidates(free(), role))
        if role not in roles:
            raise DataError(_not_found(batch, role))
    if options.min_rating is None and "label" not in declined and "event" not in roles:
        _refuse_votes(
            batch, [roles["rating"]] if "rating" in roles else candidates(free(), "rating")
        )
    if "time" not in roles and "time" not in declined:
        _refuse_unclaimed_times(batch, free())
        report.note(NO_TIME_COLUMN)
    if "item" in roles and "." not in roles["item"] and _holds_lists(batch, roles["item"]):
        roles["history"] = roles.pop("item")
    return roles


def same_field(batch: TextBatch, names: list[str]) -> list[str]:
    """The first name, and the others that end as it does and are filled in other rows.

    A tracker has a view's item in `product_id`, and an order's in `products.product_id`.
    """
    fields = [spelling(name.rpartition(".")[2]) for name in names]
    alike = [name for name, own in zip(names, fields, strict=True) if own == fields[0]]
    if len(alike) < 2 or not any("." in name for name in alike):
        return names[:1]
    filled = (
        pl.col(name).list.len() > 0 if _holds_lists(batch, name) else pl.col(name) != ""
        for name in alike
    )
    overlap = batch.frame.select((pl.sum_horizontal(filled) > 1).mean()).item()
    return names[:1] if overlap > 0.5 else alike


def _beside(batch: TextBatch, roles: dict[str, str], names: list[str], role: str) -> list[str]:
    """The fields for `role` of the objects that hold the item or the user, if those are listed."""
    own = (roles[each] for each in ("item", "user") if each in roles)
    objects = {name.rpartition(".")[0] for name in own if _holds_lists(batch, name)} - {""}
    paths = (name.rpartition(".") for name in names)
    return [
        f"{path}.{field}" for path, _, field in paths if path in objects and suggests(field, role)
    ]


def _holds_lists(batch: TextBatch, name: str) -> bool:
    return batch.frame.schema[name] == pl.List


def _chosen(batch: TextBatch, options: Columns) -> tuple[dict[str, str], set[str]]:
    roles: dict[str, str] = {}
    declined = set()
    further = {f"label {number}": name for number, name in enumerate(options.labels[1:], 2)}
    for role, wanted in (options.named() | further).items():
        found, option = meant_by(batch.names, wanted), f"--{role.split()[0]}-column"
        if not found and role in _OPTIONAL and wanted.lower() == "none":
            declined.add(role)
            continue
        if len(found) != 1:
            raise DataError(
                f"{option} {quoted(wanted)} matches {len(found) or 'none'} of the "
                f"columns of {batch.origin}: {listed(batch.names)}. Give a name or a number."
            )
        if other := next((other for other, name in roles.items() if name == found[0]), None):
            raise DataError(
                f"--{other.split()[0]}-column and {option} both name {quoted(found[0])}. "
                "Give each role its own column."
            )
        roles[role] = found[0]
    if further and "label" in declined:
        raise DataError("--label-column none cannot go with other labels.")
    return roles, declined


def _not_found(batch: TextBatch, role: str) -> str:
    advice = f"Give its name, or its number if the first row is data, with --{role}-column"
    if not batch.headed:
        advice = f"The file has no header, so give the column's number: --{role}-column N"
    elif role == "user" and (sessions := candidates(batch.names, "session")):
        advice += f", or learn from sessions with --session-column {quoted(sessions[0])}"
    elif role == "item":
        advice += ", or a column that lists several items with --history-column"
    if outcomes := candidates(batch.names, "outcome"):
        advice += f". For a click model, give --label-column {quoted(outcomes[0])}"
    return f"{batch.origin} has no {role} column among {listed(batch.names)}. {advice}."


def sample(batch: TextBatch, name: str) -> pl.Series:
    """A column's filled cells in the first batch; lists have none."""
    column = batch.frame[name]
    return present(column).drop_nulls() if column.dtype == pl.String else pl.Series(dtype=pl.String)


def _is_binary(batch: TextBatch, name: str) -> bool:
    # One mistyped label must not turn clicks and non-clicks alike into events.
    found = labels(sample(batch, name))
    return found.count() > 0 and (
        not found.null_count() or 0.9 * len(found) < found.count() > found.sum()
    )


def _is_clock(batch: TextBatch, name: str) -> bool:
    cells = sample(batch, name).str.strip_prefix("1899-12-31 ")
    return len(cells) > 0 and cells.str.contains(r"^[0-9]{1,2}:[0-9]{2}").all()


def _orders_rows(batch: TextBatch, name: str) -> tuple[bool, int]:
    """Whether a column of times mostly rises, and how fine it is."""
    texts = sample(batch, name)
    numbers = texts.cast(pl.Float64, strict=False)
    ranks = (texts if numbers.null_count() else numbers).rank("min").cast(pl.Int64)
    falls = int((ranks.diff() < 0).sum())
    return len(texts) - 10 * falls > batch.frame.height / 2, texts.n_unique()


def _is_duration(batch: TextBatch, name: str) -> bool:
    numbers = sample(batch, name).cast(pl.Float64, strict=False)
    return not numbers.null_count() and numbers.abs().lt(_LONGEST_DURATION).all()


def _refuse_votes(batch: TextBatch, names: list[str]) -> None:
    """Where a rating is 0 or 1, the rows with a 0 speak against their items."""
    for name in names:
        votes = labels(sample(batch, name).str.replace(r"^-1([.,]0)?$", "0"))
        if votes.drop_nulls().n_unique() == 2 and votes.null_count() <= len(votes) // 50:
            raise DataError(
                f"Column {quoted(name)} of {batch.origin} only says yes or no. Give "
                f"--label-column {quoted(name)} for a click model, --min-rating 1 to learn from "
                "the ones alone, or --label-column none to count every row as an event."
            )


def _refuse_unclaimed_times(batch: TextBatch, names: list[str]) -> None:
    """A column of dates under an unknown name may be the event's time, or a birthday."""
    found = [
        name
        for name in names
        if look_like_dates(sample(batch, name))
        or (
            (not batch.headed or re.search("time|date|when|zeit|(at|ts)$", spelling(name)))
            and look_like_times(sample(batch, name))
        )
    ]
    if found:
        raise DataError(
            f"In {batch.origin}, the time of an event could be in {listed(found)}. Say so with "
            "--time-column, or give --time-column none to use the order of the rows."
        )


def _by_position(
    batch: TextBatch, roles: dict[str, str], declined: set[str], report: ReadReport
) -> None:
    """Without a header, accept only the common order: user, item, then a rating, a time or both."""
    names = [name for name in batch.names if len(sample(batch, name))]
    times = [n for n in names if n not in roles.values() and look_like_times(sample(batch, n))]
    guessed = {}
    if len(times) == 1 and "time" not in roles and "time" not in declined:
        guessed["time"] = times[0]
    if not {"user", "item", "history", "session"} & set(roles):
        rest = [name for name in names if name not in times and name not in roles.values()]
        # A long number ahead of both ids may be an id itself.
        early = [n for n in names[:2] if n in times and not look_like_dates(sample(batch, n))]
        if early or not _is_user_and_item(batch, rest, bool(times)):
            first_row = listed(batch.frame.select(batch.names).row(0), most=8)
            raise DataError(
                f"{batch.origin} has no header, and its columns cannot be told apart. It starts: "
                f"{first_row}. Add a header, or give numbers: --user-column 1 with "
                "--item-column 2, or with --history-column 2 for lists of items."
            )
        guessed = {"user": rest[0], "item": rest[1], **guessed}
    roles.update(guessed)
    if guessed:
        taken = ", ".join(f"{name} as the {role}" for role, name in guessed.items())
        report.note(f"There is no header. Check this reading: {taken}.")
    else:
        report.note("There is no header: the first row was read as data.")
    if "user" in guessed and len(rest) == 3:
        roles.setdefault("rating", rest[2])


def _is_user_and_item(batch: TextBatch, names: list[str], timed: bool) -> bool:
    if len(names) not in (2, 3):
        return False
    users, items = sample(batch, names[0]), sample(batch, names[1])
    if items.str.contains(r"[\s,|;]").any() or users.str.contains(r"[\s,|;]").any():
        return False
    if len(names) == 2:
        return True
    counting = (users.cast(pl.Int64, strict=False).diff().slice(1) == 1).fill_null(False).all()
    if (counting and len(users) > 2) or (batch.spaced and not timed and users.is_unique().all()):
        return False
    ratings = sample(batch, names[2]).str.replace(",", ".").cast(pl.Float64, strict=False)
    is_label = set(ratings.unique()) == {0, 1}
    return not ratings.null_count() and ratings.is_between(0, 10).all() and not is_label
