"""What the user may say about how a log is read."""

from __future__ import annotations

import codecs
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from rankline_contract.errors import ConfigError

ROLES = ("user", "item", "time", "label", "event", "session", "history", "rating", "quantity")
BAD_ROWS = 0.02
_REPEATED = ("keep_events", "placeholder_ids")


@dataclass(frozen=True)
class Columns:
    """Column names, row filters and file settings. Whatever is left unset is inferred.

    In a warm start it is as in the earlier run, unless `forget` names it or holds "all".

    `dataclasses.asdict` gives plain JSON values, from which `Columns(**values)` is equal.
    """

    user: str | None = None
    item: str | None = None
    time: str | None = None
    label: str | Sequence[str] | None = None
    event: str | None = None
    session: str | None = None
    time_format: str | None = None
    history: str | None = None
    history_delimiter: str | None = None
    rating: str | None = None
    quantity: str | None = None
    keep_events: tuple[str, ...] = ()
    min_rating: float | None = None
    positive_quantity: bool | None = None
    drop_missing_times: bool | None = None
    min_user_events: int | None = None
    min_item_events: int | None = None
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    time_zone: str | None = None
    forget: tuple[str, ...] = ()
    query: str | None = None
    bad_rows: float | None = None
    placeholder_ids: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in (*_REPEATED, "forget"):
            given = getattr(self, name)
            texts = [given] if isinstance(given, str) else list(map(str, given or ()))
            if name == "forget":
                texts = [found for text in texts for found in _fields_named(text)]
            object.__setattr__(self, name, tuple(texts))
        if isinstance(self.label, list | tuple):
            labels = tuple(map(str, self.label))
            object.__setattr__(self, "label", labels if labels[1:] else next(iter(labels), None))
        if self.bad_rows is not None and not 0 <= self.bad_rows <= 0.5:
            raise ConfigError("--bad-rows is a share of the rows, from 0 to 0.5.")
        if self.query is not None and not self.query.strip():
            raise ConfigError("--query is empty.")
        if any(
            n is not None and not 1 <= n <= 10**9
            for n in (self.min_user_events, self.min_item_events)
        ):
            raise ConfigError(
                "--min-user-events and --min-item-events must be from 1 to a billion."
            )
        if self.min_rating is not None and not math.isfinite(self.min_rating):
            raise ConfigError("--min-rating must be a finite number.")
        if self.history and self.item:
            raise ConfigError("Give --item-column or --history-column, not both.")
        if {self.delimiter, self.history_delimiter} & {"", '"', "\n", "\r"}:
            raise ConfigError("A delimiter cannot be empty, a quote or a line break.")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise ConfigError(
                    f"--encoding {self.encoding!r} is unknown. Examples: utf-8, cp1251, shift-jis."
                ) from None

    @property
    def bad_share(self) -> float:
        return BAD_ROWS if self.bad_rows is None else self.bad_rows

    @property
    def labels(self) -> tuple[str, ...]:
        if isinstance(self.label, tuple):
            return self.label
        return (str(self.label),) if self.label else ()

    def named(self) -> dict[str, str]:
        """The columns that the user chose, by role. Of the labels, the first."""
        named = {role: str(name) for role in ROLES if (name := getattr(self, role))}
        return named | ({"label": self.labels[0]} if self.labels else {})

    def chosen(self) -> dict[str, Any]:
        """The options that are set."""
        options = asdict(self) | self.named() | {"forget": None}
        return {name: value for name, value in options.items() if value not in (None, ())}


def flag(name: str) -> str:
    """The command line's spelling of an option."""
    words = f"{name}_column" if name in ROLES else name[:-1] if name in _REPEATED else name
    return "--" + words.replace("_", "-")


def _fields_named(text: str) -> list[str]:
    names = [each.name for each in fields(Columns) if each.name != "forget"]
    found = [name for name in names if text in (name, flag(name), flag(name)[2:], "all")]
    if not found:
        raise ConfigError(
            f"--forget takes all, or one of {', '.join(flag(name)[2:] for name in names)}, "
            f"not {text[:40]!r}."
        )
    return found


INFERRED = Columns()
