"""`rankline variants report`."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from rankline_contract.errors import ConfigError
from rankline_releases.text import printable, table

from .shown_lists import MoreLogs, Placements, Routes, Since, Until, Window, question_of
from .terminal import JsonOption, RepositoryOption, StoreOption

_WIDTH = 100
_VERDICTS = {
    "better": "is better than live",
    "worse": "is worse than live",
    "unclear": "shows no clear difference from live",
    "too_few": "cannot be compared with live yet, for too few users or conversions",
    "unreliable": "cannot be compared with live, because of the sample ratio mismatch",
}
_LEFT_OUT = {
    "named": "with a named variant",
    "no_id": "with no user or session",
    "not_loaded": "from live, for a variant whose release was not loaded",
    "erased": "of erased users",
}
_NOT_COUNTED = {
    "late": "after the --window",
    "other_item": "for an item outside the list (see --any-item)",
    "unmatched": "with a request_id that is in none of these logs",
}


class Per(str, Enum):
    list = "list"
    user = "user"


def report(
    repository: RepositoryOption,
    shown_log: Annotated[
        list[Path],
        typer.Option(
            metavar="PATH...", help="The files or folders of every replica's impression log."
        ),
    ],
    more_logs: MoreLogs = None,
    store: StoreOption = None,
    event: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TYPE",
            help="An event type that counts as a conversion. By default all do. Repeatable.",
        ),
    ] = None,
    window: Window = "24h",
    any_item: Annotated[
        bool, typer.Option("--any-item", help="Also count events for items outside the list.")
    ] = False,
    per: Annotated[
        Per,
        typer.Option(
            help="Whether the rate is the share of lists or of users that convert. Choose user if "
            "a variant may change how many lists people see.",
            metavar="list|user",
        ),
    ] = Per.list,
    confidence: Annotated[
        float, typer.Option(help="The confidence level of the intervals.", metavar="LEVEL")
    ] = 0.95,
    route: Routes = None,
    placement: Placements = None,
    since: Since = None,
    until: Until = None,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="Report on this earlier traffic split. By default it is the latest that had two "
            "or more variants, and the report lists the others.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare each variant's conversion rate and value with live's, with the user as the unit.

    A list converts when an event echoes its request_id.
    """
    from rankline_server.experiments.report.report import compare

    if not 0.5 <= confidence <= 0.999999:
        raise ConfigError(
            f"--confidence is from 0.5 to 0.999999, such as 0.95, not {confidence:g}."
        )
    question = question_of(
        window,
        route,
        placement,
        since,
        until,
        event_types=tuple(event or ()),
        any_item=any_item,
        per_user=per is Per.user,
        confidence=confidence,
        split=split,
    )
    found = compare(repository, [*shown_log, *(more_logs or ())], store, question)
    warnings = list(_warnings(found, question.event_types))
    if as_json:
        typer.echo(json.dumps(found | {"warnings": warnings}, indent=1))
        return
    paragraphs = [
        _wrapped(*_heading(found, window)),
        *_tables(found["variants"], found["per"]),
        *(
            part
            for name, rows in found["placements"].items()
            for part in (_wrapped(f"Placement {name}"), *_tables(rows, found["per"]))
        ),
        _wrapped(*(f"Warning: {warning}" for warning in warnings)),
        _wrapped(*_notes(found)),
    ]
    typer.echo("\n\n".join(filter(None, paragraphs)))


def _wrapped(*lines: str) -> str:
    return "\n".join(
        textwrap.fill(printable(line), _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        for line in lines
    )


def _split(split: dict[str, Any]) -> str:
    shares = ", ".join(f"{name} {100 * share:g}%" for name, share in split["shares"].items())
    return f"{split['split']} ({shares}), {split['first_time']} to {split['last_time']}"


def _heading(found: dict[str, Any], window: str) -> Iterator[str]:
    yield f"Split {_split(found)}."
    yield (
        f"The rate is the share of {found['per']}s that led to an event within {window}, with "
        f"its {100 * found['confidence']:g}% interval."
    )


def _tables(variants: list[dict[str, Any]], per: str) -> Iterator[str]:
    yield table(list(_rate_rows(variants, per)))
    if variants[0]["value"] is not None:
        yield table(list(_value_rows(variants)))
    yield _wrapped(*_verdicts(variants))


def _value_rows(variants: list[dict[str, Any]]) -> Iterator[list[str]]:
    yield ["Variant", "Value", "For each user", "Difference"]
    for name, value in ((row["variant"], row["value"]) for row in variants):
        own = _amount(value["per_user"], value["interval"], "")
        gap = _amount(value["difference"], value["difference_interval"], "+")
        yield [name, f"{value['total']:,.2f}", own, gap]


def _amount(value: float | None, interval: tuple[float, float] | None, sign: str) -> str:
    if value is None:
        return ""
    numbers = value, *(interval or ())
    decimals = 2 if max(map(abs, numbers)) >= 1 else 4
    middle, *ends = (f"{number:{sign},.{decimals}f}" for number in numbers)
    return f"{middle} ({' to '.join(ends)})" if ends else middle


def _rate_rows(variants: list[dict[str, Any]], per: str) -> Iterator[list[str]]:
    converted = "converted_users" if per == "user" else "conversions"
    yield ["Variant", "Release", "Users", "Lists", "Converted", "Rate", "Difference, in points"]
    for row in variants:
        releases = row["releases"]
        yield [
            row["variant"],
            ", ".join(releases) if len(releases) < 4 else f"{releases[0]} to {releases[-1]}",
            *(f"{row[name]:,}" for name in ("users", "lists", converted)),
            _estimate(row["rate"], row["interval"], "", "%"),
            _estimate(row["difference"], row["difference_interval"], "+", ""),
        ]


def _estimate(value: float | None, interval: tuple[float, float], sign: str, unit: str) -> str:
    if value is None:
        return ""
    # Enough decimals to show the interval's width.
    decimals = 2 if interval[1] - interval[0] >= 0.001 else 4
    middle, low, high = (f"{100 * number:{sign}.{decimals}f}" for number in (value, *interval))
    return f"{middle}{unit} ({low} to {high})"


def _verdicts(variants: list[dict[str, Any]]) -> Iterator[str]:
    for row in variants[1:]:
        for part, lead, figure in (
            (row, "", "rate"),
            (row["value"], "In value, ", "value for each user"),
        ):
            if part is not None:
                has_lift = part["verdict"] in ("better", "worse") and part["lift"] is not None
                lift = f": its {figure} is {1 + part['lift']:.2f} times live's" if has_lift else ""
                yield f"{lead}{row['variant']} {_VERDICTS[part['verdict']]}{lift}."
    if len(variants) == 1:
        yield "No variant had a share of the traffic, so there is nothing to compare."


def _warnings(found: dict[str, Any], wanted: tuple[str, ...]) -> Iterator[str]:
    events = found["events"]
    if found["sample_ratio"]["mismatch"]:
        yield (
            "sample ratio mismatch. The users are not divided as the shares say (p = "
            f"{found['sample_ratio']['p_value']:.1g}). Look for a variant that failed or was not "
            "loaded, and for dropped log lines."
        )
    if unseen := [name for name in wanted if name not in events["types_seen"]]:
        seen = ", ".join(events["types_seen"][:20]) or "none"
        yield f"no event of type {', '.join(unseen)} echoes a request_id. Types that do: {seen}."
    elif not events["credited"]:
        yield "no event counts for any list. Post each with the request_id of the list's reply."
    if found["lines_skipped"]:
        yield f"{found['lines_skipped']:,} line(s) were cut short or damaged, and are left out."


def _notes(found: dict[str, Any]) -> Iterator[str]:
    events = found["events"]
    if types := events["credited_by_type"]:
        counts = (f"{count:,} {name or 'with no type'}" for name, count in [*types.items()][:10])
        yield f"Events counted: {', '.join(counts)}." + " Choose with --event." * (len(types) > 1)
    if events["value_types"]:
        yield f"Values are those of: {', '.join(events['value_types'][:10])}."
    for start, reasons, numbers in (
        ("Events not counted", _NOT_COUNTED, events),
        ("Lists left out", _LEFT_OUT, found["lists_left_out"]),
    ):
        if parts := [f"{numbers[key]:,} {why}" for key, why in reasons.items() if numbers[key]]:
            yield f"{start}: {'; '.join(parts)}."
    if len(found["variants"]) > 2:
        each = f"{100 * found['confidence_of_each_difference']:.6g}%"
        yield f"Each difference has a {each} interval, to allow for comparing several."
    if count := found["sessions_that_logged_in"]:
        yield f"{count:,} session(s) logged in. Each counts as a user of its own until then."
    if count := found["users_that_moved"]:
        yield f"{count:,} user(s) had another variant under an earlier split, which may linger."
    for other in found["other_splits"]:
        yield f"Not included: --split {_split(other)}, with {other['lists']:,} list(s)."
