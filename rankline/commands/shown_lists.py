"""The options that choose among the impression log's lists."""

from __future__ import annotations

import math
import re
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rankline_contract.errors import ConfigError

from .events import epoch_seconds

if TYPE_CHECKING:
    from rankline_server.experiments.report.tally import Question

_UNITS = {"d": 86_400, "h": 3_600, "m": 60, "s": 1}


class Listing(str, Enum):
    recommend = "recommend"
    retrieve = "retrieve"
    rank = "rank"
    similar = "similar"
    together = "together"
    trending = "trending"
    score = "score"


def _time(meaning: str) -> Any:
    return typer.Option(metavar="TIME", help=f"{meaning}: ISO 8601 (UTC by default), or seconds.")


# An option takes one value, and the shell expands `--shown-log *.jsonl` to many.
MoreLogs = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="PATH")]
Window = Annotated[
    str,
    typer.Option(
        metavar="30m|24h|7d", help="How long after a list was shown its events still count."
    ),
]
Routes = Annotated[
    list[Listing] | None,
    typer.Option(
        metavar="NAME", help=f"Use only the lists of this route: {', '.join(Listing)}. Repeatable."
    ),
]
Placements = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Use only the lists of this placement. Repeatable."),
]
Since = Annotated[str | None, _time("Use only lists from this time on")]
Until = Annotated[str | None, _time("Use only lists from before this time")]


def question_of(
    window: str,
    routes: list[Listing] | None,
    placements: list[str] | None,
    since: str | None,
    until: str | None,
    **rest: Any,
) -> Question:
    from rankline_server.experiments.report.tally import Question

    return Question(
        routes=tuple(map(_path, routes or ())),
        placements=tuple(placements or ()),
        since=-math.inf if since is None else epoch_seconds(since),
        until=math.inf if until is None else epoch_seconds(until, "--until"),
        window=_duration(window),
        **rest,
    )


def _path(route: Listing) -> str:
    by_item = route in (Listing.similar, Listing.together)
    return f"/v1/items/{{id}}/{route.value}" if by_item else f"/v1/{route.value}"


def _duration(text: str) -> float:
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([dhms])", text)
    if not found or not float(found[1]):
        raise ConfigError(f"--window takes a duration such as 30m, 24h or 7d, not {text[:40]!r}.")
    return float(found[1]) * _UNITS[found[2]]
