"""What the user may say about how a log is read."""

from __future__ import annotations

import codecs
import math
from dataclasses import dataclass

from rankline_contract.errors import ConfigError

_ROLES = ("user", "item", "time", "label", "event", "session", "history", "rating", "quantity")


@dataclass(frozen=True)
class Columns:
    """Column names, row filters and file settings. Whatever is left unset is inferred.

    `dataclasses.asdict` gives plain JSON values, from which `Columns(**values)` is equal.
    """

    user: str | None = None
    item: str | None = None
    time: str | None = None
    label: str | None = None
    event: str | None = None
    session: str | None = None
    time_format: str | None = None
    history: str | None = None
    history_delimiter: str | None = None
    rating: str | None = None
    quantity: str | None = None
    keep_events: tuple[str, ...] = ()
    min_rating: float | None = None
    positive_quantity: bool = False
    drop_missing_times: bool = False
    min_user_events: int = 1
    min_item_events: int = 1
    delimiter: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    time_zone: str | None = None

    def __post_init__(self) -> None:
        kinds = [self.keep_events] if isinstance(self.keep_events, str) else self.keep_events
        object.__setattr__(self, "keep_events", tuple(map(str, kinds or ())))
        if self.keep_events and str(self.event or "none") == "none":
            raise ConfigError("--keep-event needs --event-column, the column of event types.")
        if min(self.min_user_events, self.min_item_events) < 1:
            raise ConfigError("--min-user-events and --min-item-events must be 1 or more.")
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

    def named(self) -> dict[str, str]:
        """The columns that the user chose, by role."""
        return {role: str(name) for role in _ROLES if (name := getattr(self, role))}


INFERRED = Columns()
